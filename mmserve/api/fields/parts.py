"""The parts of a message. Clients mix the names of chat and of responses, so both take all."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BeforeValidator,
    Field,
    ValidationError,
    WrapValidator,
    model_validator,
)
from pydantic_core import InitErrorDetails, PydanticCustomError

from mmserve.api.fields.media import ImageUrl, MediaPart, VideoUrl
from mmserve.api.fields.processing import DetailName, detail_of
from mmserve.api.fields.schema import ListOf, Schema
from mmserve.api.fields.validation import refused
from mmserve.errors import InvalidRequest
from mmserve.intake.raw_request import ImageInput, VideoInput
from mmserve.text.conversation import Parts

NO_STATE = "this server stores nothing; send the whole conversation, with its files"

_MAX_PARTS = 32768
_PART_LISTS = ("content", "tool_calls", "output", "images", "summary", "reasoning_details")
_HOLDS_CONTENT = re.compile(
    r"image|video|audio|attachment|^(files?|documents?|parts|text|content|tool_calls)$"
)

Media = list[ImageInput | VideoInput]


def _inner_parts(holder: Any) -> Iterator[Any]:
    if isinstance(holder, dict):
        for key in holder.keys() & _PART_LISTS:
            yield from holder[key] if isinstance(holder[key], list) else ()
        yield from _inner_parts(holder.get("source"))


def _few_parts(messages: Any) -> Any:
    """Counted first, since a million would take seconds to validate."""
    level, count = messages if isinstance(messages, list) else [], 0
    while level:
        if (count := count + len(level)) > _MAX_PARTS:
            raise ValueError(f"has over {_MAX_PARTS} messages and parts")
        level = list(chain.from_iterable(map(_inner_parts, level)))
    return messages


FEW_PARTS = BeforeValidator(_few_parts)


def null_is_empty(name: str) -> Any:
    """For a model whose content may be null, but not left out."""

    def fill(data: Any) -> Any:
        return data | {name: ""} if isinstance(data, dict) and data.get(name, "") is None else data

    return model_validator(mode="before")(fill)


class Whole(Schema):
    """Clients add keys of their own, which are passed over unless they seem to hold content."""

    @model_validator(mode="wrap")
    @classmethod
    def _nothing_is_lost(cls, data: Any, validate: Callable[[Any], Self]) -> Self:
        whole = validate(data)
        for key in data.keys() - cls.model_fields.keys() if isinstance(data, dict) else ():
            if data[key] and _HOLDS_CONTENT.search(key):
                problem = PydanticCustomError("unread", "would be lost; send it as a content part")
                error = InitErrorDetails(type=problem, loc=(key,), input=data[key])
                raise ValidationError.from_exception_data(cls.__name__, [error])
        return whole


class TextPart(Whole):
    type: Literal["text", "input_text", "output_text"]
    text: str

    _null_is_empty = null_is_empty("text")


class ThoughtPart(Schema):
    type: Literal["thinking", "reasoning", "reasoning_text"]
    text: str = Field("", validation_alias=AliasChoices("text", "thinking", "reasoning"))


class RefusalPart(Whole):
    type: Literal["refusal"]
    refusal: str


class ImagePart(MediaPart, Whole):
    type: Literal["image_url", "input_image"]
    file_id: Annotated[None, refused(NO_STATE)] = None
    image_url: ImageUrl
    detail: DetailName = "auto"

    def image(self, field: str) -> ImageInput:
        url = self.image_url
        detail = self.detail if url.detail == "auto" else url.detail
        return ImageInput(f"{field}.image_url", url.url, detail_of(detail))


class _File(MediaPart):
    """Its name is not shown to the model."""

    file_id: Annotated[None, refused(NO_STATE)] = None
    file_data: str | None = None
    file_url: str | None = None
    detail: DetailName = "auto"

    def source(self, field: str, outer_detail: DetailName = "auto") -> ImageInput:
        detail = outer_detail if self.detail == "auto" else self.detail
        if self.file_data is not None and self.file_url is None:
            return ImageInput(f"{field}.file_data", self.file_data, detail_of(detail))
        if self.file_url is not None and self.file_data is None:
            return ImageInput(f"{field}.file_url", self.file_url, detail_of(detail))
        raise InvalidRequest(field, "needs either file_data or file_url")


class FilePart(_File, Whole):
    """A PDF or an image. Chat puts it under `file`, and responses in the part itself."""

    type: Literal["file", "input_file"]
    file: _File | None = None

    def image(self, field: str) -> ImageInput:
        if not self.file:
            return self.source(field)
        if self.file_data or self.file_url:
            raise InvalidRequest(field, "holds two files; give each a part of its own")
        return self.file.source(f"{field}.file", self.detail)


class VideoPart(MediaPart, Whole):
    type: Literal["video_url"]
    video_url: VideoUrl


def _as_part(part: Any, validate: Callable[[Any], Any]) -> Any:
    """The Python API puts an image that it has read in a part's place. JSON cannot."""
    if isinstance(part, str):  # as LangChain may write it
        return TextPart(type="text", text=part)
    return part if isinstance(part, ImageInput) else validate(part)


Part = Annotated[
    TextPart | RefusalPart | ThoughtPart | ImagePart | FilePart | VideoPart,
    Field(discriminator="type"),
    WrapValidator(_as_part),
]
Content = str | ListOf[Part]


def read_parts(content: str | Sequence[Part | ImageInput], field: str, media: Media) -> Parts:
    """Adds its images and videos to the list, and leaves out its thoughts."""
    if isinstance(content, str):
        return [content]
    parts: Parts = []
    for position, part in enumerate(content):
        at = f"{field}[{position}]"
        match part:
            case TextPart(text=text) | RefusalPart(refusal=text):
                parts.append(text)
                continue
            case ThoughtPart():
                continue
            case ImagePart() | FilePart():
                media.append(part.image(at))
            case VideoPart():
                media.append(VideoInput(f"{at}.video_url", part.video_url.url))
            case ImageInput():
                media.append(part)
        parts.append(None)
    return parts or [""]


def by_kind(media: Media) -> tuple[list[str], list[ImageInput], list[VideoInput]]:
    """Each one's kind, then the images, then the videos."""
    kinds = ["video" if isinstance(each, VideoInput) else "image" for each in media]
    images = [each for each in media if isinstance(each, ImageInput)]
    return kinds, images, [each for each in media if isinstance(each, VideoInput)]
