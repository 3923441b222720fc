"""Requests that killed workers, remembered for a while so that they cannot do it again."""

import time

from mmserve.intake.draft import Order

MAX_ENTRIES = 4096


class Quarantine:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._expiry: dict[bytes, float] = {}  # soonest first

    def add(self, order: Order) -> None:
        self._expiry.pop(order.fingerprint, None)
        self._expiry[order.fingerprint] = time.monotonic() + self._seconds
        self._prune()

    def __len__(self) -> int:
        self._prune()
        return len(self._expiry)

    def __contains__(self, order: Order) -> bool:
        return len(self) > 0 and order.fingerprint in self._expiry  # a fingerprint takes a hash

    def _prune(self) -> None:
        while self._expiry:
            fingerprint, expiry = next(iter(self._expiry.items()))
            if expiry > time.monotonic() and len(self._expiry) <= MAX_ENTRIES:
                return
            del self._expiry[fingerprint]
