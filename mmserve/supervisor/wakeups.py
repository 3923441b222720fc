"""The calls that a step has news for are woken a few at a time.

The event loop runs all that is ready before it looks at a socket again. Writing to every stream
takes about as long as a small model's step, and the masks that the next step waits for would queue
behind that.
"""

import asyncio
import time
from collections import deque

_CALLS_A_PASS = 4
_MOST_SECONDS = 0.02  # or streams would stand still while others' work makes each pass long


class Wakeups:
    def __init__(self) -> None:
        self._line: deque[tuple[float, asyncio.Future[None]]] = deque()  # with deadlines
        self._woken = 0

    def add(self, sleeper: asyncio.Future[None]) -> None:
        if self._woken < _CALLS_A_PASS:
            self._wake(sleeper)
        else:
            self._line.append((time.monotonic() + _MOST_SECONDS, sleeper))

    def _wake(self, sleeper: asyncio.Future[None]) -> None:
        if sleeper.cancelled():  # its client has left
            return
        sleeper.set_result(None)
        if not self._woken:
            sleeper.get_loop().call_soon(self._begin_pass)
        self._woken += 1

    def _begin_pass(self) -> None:
        self._woken, line, now = 0, self._line, time.monotonic()
        while line and (self._woken < _CALLS_A_PASS or line[0][0] < now):
            self._wake(line.popleft()[1])
