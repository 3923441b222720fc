"""The types and ranges of the fields that all endpoints share."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from mmserve.intake.raw_request import Processing
from mmserve.request import (
    MAX_ALLOWED_TOKENS,
    MAX_LABELS,
    MAX_LOGIT_BIASES,
    MAX_NGRAM_SIZE,
    MAX_STOP_TOKENS,
    MAX_TOP_LOGPROBS,
    Sampling,
)
from mmserve.text.output import TextRules
from mmserve.text.repetition import MAX_PATTERN_TOKENS, Loop
from mmserve.text.tool_calls import CallPlace
from mmserve_vision.layout import Detail, Sizing
from mmserve_vision.paging import read_spans

_MAX_FIELDS = 256
_MAX_ID_DIGITS = 20

FIELD_NAMES: set[object] = set()
"""Of all schemas. Any other key in a body is the client's own text."""

T = TypeVar("T")


def _whole(value: Any) -> Any:
    """Clients in languages with one number type write 50.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def few_keys(limit: int) -> BeforeValidator:
    """`max_length` would be checked only after every entry."""

    def check(value: Any) -> Any:
        if isinstance(value, dict) and len(value) > limit:
            raise ValueError(f"has {len(value)} entries, but the limit is {limit}")
        return value

    return BeforeValidator(check)


def _keyed_by_ids(biases: dict[str, float]) -> dict[str, float]:
    for key in biases:
        try:
            int(key if len(key) <= _MAX_ID_DIGITS else "")
        except ValueError:
            raise ValueError(f"the key {key[:40]!r} is not a token id") from None
    return biases


ListOf = Annotated[list[T], Field(fail_fast=True)]
"""A plain list reports every bad item, and a million errors take a gigabyte."""
Count = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_whole)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64), BeforeValidator(_whole)]
TopLogprobCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS), BeforeValidator(_whole)]
Labels = Annotated[ListOf[int], Field(max_length=MAX_LABELS)]
AllowedTokens = Annotated[ListOf[int], Field(min_length=1, max_length=MAX_ALLOWED_TOKENS)]
CacheSalt = Annotated[str, Field(max_length=1024)]
RequestName = Annotated[str, Field(min_length=1, max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Biases = Annotated[dict[str, Bias], few_keys(MAX_LOGIT_BIASES), AfterValidator(_keyed_by_ids)]


def joint_salt(cache_salt: str | None, extra_key: str | None) -> str | None:
    """SGLang's two names for parting the caches."""
    return repr((cache_salt or "", extra_key)) if extra_key else cache_salt


class Schema(BaseModel):
    """No coercion, no NaN, and null means the default. A field's docstring is shown in /docs."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        for name, field in cls.model_fields.items():
            alias = field.validation_alias or name
            FIELD_NAMES.update(alias.choices if isinstance(alias, AliasChoices) else [alias])

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if len(data) > _MAX_FIELDS:
            raise ValueError(f"has {len(data)} fields, but the limit is {_MAX_FIELDS}")
        return {key: value for key, value in data.items() if value is not None}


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

    n: Annotated[int, Field(ge=1), BeforeValidator(_whole)] = 1
    """Answers for each prompt."""
    temperature: Annotated[float, Field(ge=0)] = 1.0
    """0 is greedy."""
    top_k: Annotated[int, Field(ge=-1), BeforeValidator(_whole)] = -1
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
    logit_bias: Biases = {}
    """Added to the logits, by token id."""
    allowed_token_ids: AllowedTokens | None = None
    """Only these are drawn. Unless a stop token is among them, or a grammar ends it, the answer
    runs to its limit."""
    stop: str | ListOf[str] = []
    """The first of these to be completed ends the answer. A stream holds back text that might begin
    one."""
    stop_token_ids: Annotated[ListOf[int], Field(max_length=MAX_STOP_TOKENS // 2)] = []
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


DetailName = Literal["auto", "low", "high", "original"]


def detail_of(name: DetailName) -> Detail:
    return "low" if name == "low" else "auto"


Positive = Annotated[Count, Field(ge=1)]
Rate = Annotated[float, Field(gt=0, le=1000)]


def _written_out(pages: Any) -> Any:
    numbers = pages if isinstance(pages, list) else [pages]
    return ",".join(map(str, numbers)) if all(type(each) is int for each in numbers) else pages


def _readable(pages: str) -> str:
    read_spans(pages)
    return pages


Pages = Annotated[
    str,
    Field(max_length=1024),
    AfterValidator(_readable),
    BeforeValidator(_written_out, json_schema_input_type=str | int | list[int]),
]


class ProcessorOptions(Schema):
    """vLLM's `mm_processor_kwargs`."""

    model_config = ConfigDict(extra="forbid")

    min_pixels: Positive | None = None
    max_pixels: Positive | None = None
    fps: Rate | ListOf[Rate] | None = None
    num_frames: Positive | None = None
    do_sample_frames: bool | None = None
    pages: Pages | None = None
    dpi: Annotated[float, Field(ge=1, le=2400)] | None = None

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise ValueError(f"min_pixels is more than max_pixels, {self.max_pixels}")
        if self.num_frames and (self.fps or self.do_sample_frames is False):
            raise ValueError("num_frames goes with neither fps nor do_sample_frames false")
        return self

    def processing(self) -> Processing:
        is_sized = self.min_pixels or self.max_pixels
        sizing = Sizing(self.min_pixels, self.max_pixels) if is_sized else None
        spans = read_spans(self.pages) if self.pages else ()
        return Processing(sizing, self.fps, self.num_frames, self.do_sample_frames, spans, self.dpi)
