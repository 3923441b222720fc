"""The matchers that quick answers share, each of which gets one message a step.

They are only a short cut. When one stalls or dies, all that it owed goes to the isolated matchers,
which find out whose fault it was.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import count

from msgspec import Struct

from mmserve.grammar.match import Match, Seat
from mmserve.grammar.shared_matcher_process import Job, Jobs, Replies
from mmserve.ipc.child import Child, describe_exit
from mmserve.ipc.interning import Interned
from mmserve.ipc.masks import Ahead, unpack_path

_MOST_BYTES = 1 << 17  # of a grammar, which goes through the socket with each new answer
_QUICK_SECONDS = 0.002  # a token, on average
_STALL_SECONDS = 0.04  # of work without a reply
_WATCH_SECONDS = 0.02
_HANG_SECONDS = 2
_TRIAL_SECONDS = 0.5  # by when an isolated matcher has told a slow job from a quick one
_DISTRUST_SECONDS = 10
_RESTART_SECONDS = 1

Ask = tuple[Match, Sequence[int], list[int]]
"""With the answer's tokens, and a guess at the next ones."""
Answers = list[tuple[Match, bytes | None, Sequence[Ahead]]]
"""Each with its mask and its path. None is for an isolated matcher to work out."""

log = logging.getLogger(__name__)


class SharedMatchers:
    def __init__(self, size: int) -> None:
        self._size = size
        self._matchers: dict[int, _Matcher] = {}  # by process id
        self._keepers: list[asyncio.Task[None]] = []
        self._distrusted: dict[tuple[str, str], float] = {}  # users, until when
        self.briefing: tuple[Struct, bytes] | None = None
        self.on_masks: Callable[[Answers], None] = lambda answers: None

    @property
    def pids(self) -> list[int]:
        return list(self._matchers)

    def ask(self, asks: Iterable[Ask]) -> None:
        """`on_masks` hears of each exactly once, perhaps at once. The first call starts them."""
        if not self._keepers and self.briefing:
            self._keepers = [asyncio.create_task(self._keep_one()) for _ in range(self._size)]
        now, refused = time.monotonic(), Answers()
        for match, tokens, guess in asks:
            if matcher := self._place(match, now):
                matcher.add(match, tokens, guess)
            else:
                match.leave_seat()
                refused.append((match, None, ()))
        for matcher in self._matchers.values():
            matcher.flush()
        if refused:
            self.on_masks(refused)

    def note(self, match: Match, seconds: float, masks: int = 1) -> None:
        """What one of its jobs took, in either kind of matcher."""
        match.cost.note(seconds / masks)
        if seconds > _STALL_SECONDS:
            self.distrust(match)
        elif match.cost.average > _QUICK_SECONDS:
            match.cost.isolate(time.monotonic() + _DISTRUST_SECONDS)

    def distrust(self, match: Match) -> None:
        """All its user's calls, or each new one could stall a shared matcher once more."""
        now = time.monotonic()
        self._distrusted = {user: end for user, end in self._distrusted.items() if end > now}
        self._distrusted[match.owner.share[:2]] = now + _DISTRUST_SECONDS

    async def close(self) -> None:
        self.briefing = None
        for keeper in self._keepers:
            if not keeper.cancelling():  # or it would stop reaping its matcher
                keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)

    def _place(self, match: Match, now: float) -> "_Matcher | None":
        if now < match.cost.isolated_until or now < self._distrusted.get(match.owner.share[:2], 0):
            return None
        if match.seat and (own := self._matchers.get(match.seat.matcher)) and own.is_ready:
            return own
        match.leave_seat()
        if len(match.grammar.text) > _MOST_BYTES:
            return None
        ready = (matcher for matcher in self._matchers.values() if matcher.is_ready)
        return min(ready, key=lambda matcher: matcher.seats, default=None)

    async def _keep_one(self) -> None:
        while self.briefing:
            began = time.monotonic()
            with suppress(OSError):  # the isolated matchers report it, if no process starts
                matcher = _Matcher(self)
                self._matchers[matcher.pid] = matcher
                try:
                    matcher.brief(*self.briefing)
                    await matcher.serve()
                finally:
                    del self._matchers[matcher.pid]
                    status = await matcher.end()
                log.warning(
                    "A shared matcher ended with %s, and is replaced.", describe_exit(status)
                )
            await asyncio.sleep(began + _RESTART_SECONDS - time.monotonic())


