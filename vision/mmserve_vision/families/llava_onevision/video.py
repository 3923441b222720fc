"""LLaVA-OneVision's video: each frame is squeezed into a tile, whose features are then halved."""

import math

from msgspec import structs

from mmserve_vision.families.base import NO_SIZING
from mmserve_vision.families.llava_onevision.layout import LlavaOnevision
from mmserve_vision.families.settings import (
    CLIP_COLOURS,
    ImageProcessor,
    Json,
    parse,
    require,
    square,
)
from mmserve_vision.layout import Clip, Footage, Layout, Resampling, Sizing, View
from mmserve_vision.video.base import BaseVideo, VideoLimits, read_base_video


class OnevisionVideo(BaseVideo, frozen=True, tag="onevision"):
    tile_size: int
    pooled_side: int

    @property
    def most_frames(self) -> int:
        return min(self.limits.frames, self.limits.tokens // self.pooled_side**2)

    def _arrange(
        self, footage: Footage, frames: tuple[int, ...], times: list[float], sizing: Sizing
    ) -> Layout:
        if sizing != Sizing():
            raise ValueError(NO_SIZING)
        side = self.tile_size
        view = View((), tuple((0, side * tile) for tile in range(len(frames))))
        pooling = Resampling(len(frames), (self.pooled_side, self.pooled_side))
        clip = Clip(frames, (side, side), self.resample)
        return Layout(footage.size, (view,), (pooling.rows + 1,), pooling, clip)  # and a newline


def read_onevision_video(
    family: LlavaOnevision, config: Json, saved: Json, limits: VideoLimits
) -> tuple[LlavaOnevision, OnevisionVideo]:
    saved = {**CLIP_COLOURS, "size": square(384), **saved}
    size = parse(saved | {"kind": ""}, ImageProcessor, "the video processor").resize
    tile = square(family.tile_size)
    require(size == tile, "size", size, f"the tower takes {tile}")
    video = OnevisionVideo(
        **read_base_video(family, saved, limits),
        marker="<video>",
        tile_size=family.tile_size,
        pooled_side=math.ceil(family.encoder.grid / 2),
    )
    return structs.replace(family, video_frames=video.most_frames), video
