"""Requests that killed workers, remembered for a while so that they cannot do it again."""

import time

from mmserve.intake.draft import Order

_MAX_ENTRIES = 4096


class Quarantine:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._expiry: dict[bytes, float] = {}  # soonest first

    def add(self, order: Order) -> None:
        self._expiry.pop(order.fingerprint, None)
        self._expiry[order.fingerprint] = time.monotonic() + self._seconds

    def __len__(self) -> int:
        for fingerprint, expiry in list(self._expiry.items()):
            if expiry > time.monotonic() and len(self._expiry) <= _MAX_ENTRIES:
                break
            del self._expiry[fingerprint]
        return len(self._expiry)

    def __contains__(self, order: Order) -> bool:
        return len(self) > 0 and order.fingerprint in self._expiry
