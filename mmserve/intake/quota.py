"""Bounds the number of live requests and the memory that they hold."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from mmserve.errors import InvalidRequest, Overloaded
from mmserve.settings import Settings


class Quota:
    def __init__(self, settings: Settings) -> None:
        self.max_requests, self.max_bytes = settings.max_queued_requests, settings.max_queued_bytes
        self.requests = self.bytes = 0


@dataclass(frozen=True)
class Origin:
    """What the log and the metrics know a call by."""

    request_id: str = ""
    arrived_at: float = field(default_factory=time.monotonic)


class Lease(ExitStack):
    """All that one call holds, from its first byte to its last. Leaving it gives it all back."""

    def __init__(self, quota: Quota, origin: Origin | None = None) -> None:
        super().__init__()
        self._quota, self.origin = quota, origin or Origin()
        self._requests = self._bytes = 0
        self.take(requests=1)
        self.callback(self._give_back)

    def take(self, requests: int = 0, size: int = 0) -> None:
        quota = self._quota
        for wanted, ours, used, limit, unit in (
            (requests, self._requests, quota.requests, quota.max_requests, "requests"),
            (size, self._bytes, quota.bytes, quota.max_bytes, "bytes"),
        ):
            flag = f"{limit} {unit} (--max-queued-{unit})"
            if ours + wanted > limit:
                raise InvalidRequest("body", f"this call alone needs more than the server's {flag}")
            if used + wanted > limit:
                raise Overloaded(f"the server is at its limit of {flag}; try again shortly")
        self._requests += requests
        self._bytes += size
        quota.requests += requests
        quota.bytes += size

    def _give_back(self) -> None:
        self._quota.requests -= self._requests
        self._quota.bytes -= self._bytes
