"""One log entry for a step that failed: none here, if a culprit's own comes soon enough."""

import asyncio
import logging

from mmserve.ipc.messages import Retrying

_SECONDS = 3

log = logging.getLogger(__name__)


class Inquest:
    def __init__(self) -> None:
        self._timer: asyncio.TimerHandle | None = None

    def open(self, retry: Retrying) -> None:
        """The retries that follow belong to the same incident."""
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_SECONDS, self._give_up, retry)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _give_up(self, retry: Retrying) -> None:
        self.close()
        log.warning(
            "A step of %d request(s) failed and was split, with no culprit so far: %s",
            *(retry.requests, retry.cause),
        )
