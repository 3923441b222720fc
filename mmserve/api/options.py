"""What OpenAI's routes read in the same way."""

from typing import Any, Literal, TypeVar

from pydantic import BeforeValidator

from mmserve.api.body import refuse_unsupported, validate
from mmserve.errors import InvalidRequest
from mmserve.intake.draft import (
    CacheSalt,
    Count,
    Draft,
    FieldNames,
    SamplingFields,
    Schema,
    Seed,
    TopLogprobCount,
)
from mmserve.service import Service

_MAX_PARTS = 32768
GRAMMAR_FIELDS = ("structured_outputs", "json_schema", "regex", "ebnf")
_UNSUPPORTED = (
    *("tools", "functions", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("structural_tag", "stop_regex"),
    *("bad_words", "allowed_token_ids", "logits_processors", "custom_logit_processor"),
    *("use_beam_search", "truncate_prompt_tokens", "mm_processor_kwargs"),
)


def _few_parts(messages: Any) -> Any:
    """Counted first, since a million would take seconds to validate."""
    if isinstance(messages, list):
        contents = (each.get("content") for each in messages if isinstance(each, dict))
        parts = sum(len(content) for content in contents if isinstance(content, list))
        if len(messages) + parts > _MAX_PARTS:
            raise ValueError(f"has over {_MAX_PARTS} messages and parts")
    return messages


FEW_PARTS = BeforeValidator(_few_parts)
Role = Literal["system", "developer", "user", "assistant"]


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class PlainFormat(Schema):
    type: Literal["text"]


class Options(SamplingFields):
    model: str | None = None
    lora_path: str | None = None
    cache_salt: CacheSalt | None = None
    min_tokens: Count = 0
    seed: Seed | None = None
    stream: bool = False
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False

    def adapter(self, service: Service) -> str | None:
        return self.lora_path or _named_adapter(self.model, service)

    def draft(self, adapter: str | None, fields: FieldNames, **particular: Any) -> Draft:
        return Draft(
            fields=fields._replace(adapter="lora_path" if self.lora_path else "model"),
            adapter=adapter,
            cache_salt=self.cache_salt,
            sampling=self,
            min_tokens=self.min_tokens,
            seed=None if self.seed == -1 else self.seed,
            keep_stop=self.include_stop_str_in_output or self.no_stop_trim,
            **particular,
        )


class ChoiceOptions(Options):
    """Those of the two routes whose replies have `choices`."""

    stream_options: StreamOptions = StreamOptions()
    prompt_logprobs: TopLogprobCount | None = None
    return_token_ids: bool = False

    def scoring(self, top_logprobs: int, wants_scores: bool = False) -> dict[str, Any]:
        """A draft's fields. The engine has one count of alternatives for prompt and answer."""
        if self.prompt_logprobs is not None and self.stream:
            raise InvalidRequest("prompt_logprobs", "cannot be streamed")
        return {
            "top_logprobs": max(top_logprobs, self.prompt_logprobs or 0),
            "score_from": 1 if wants_scores or self.prompt_logprobs is not None else None,
        }


S = TypeVar("S", bound=Options)


def read_options(
    schema: type[S], service: Service, data: dict[str, Any], unsupported: tuple[str, ...]
) -> S:
    refuse_unsupported(data, _UNSUPPORTED + unsupported)
    given = {key: value for key, value in data.items() if value is not None}
    return validate(schema, service.checkpoint.suggested_sampling | given)


def template_role(role: Role) -> str:
    return "system" if role == "developer" else role


def _named_adapter(model: str | None, service: Service) -> str | None:
    """With no adapters, any name means the base model. With some, a misspelt one must not."""
    base, adapters = service.settings.model_name, service.adapters
    if not model or model == base:
        return None
    if model in adapters:
        return model
    for prefix in (f"{base}:", "base:"):
        if model.startswith(prefix):
            return model.removeprefix(prefix)
    return model if adapters.are_enabled else None
