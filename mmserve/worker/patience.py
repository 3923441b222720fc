"""How long a step's draws wait for masks. Those that are still missing then are parked."""

import math

from mmserve.engine.engine import Holdup

_FREE_PART = 2 / 3  # of a step. The host needs the rest to launch the next before this one ends
_STEPS_LOST = 2  # by a row that is parked
_MOST_IDLE_SECONDS = 0.002


class Patience:
    """Waits while that is free, and then for as long as parking would cost the average row."""

    def __init__(self, now: float) -> None:
        self._began, self._idle_since = now, math.inf

    def lasts(self, holdup: Holdup, now: float) -> bool:
        if holdup.is_device_idle:
            self._idle_since = min(self._idle_since, now)
        free_until = min(self._idle_since, self._began + _FREE_PART * holdup.step_seconds)
        overtime = holdup.share * _STEPS_LOST * holdup.step_seconds
        return now < min(free_until + overtime, self._idle_since + _MOST_IDLE_SECONDS)
