"""A video, as chat's `video_url` and /generate's `video_data` write it."""

from typing import Annotated, Any

from pydantic import ConfigDict, Field, model_validator

from mmserve.intake.schema import ListOf, Schema


class VideoUrl(Schema):
    model_config = ConfigDict(extra="forbid")

    url: str | Annotated[ListOf[str], Field(min_length=1)]
    """A file, or the images that are its frames."""

    @model_validator(mode="before")
    @classmethod
    def _from_string(cls, data: Any) -> Any:
        return {"url": data} if isinstance(data, str) else data
