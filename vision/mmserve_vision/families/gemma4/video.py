"""Gemma 4's video: each frame is an image with a smaller budget, and follows its time."""

from msgspec import structs

from mmserve_vision.families.gemma4.layout import END, START, Gemma4, fill_budget
from mmserve_vision.families.gemma4.settings import read_budget
from mmserve_vision.families.settings import GEMMA4_COLOURS, Json, require
from mmserve_vision.layout import Clip, Footage, Layout, Sizing, View
from mmserve_vision.video.base import BaseVideo, VideoLimits, read_base_video
from mmserve_vision.video.timing import minutes_and_seconds

_DEFAULT_BUDGET = 70


class Gemma4Video(BaseVideo, frozen=True, tag="gemma4"):
    square_side: int
    budget: int
    """A frame's feature rows."""
    most_budget: int
    """What a request may raise that to."""

    def _arrange(
        self, footage: Footage, frames: tuple[int, ...], times: list[float], sizing: Sizing
    ) -> Layout:
        side = self.square_side
        sizing.check(self.most_budget * side**2)
        _, pixels = sizing.within(1, self.budget * side**2)
        columns, rows = fill_budget(footage.size, side, max(pixels // side**2, 1))
        pieces: list[str | int] = []
        for time in times:
            before = f"{END} " if pieces else ""
            pieces += f"{before}{minutes_and_seconds(footage, time)} {START}", columns * rows
        size = columns * side, rows * side
        clip = Clip(frames, size, self.resample)
        return Layout(footage.size, (View((size,), ()),), (*pieces, END), clip=clip)


def read_gemma4_video(
    family: Gemma4, config: Json, saved: Json, limits: VideoLimits
) -> tuple[Gemma4, Gemma4Video]:
    saved = GEMMA4_COLOURS | {key: value for key, value in saved.items() if value is not None}
    samples = saved.get("do_sample_frames", True)
    require(samples, "do_sample_frames", samples, "only a request can take every frame")
    budget = read_budget(saved, _DEFAULT_BUDGET, family.encoder, "the video processor")
    video = Gemma4Video(
        **read_base_video(family, saved, limits),
        marker="<|video|>",
        square_side=family.encoder.square_side,
        budget=budget,
        most_budget=max(budget, family.budget),
    )
    return structs.replace(family, frame_rows=video.most_budget, video_rows=limits.tokens), video
