"""The fields that say how an answer is drawn, and where it ends."""

from collections.abc import Iterable
from typing import Annotated, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from mmserve.api.fields.schema import WHOLE, Count, ListOf, Schema, few_keys
from mmserve.request import (
    MAX_ALLOWED_TOKENS,
    MAX_LOGIT_BIASES,
    MAX_NGRAM_SIZE,
    MAX_STOP_TOKENS,
    Sampling,
)
from mmserve.text.output import TextRules
from mmserve.text.repetition import MAX_PATTERN_TOKENS, Loop
from mmserve.text.tool_calls import CallPlace

_MAX_ID_DIGITS = 20


def _keyed_by_ids(biases: dict[str, float]) -> dict[str, float]:
    for key in biases:
        try:
            int(key if len(key) <= _MAX_ID_DIGITS else "")
        except ValueError:
            raise ValueError(f"the key {key[:40]!r} is not a token id") from None
    return biases


AllowedTokens = Annotated[ListOf[int], Field(min_length=1, max_length=MAX_ALLOWED_TOKENS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Biases = Annotated[dict[str, Bias], few_keys(MAX_LOGIT_BIASES), AfterValidator(_keyed_by_ids)]
PatternSize = Annotated[Count, Field(le=MAX_PATTERN_TOKENS)]


class RepetitionDetection(Schema):
    """vLLM's."""

    model_config = ConfigDict(extra="forbid")

    min_pattern_size: PatternSize = 0
    max_pattern_size: PatternSize = 0
    min_count: Count = 0

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.min_pattern_size > self.max_pattern_size:
            raise ValueError(f"min_pattern_size is over max_pattern_size, {self.max_pattern_size}")
        if self.max_pattern_size and self.min_count < 2:
            raise ValueError("needs a min_count of at least 2")
        return self

    def loop(self) -> Loop | None:
        least, most = max(1, self.min_pattern_size), self.max_pattern_size
        return Loop(least, most, self.min_count) if most else None


class SamplingFields(Schema):
    """The fields that have one name and one meaning on every endpoint."""

    n: Annotated[int, Field(ge=1), WHOLE] = 1
    """Answers for each prompt."""
    temperature: Annotated[float, Field(ge=0)] = 1.0
    """0 is greedy."""
    top_k: Annotated[int, Field(ge=-1), WHOLE] = -1
    """Keeps this many tokens, and any that tie with the last. -1 and 0 keep all."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Keeps this share of the probability that `top_k` has left."""
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Drops tokens less likely than this share of the best one."""
    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0
    """Scales down the tokens of the prompt's text and of the answer."""
    frequency_penalty: Penalty = 0.0
    """Subtracted for each time that a token is in the answer."""
    presence_penalty: Penalty = 0.0
    """Subtracted once for a token that is in the answer."""
    no_repeat_ngram_size: Annotated[Count, Field(le=MAX_NGRAM_SIZE)] = 0
    """No run of so many tokens comes twice in the prompt and the answer, unless a grammar leaves no
    choice."""
    repetition_detection: RepetitionDetection = RepetitionDetection()
    """Ends the answer once a pattern of tokens has come `min_count` times in a row."""
    logit_bias: Biases = Field(default={})
    """Added to the logits, by token id."""
    allowed_token_ids: AllowedTokens | None = None
    """Only these are drawn. Unless a stop token is among them, or a grammar ends it, the answer
    runs to its limit."""
    stop: str | ListOf[str] = Field(default=[])
    """The first of these to be completed ends the answer. A stream holds back text that might begin
    one."""
    stop_token_ids: Annotated[ListOf[int], Field(max_length=MAX_STOP_TOKENS // 2)] = Field(
        default=[]
    )
    """Tokens that end the answer."""
    ignore_eos: bool = False
    """The model's own end tokens do not end the answer."""
    skip_special_tokens: bool | None = None
    """By default the text has content tokens, such as a box's corner, but no markers. True leaves
    out both, and false shows both."""

    def sampling(self, min_tokens: int, labels: Iterable[int] = ()) -> Sampling:
        shared = SamplingFields.model_fields.keys() & Sampling.__struct_fields__
        values = {name: getattr(self, name) for name in shared}
        values["logit_bias"] = {int(key): bias for key, bias in self.logit_bias.items()}
        values["stop_token_ids"] = frozenset(self.stop_token_ids)
        values["allowed_token_ids"] = frozenset(self.allowed_token_ids or ())
        return Sampling(min_new_tokens=min_tokens, logprob_token_ids=tuple(labels), **values)

    def text_rules(self, keep_stop: bool = False, calls: CallPlace | None = None) -> TextRules:
        stops = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
        return TextRules(
            stops, keep_stop, self.skip_special_tokens, calls, self.repetition_detection.loop()
        )
