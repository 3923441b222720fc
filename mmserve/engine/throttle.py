"""A limit that halves after a failure and grows back."""

import time


class Throttle:
    def __init__(self, ceiling: int) -> None:
        self._ceiling = self._limit = ceiling
        self._hold = self._grows_at = 0.0
        self.clock = time.monotonic

    @property
    def limit(self) -> int:
        if self._limit < self._ceiling and self.clock() >= self._grows_at:
            self.lower(2 * self._limit, self._hold)
        return self._limit

    def lower(self, limit: int, seconds: float) -> None:
        """Sets the limit, which from then on doubles every so many seconds."""
        self._limit = max(1, min(limit, self._ceiling))
        self._hold, self._grows_at = seconds, self.clock() + seconds

    def restore(self) -> None:
        self._limit = self._ceiling
