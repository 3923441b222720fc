"""When a video's frames are shown. Processors know only constant rates, which many lack."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median

from mmserve_vision.layout import Footage, Size

_MOST_JITTER = 0.05  # seconds, which a stamp in tenths hardly shows
_ROUNDING = 0.001  # most containers count milliseconds


def footage_of(size: Size, times: Sequence[float], last: float, stated_rate: float = 0) -> Footage:
    """From each frame's start, in order, and how long the last one stays, or 0 if unknown."""
    starts, count = [time - times[0] for time in times], len(times)
    gaps = _gaps(starts)
    if not gaps:
        return Footage(size, count, count / last if last > 0 else stated_rate or 1.0)
    measured = (count - 1) / starts[-1]
    for rate in filter(None, (stated_rate, measured)):
        jitter = min(0.5 / rate, _MOST_JITTER)
        is_even = all(abs(start - number / rate) <= jitter for number, start in enumerate(starts))
        if is_even and last <= 1.5 / rate + jitter:
            return Footage(size, count, rate)
    # A muxer that does not know the last frame's duration writes none, or one tick.
    seconds = starts[-1] + (last if last > _ROUNDING else median(gaps))
    return Footage(size, count, count / seconds, tuple(starts))


def at_constant_rate(footage: Footage) -> Footage:
    """The video as if it were filmed off a screen, just fast enough to miss no frame."""
    if not footage.times:
        return footage
    gaps = _gaps([*footage.times, footage.seconds])
    longest = 1.1 * min(gaps)  # so that 33 and 34 ms make 30 frames a second
    ticks = math.ceil(footage.seconds / fmean(gap for gap in gaps if gap <= longest) - 0.1)
    ticks = max(ticks, 2 * footage.frames)  # with few to spare, a processor's rounding drops one
    return Footage(footage.size, ticks, ticks / footage.seconds)


def frames_shown(footage: Footage, times: Sequence[float]) -> list[int]:
    """The frame that is on the screen at each of these times."""
    return [bisect_right(footage.times, time + _ROUNDING * 0.9) - 1 for time in times]


def _gaps(times: Sequence[float]) -> list[float]:
    return [later - earlier for earlier, later in pairwise(times) if later > earlier]


def whole_seconds(footage: Footage, time: float) -> int:
    """A variable rate's times are computed, and must not fall just short of a whole second."""
    return int(time + (1e-6 if footage.times else 0))


def minutes_and_seconds(footage: Footage, time: float) -> str:
    minutes, seconds = divmod(whole_seconds(footage, time), 60)
    return f"{minutes:02}:{seconds:02}"
