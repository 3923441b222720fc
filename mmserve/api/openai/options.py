"""The options of the routes whose replies have `choices`."""

from typing import Any

from pydantic import Field

from mmserve.api.fields.constraints import Option, ResponseFormat
from mmserve.api.fields.options import Options
from mmserve.api.fields.schema import Labels, Schema, TopLogprobCount
from mmserve.errors import InvalidRequest


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ScoringOptions(Schema):
    """vLLM's, which the Python API shares."""

    prompt_logprobs: TopLogprobCount | None = None
    """The number of alternatives for each prompt token. It cannot be streamed, and a `rank` beyond
    them is null."""
    logprob_token_ids: Labels = Field([])
    """With `logprobs`, the alternatives are the drawn token and then these, however unlikely."""

    def scoring(self, top_logprobs: int, wants_scores: bool = False) -> dict[str, Any]:
        """A raw request's fields. The engine has one count of alternatives for all."""
        return {
            "labels": self.logprob_token_ids,
            "top_logprobs": max(top_logprobs, self.prompt_logprobs or 0),
            "score_from": 1 if wants_scores or self.prompt_logprobs is not None else None,
        }


class ChoiceOptions(Options, ScoringOptions):
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    """Adds `token_ids` and `prompt_token_ids`. An image's positions hold its marker's id."""
    return_tokens_as_token_ids: bool = False
    """Logprobs name each token as `token_id:ID`."""

    def all_formats(self) -> list[Option]:
        return self.formats(self.response_format.option("response_format"))

    def check_scoring(self, has_logprobs: bool, max_tokens: int | None) -> None:
        """Refuses the logprobs for which the reply would have no place."""
        if self.prompt_logprobs is not None and self.stream:
            raise InvalidRequest("prompt_logprobs", "cannot be streamed")
        if self.logprob_token_ids and not has_logprobs:
            raise InvalidRequest("logprob_token_ids", "needs logprobs to be set")
        if self.logprob_token_ids and max_tokens == 0:
            raise InvalidRequest("logprob_token_ids", "needs an answer of at least one token")
