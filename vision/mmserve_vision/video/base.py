"""What every family that takes video states about it."""

from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct

from mmserve_vision.families.base import BaseFamily
from mmserve_vision.families.settings import Count, ImageProcessor, Json, parse, require
from mmserve_vision.layout import Footage, Layout, Sizing
from mmserve_vision.video.timing import at_constant_rate, frames_shown

DEFAULT_FPS = 2.0
_DEFAULT_FRAMES = 32


class Pace(NamedTuple):
    """How many of a file's frames to take: so many a second, so many in all, or every one."""

    fps: float | None = None
    num_frames: int | None = None
    takes_all: bool = False


class VideoLimits(Struct, frozen=True):
    frames: int
    tokens: int


class BaseVideo(Struct, frozen=True, tag_field="family"):
    marker: str
    resample: int
    pace: Pace
    """The checkpoint's own, which may state nothing."""
    limits: VideoLimits

    @property
    def has_token(self) -> bool:
        """If not, the marker is only a processor's word, and the rows take an image's token."""
        return True

    @property
    def wrapper(self) -> tuple[str, ...]:
        """The tokens before and after the marker, if a video's layout takes their place too."""
        return ()

    def layout(self, footage: Footage, pace: Pace, sizing: Sizing | None = None) -> Layout:
        """Raises ValueError for a video that the limits have no room for."""
        asked = footage.frames if pace.takes_all else pace.num_frames or 0
        if asked > self.limits.frames:
            raise ValueError(
                f"{asked} frames, but the limit is {self.limits.frames} (--max-video-frames)"
            )
        if pace.takes_all:
            frames = list(range(footage.frames))
            times = list(footage.times) or [frame / footage.rate for frame in frames]
        else:
            steady = at_constant_rate(footage)
            frames = self._choose(steady, pace if any(pace) else self.pace)
            times = [frame / steady.rate for frame in frames]
            if footage.times:
                frames = frames_shown(footage, times)
        layout = self._arrange(footage, tuple(frames), times, sizing or Sizing())
        if layout.tokens > self.limits.tokens:
            raise ValueError(
                f"its {len(frames)} frames take {layout.tokens} tokens, but the limit is "
                f"{self.limits.tokens} (--max-video-tokens); ask for fewer in mm_processor_kwargs"
            )
        return layout

    def _choose(self, footage: Footage, pace: Pace) -> list[int]:
        """The footage has a constant rate."""
        if pace.fps and not pace.num_frames:
            return self._evenly(footage, int(footage.seconds * pace.fps))
        return self._evenly(footage, pace.num_frames or _DEFAULT_FRAMES)

    def _arrange(
        self, footage: Footage, frames: tuple[int, ...], times: list[float], sizing: Sizing
    ) -> Layout:
        raise NotImplementedError

    def _evenly(self, footage: Footage, count: int) -> list[int]:
        """The first frame of each of so many equal parts."""
        count = max(1, min(count, footage.frames, self.limits.frames))
        return [part * footage.frames // count for part in range(count)]


class _SavedPace(Struct):
    fps: Annotated[float, Meta(gt=0)] | None = None
    num_frames: Count | None = None


def read_base_video(family: BaseFamily, saved: Json, limits: VideoLimits) -> dict[str, Any]:
    """All of BaseVideo's fields but the marker. `saved` has its class's defaults filled in."""
    frames = parse({**saved, "size": {}, "kind": ""}, ImageProcessor, "the video processor")
    require(frames.do_resize, "do_resize", False, "a tower takes only certain sizes")
    require(not frames.do_center_crop, "do_center_crop", True, "frames are never cropped")
    colours, expected = frames.normalization, family.normalization
    require(colours == expected, "the frames' colours", colours, f"images have {expected}")
    pace = parse(saved, _SavedPace, "the video processor")
    return {"resample": frames.resample, "pace": Pace(pace.fps, pace.num_frames), "limits": limits}
