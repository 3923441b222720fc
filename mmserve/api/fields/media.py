"""An image or a video, as the routes write it."""

from typing import Annotated, Any

from pydantic import ConfigDict, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from mmserve.api.fields.processing import DetailName
from mmserve.api.fields.schema import ListOf, Schema
from mmserve.api.fields.validation import NOT_SUPPORTED, refused
from mmserve.errors import InvalidRequest

_LOOSE_MEDIA = (
    *("image", "images", "image_url", "image_data", "video", "videos", "video_url", "video_data"),
    *("image_urls", "video_urls", "attachments", "audio_data", "multi_modal_data", "files"),
)
_Unsupported = Annotated[None, refused(NOT_SUPPORTED), SkipJsonSchema()]
_Misplaced = Annotated[None, refused("belongs in mm_processor_kwargs"), SkipJsonSchema()]


class MediaPart(Schema):
    """Other servers let one image or video have options of its own, which must not be ignored."""

    min_pixels: _Misplaced = None
    max_pixels: _Misplaced = None
    fps: _Misplaced = None
    min_dynamic_patch: _Unsupported = None
    max_dynamic_patch: _Unsupported = None


class _Url(Schema):
    @model_validator(mode="before")
    @classmethod
    def _from_string(cls, data: Any) -> Any:
        return {"url": data} if isinstance(data, str) else data


class ImageUrl(_Url, MediaPart):
    url: str
    detail: DetailName = "auto"


class VideoUrl(_Url):
    model_config = ConfigDict(extra="forbid")

    url: str | Annotated[ListOf[str], Field(min_length=1)]
    """A file, or the images that are its frames."""


def refuse_loose_media(data: dict[str, Any]) -> None:
    """Other protocols put them beside the prompt, which does not say where in a chat they go."""
    for name in _LOOSE_MEDIA:
        if data.get(name):
            raise InvalidRequest(name, "belongs in a message, as an image_url or a video_url part")
