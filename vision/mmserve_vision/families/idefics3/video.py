"""SmolVLM2's video: each frame is squeezed into a tile, and follows a line that gives its time."""

from datetime import timedelta
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct, structs

from mmserve_vision.families.base import NO_SIZING
from mmserve_vision.families.idefics3.layout import (
    FENCE,
    MAX_SIDE,
    OVERVIEW,
    Idefics3,
    to_longest_edge,
)
from mmserve_vision.families.idefics3.numbers import in_words
from mmserve_vision.families.settings import Count, Json, Side, parse, require
from mmserve_vision.layout import Clip, Footage, Layout, Sizing, View
from mmserve_vision.video.base import BaseVideo, Pace, VideoLimits, read_base_video
from mmserve_vision.video.timing import minutes_and_seconds, whole_seconds

_DEFAULT_FPS, _DEFAULT_FRAMES = 1.0, 64  # those of the published checkpoints
_MARGIN = 1  # the seconds that are left out at each end of a long video


class SmolVlmVideo(BaseVideo, frozen=True, tag="smolvlm"):
    tile_size: int
    rows_per_frame: int
    longest_edge: int
    """A frame is scaled to this before it is squeezed."""

    @property
    def has_token(self) -> bool:
        return False

    @property
    def most_frames(self) -> int:
        return min(self.limits.frames, self.limits.tokens // self.rows_per_frame)

    def _choose(self, footage: Footage, pace: Pace) -> list[int]:
        """Both settings apply at once: `num_frames` only bounds what `fps` gives."""
        fps = pace.fps or self.pace.fps or _DEFAULT_FPS
        most = pace.num_frames or self.pace.num_frames or _DEFAULT_FRAMES
        count = max(1, round(min(fps * footage.seconds, most, self.limits.frames)))
        first, last = 0, footage.frames - 1
        if footage.seconds - 2 * _MARGIN > most * fps:  # a product, as in transformers
            margin = _MARGIN * footage.rate
            inner = int(margin), min(int(footage.frames - margin), last)
            if inner[0] < inner[1]:
                first, last = inner
        return sorted({int(place) for place in np.linspace(first, last, count)})

    def _arrange(
        self, footage: Footage, frames: tuple[int, ...], times: list[float], sizing: Sizing
    ) -> Layout:
        if sizing != Sizing():
            raise ValueError(NO_SIZING)
        length = timedelta(seconds=whole_seconds(footage, footage.seconds))
        text = (
            f"You are provided the following series of {in_words(len(frames))} frames "
            f"from a {length} [H:MM:SS] video.\n"
        )
        pieces: list[str | int] = []
        for time in times:
            label = f"\nFrame from {minutes_and_seconds(footage, time)}:{FENCE}{OVERVIEW}"
            pieces += text + label, self.rows_per_frame
            text = FENCE
        side = self.tile_size
        view = View((), tuple((0, side * tile) for tile in range(len(frames))))
        scaled = to_longest_edge(footage.size, self.longest_edge)
        clip = Clip(frames, (side, side), self.resample, via=scaled)
        return Layout(footage.size, (view,), (*pieces, f"{FENCE}\n\n"), clip=clip)


class _Sampling(Struct):
    fps: Annotated[float, Meta(gt=0)]
    max_frames: Count
    video_size: dict[str, Side | None] | None = None


class _Settings(Struct):
    size: dict[str, Side | None] | None = None
    max_image_size: dict[str, Side] | None = None
    video_sampling: _Sampling | None = None


def read_smolvlm_video(
    family: Idefics3, config: Json, saved: Json, limits: VideoLimits
) -> tuple[Idefics3, SmolVlmVideo | None]:
    if config["model_type"] != "smolvlm":  # the first SmolVLM and granite-docling are idefics3
        return family, None
    settings = parse(saved, _Settings, "the video processor")
    saved, size = {"resample": 1, **saved}, settings.size
    if sampling := settings.video_sampling:
        saved |= {"fps": sampling.fps, "num_frames": sampling.max_frames}
        size = size or sampling.video_size  # transformers lets the images' size win
    sides = {name: side for name, side in (size or {"longest_edge": 1456}).items() if side}
    require(set(sides) == {"longest_edge"}, "size", size, "give longest_edge")
    tile = settings.max_image_size or {"longest_edge": 364}
    reason = f"the tower takes tiles of {family.tile_size} pixels"
    require(tile == {"longest_edge": family.tile_size}, "max_image_size", tile, reason)
    video = SmolVlmVideo(
        **read_base_video(family, saved, limits),
        marker="<video>",
        tile_size=family.tile_size,
        rows_per_frame=family.rows_per_tile,
        longest_edge=min(sides["longest_edge"], MAX_SIDE),
    )
    return structs.replace(family, video_frames=video.most_frames), video