class _Matcher(Child):
    def __init__(self, matchers: SharedMatchers) -> None:
        super().__init__("mmserve.grammar.shared_matcher_process", Replies)
        self._matchers, self._received = matchers, Interned()
        self.is_ready, self.seats = False, 0
        self._numbers, self._unsent = count(), Jobs([], [])
        self._owed: dict[int, Match] = {}  # by seat
        self._overdue: dict[int, Match] = {}  # given up, though a reply may yet name the cause
        self._replies, self._watch = 0, asyncio.Event()

    def add(self, match: Match, tokens: Sequence[int], guess: list[int]) -> None:
        grammar = None
        if not (seat := match.seat):
            match.seat = seat = Seat(next(self._numbers), self.pid, self._vacate)
            grammar, self.seats = (match.grammar.kind, match.grammar.text), self.seats + 1
        new, seat.seen = list(tokens[seat.seen :]), len(tokens)
        self._unsent.jobs.append(Job(seat.number, new, guess, match.cost.average, grammar))
        self._owed[seat.number] = match

    def flush(self) -> None:
        if self._unsent.jobs:
            self.channel.send(self._unsent)
            self._unsent = Jobs([], [])
            self._watch.set()

    async def serve(self) -> None:
        """Until it dies."""
        watchdog = asyncio.create_task(self._watch_for_stalls())
        try:
            while True:
                self._take((await self.channel.receive())[0])
        except EOFError:
            self._give_up()
        finally:
            watchdog.cancel()

    def _take(self, message: Replies) -> None:
        self.is_ready, self._replies, answers = True, self._replies + 1, Answers()
        for reply in message.replies:
            mask = None if reply.mask is None else self._received.unpack(reply.mask)
            path = unpack_path(reply.path, self._received)
            owed = self._owed.pop(reply.seat, None)
            if not (match := owed or self._overdue.pop(reply.seat, None)):
                continue
            if mask:
                self._matchers.note(match, reply.seconds, 1 + len(path))
            elif reply.has_failed:
                match.cost.isolate(time.monotonic() + _DISTRUST_SECONDS)
            if owed:
                answers.append((match, mask, path))
        self._matchers.on_masks(answers)

    def _vacate(self, seat: Seat) -> None:
        self.seats -= 1
        self._unsent.vacated.append(seat.number)

    def _give_up(self) -> None:
        """Any of those that wait may be the cause, so each one's call is isolated for a while."""
        self.is_ready, owed, self._owed = False, self._owed, {}
        self._overdue |= owed
        for match in owed.values():
            match.leave_seat()
            match.cost.isolate(time.monotonic() + _TRIAL_SECONDS)
        self._matchers.on_masks([(match, None, ()) for match in owed.values()])

    async def _watch_for_stalls(self) -> None:
        while True:
            if not self._owed:
                self._watch.clear()
                await self._watch.wait()
            replies = self._replies
            await asyncio.sleep(_WATCH_SECONDS)
            if self._owed and replies == self._replies:
                await self._watch_silence()

    async def _watch_silence(self) -> None:
        """Work is told by the CPU's time, so that a busy machine makes no job look slow."""
        replies, began, (cpu_before, was_runnable) = (
            self._replies,
            time.monotonic(),
            self.activity(),
        )
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if replies != self._replies:
                return
            cpu, is_runnable = self.activity()
            is_hung = time.monotonic() > began + _HANG_SECONDS
            has_overrun = cpu - cpu_before + _WATCH_SECONDS >= _STALL_SECONDS
            if self.is_ready and (has_overrun or not (is_runnable or was_runnable)):
                self._give_up()
            if is_hung:
                self.kill()
            was_runnable = is_runnable
