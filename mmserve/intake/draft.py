"""What every endpoint hands to the door."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from mmserve.intake.grammars import Grammar
from mmserve.intake.schema import ProcessorOptions, SamplingFields
from mmserve_vision.layout import Detail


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
    batch: str | None = None
    """The id of its call, if that has one for several prompts."""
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
