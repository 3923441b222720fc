"""The fields that say how closely a call's images, pages and videos are looked at."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from mmserve.api.fields.schema import ListOf, Positive, Schema
from mmserve.intake.raw_request import Processing
from mmserve_vision.layout import Detail, Sizing
from mmserve_vision.paging import read_spans

DetailName = Literal["auto", "low", "high", "original"]


def detail_of(name: DetailName) -> Detail:
    return "low" if name == "low" else "auto"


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
