"""What every endpoint hands to the validator."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mmserve.errors import InvalidRequest
from mmserve.grammar.kinds import Grammar
from mmserve.models.spec import Task
from mmserve.request import Sampling
from mmserve.text.conversation import Chat
from mmserve.text.output import TextRules
from mmserve_vision.layout import Detail, Sizing
from mmserve_vision.paging import Spans
from mmserve_vision.video.base import Pace

Source = str | bytes
"""A file's bytes, or a URL, a path or base64 as a client wrote it."""


class ImageInput(NamedTuple):
    field: str
    """Where it stands in the body, which tells it from the call's other images."""
    source: Source
    detail: Detail = "auto"


class VideoInput(NamedTuple):
    field: str
    source: Source | Sequence[Source]
    """A file, or the images that are its frames."""


class Processing(NamedTuple):
    """How images and videos are sized, and which pages and frames are taken."""

    sizing: Sizing | None = None
    fps: float | list[float] | None = None
    """For all videos, or for each."""
    num_frames: int | None = None
    do_sample_frames: bool | None = None
    pages: Spans = ()
    """Of each PDF or TIFF, in this order. With none, all are taken."""
    dpi: float | None = None
    """For PDFs. None is what suits the model."""

    def paces(self, videos: int) -> list[Pace]:
        rates = self.fps if isinstance(self.fps, list) else [self.fps] * videos
        if len(rates) != videos:
            raise InvalidRequest(
                "mm_processor_kwargs.fps", f"has {len(rates)} entries for {videos} video(s)"
            )
        return [Pace(fps, self.num_frames, self.do_sample_frames is False) for fps in rates]


class Constraint(NamedTuple):
    field: str
    grammar: Grammar


class FieldNames(NamedTuple):
    """What the endpoint calls things, so that an error names what the client wrote."""

    prompt: str
    images: str
    max_tokens: str
    min_tokens: str
    sampling_prefix: str = ""
    adapter: str = ""
    videos: str = "messages"
    stop: str = "stop"
    labels: str = "logprob_token_ids"


@dataclass(kw_only=True)
class RawRequest:
    name: str
    """The id that the client and the log know it by."""
    batch: str | None = None
    """The id of its call, if that has one for several prompts."""
    task: Task = "generate"
    fields: FieldNames
    prompt: str | list[int] | Chat
    add_special_tokens: bool = True
    images: list[ImageInput] = field(default_factory=list)
    videos: list[VideoInput] = field(default_factory=list)
    processing: Processing = field(default_factory=Processing)
    adapter: str | None = None
    constraint: Constraint | None = None
    cache_salt: str | None = None
    prediction: str = ""
    """The same for all the prompts of a call."""
    sampling: Sampling = field(default_factory=Sampling)
    """The validator adds each answer's length and seed, and the model's own stop tokens."""
    choices: int = 1
    ignore_eos: bool = False
    text_rules: TextRules = field(default_factory=TextRules)
    max_tokens: int | None
    """None is as many as fit."""
    default_max_tokens: int | None = None
    seed: int | None = None
    top_logprobs: int = 0
    score_from: int | None = None
