"""What every endpoint hands to the door, and what comes out of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self, TypeVar

import msgspec
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from mmserve.errors import InvalidRequest
from mmserve.intake.grammars import Grammar, Standing
from mmserve.request import MAX_LOGIT_BIASES, MAX_STOP_TOKENS, MAX_TOP_LOGPROBS, Request
from mmserve_vision.layout import Detail, Sizing
from mmserve_vision.video.base import Pace

if TYPE_CHECKING:
    from mmserve.intake.adapters import Adapter
    from mmserve.intake.pictures import Picture


_MAX_FIELDS = 256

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


ListOf = Annotated[list[T], Field(fail_fast=True)]
"""A plain list reports every bad item, and a million errors take a gigabyte."""
Count = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_whole)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64), BeforeValidator(_whole)]
TopLogprobCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS), BeforeValidator(_whole)]
CacheSalt = Annotated[str, Field(max_length=1024)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]


class Schema(BaseModel):
    """No coercion, no NaN, and null means the default."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if len(data) > _MAX_FIELDS:
            raise ValueError(f"has {len(data)} fields, but the limit is {_MAX_FIELDS}")
        return {key: value for key, value in data.items() if value is not None}


class SamplingFields(Schema):
    """The fields that have one name and one meaning on every endpoint."""

    n: Annotated[int, Field(ge=1), BeforeValidator(_whole)] = 1
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_k: Annotated[int, Field(ge=-1), BeforeValidator(_whole)] = -1
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    logit_bias: Annotated[dict[str, Bias], few_keys(MAX_LOGIT_BIASES)] = {}
    stop: str | ListOf[str] = []
    stop_token_ids: Annotated[ListOf[int], Field(max_length=MAX_STOP_TOKENS // 2)] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True


DetailName = Literal["auto", "low", "high", "original"]


def detail_of(name: DetailName) -> Detail:
    return "low" if name == "low" else "auto"


Positive = Annotated[Count, Field(ge=1)]
Rate = Annotated[float, Field(gt=0, le=1000)]


class ProcessorOptions(Schema):
    """vLLM's `mm_processor_kwargs`."""

    model_config = ConfigDict(extra="forbid")

    min_pixels: Positive | None = None
    max_pixels: Positive | None = None
    fps: Rate | ListOf[Rate] | None = None
    num_frames: Positive | None = None
    do_sample_frames: bool | None = None

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise ValueError(f"min_pixels is more than max_pixels, {self.max_pixels}")
        if self.num_frames and (self.fps or self.do_sample_frames is False):
            raise ValueError("num_frames goes with neither fps nor do_sample_frames false")
        return self

    def paces(self, videos: int) -> list[Pace]:
        rates = self.fps if isinstance(self.fps, list) else [self.fps] * videos
        if len(rates) != videos:
            raise InvalidRequest(
                "mm_processor_kwargs.fps", f"has {len(rates)} entries for {videos} video(s)"
            )
        return [Pace(fps, self.num_frames, self.do_sample_frames is False) for fps in rates]

    @property
    def sizing(self) -> Sizing | None:
        is_set = self.min_pixels or self.max_pixels
        return Sizing(self.min_pixels, self.max_pixels) if is_set else None


class ImageInput(NamedTuple):
    field: str
    """Where it stands in the body, which tells it from the call's other images."""
    source: str
    detail: Detail = "auto"


class VideoInput(NamedTuple):
    field: str
    source: str | list[str]
    """A file, or the images that are its frames."""


class Constraint(NamedTuple):
    field: str
    grammar: Grammar


CallPlace = Literal["after text", "instead of text"]


class PastCall(NamedTuple):
    id: str | None
    name: str
    arguments: str
    """A JSON object."""


class Turn(NamedTuple):
    role: str
    parts: list[str | None]
    """Text, or None for the next image or video."""
    name: str | None = None
    calls: Sequence[PastCall] = ()
    call_id: str | None = None
    """The call that a tool's turn answers."""


Variable = bool | int | float | str | None


class Chat(NamedTuple):
    turns: list[Turn]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: tuple[tuple[str, Variable], ...] = ()
    """Further names and values for the template."""
    tools: Sequence[str] = ()
    """Each definition as JSON, in the form of OpenAI's chat."""
    media: Sequence[str] = ()
    """Whether each None in the turns is an `image`, as by default, or a `video`."""

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any(turn.calls or turn.role == "tool" for turn in self.turns)


class FieldNames(NamedTuple):
    """What the endpoint calls things, so that an error names what the client wrote."""

    prompt: str
    images: str
    max_tokens: str
    min_tokens: str
    sampling_prefix: str = ""
    adapter: str = ""
    videos: str = "messages"


@dataclass(kw_only=True)
class Draft:
    name: str
    """The id that the client and the log know it by."""
    fields: FieldNames
    prompt: str | list[int] | Chat
    add_special_tokens: bool = True
    images: list[ImageInput] = field(default_factory=list)
    videos: list[VideoInput] = field(default_factory=list)
    processing: ProcessorOptions | None = None
    adapter: str | None = None
    constraint: Constraint | None = None
    calls: CallPlace | None = None
    """Where the constraint lets the answer hold tool calls."""
    cache_salt: str | None = None
    sampling: SamplingFields
    max_tokens: int | None
    """None is as many as fit."""
    default_max_tokens: int | None = None
    min_tokens: int = 0
    seed: int | None = None
    keep_stop: bool = False
    top_logprobs: int = 0
    score_from: int | None = None


class TextRules(NamedTuple):
    stop: tuple[str, ...] = ()
    keep_stop: bool = False
    skip_special_tokens: bool = True
    calls: CallPlace | None = None


@dataclass
class Order:
    """One answer to produce, with all that is needed to continue it on another worker."""

    name: str
    request: Request
    text_rules: TextRules
    pictures: "dict[bytes, Picture]"
    """By the digests in the request."""
    client_seed: int | None
    adapter: "Adapter | None" = None
    grammar: Grammar | None = None
    first_mask: bytes = b""
    standing: Standing = field(default_factory=Standing)

    @cached_property
    def fingerprint(self) -> bytes:
        """Equal whenever a client sends the same request again, whatever seed it is then given."""
        biases = sorted(self.request.sampling.logit_bias.items())  # msgspec orders only str keys
        sampling = msgspec.structs.replace(self.request.sampling, seed=0, logit_bias={})
        request = msgspec.structs.replace(self.request, sampling=sampling)
        content = (request, biases, self.text_rules, self.client_seed, self.grammar)
        return sha256(msgspec.msgpack.encode(content, order="deterministic")).digest()
