"""Small processes that run native code on what clients send.

One that crashes or hangs fails the input that it was working on, and is replaced. Any process may
work in any lane. A pool keeps enough for one lane, and starts more while several lanes are in use.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Container
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

from msgspec import Struct

from mmserve.call_record import CallRecord, Stage
from mmserve.callers import Share
from mmserve.errors import Unavailable
from mmserve.ipc.channel import Received, close_all, in_memory
from mmserve.ipc.child import Child, describe_exit
from mmserve.ipc.lanes import LANES, Cost, Turn, new_lanes

_START_SECONDS = 60
_INLINE_BYTES = 1 << 19
_WATCH_SECONDS = 0.05
_LEAST_PACE = 0.25  # of the clock: what counts as work for a process that sleeps or is stopped
_SURPLUS_SECONDS = 10  # a process beyond the pool's size is ended after so long without a job

Compose = Callable[[int], tuple[Struct, bytes | None]]
"""Gives the job, and any data that goes with it, for the process of this id."""

log = logging.getLogger(__name__)


class Owner(NamedTuple):
    """Whom a job is done for."""

    request: str
    share: Share
    record: CallRecord | None = None

    def timed(self, stage: Stage) -> AbstractContextManager[None]:
        return self.record.timed(stage) if self.record else nullcontext()


class PoolSpec(NamedTuple):
    """What a pool's processes do. Each sends a message when it is ready, then one for each job."""

    module: str
    result: Any
    name: str
    seconds: float
    on_crash: str
    on_hang: str
    briefing: tuple[Struct, bytes] | None = None
    """Sent to each process before it is ready."""


class BadInput(Exception):
    pass


class Hung(BadInput):
    pass


class _Crashed(BadInput):
    pass


class _Interrupted(Exception):
    """The job was abandoned, or has to start afresh in a slower lane."""


class _Process(Child):
    def __init__(self, spec: PoolSpec, copiers: ThreadPoolExecutor) -> None:
        super().__init__(spec.module, spec.result)
        self._spec, self._copiers, self._has_started = spec, copiers, False
        self.idle_since = time.monotonic()
        if spec.briefing:  # now, so that a spare is ready by the time that it is needed
            self.brief(*spec.briefing)

    async def ask(self, compose: Compose, turn: Turn, on_tick: Callable[[], None]) -> Received:
        if not self._has_started:
            await self._await_start()
        if turn.is_abandoned:
            raise _Interrupted
        await self._send(*compose(self.pid))
        start = time.monotonic()
        try:
            return await self._watch(start, turn, on_tick)
        except EOFError:
            status = describe_exit(await self.end())
            raise _Crashed(f"{self._spec.on_crash} with {status}") from None
        finally:
            self.idle_since = time.monotonic()
            turn.seconds = self.idle_since - start

    async def _watch(self, start: float, turn: Turn, on_tick: Callable[[], None]) -> Received:
        """Work is told by the CPU's time, so that a busy machine makes no job look slow."""
        cpu_before = None
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_WATCH_SECONDS):
                    return await self.channel.receive()
            turn.seconds, (cpu, is_runnable) = time.monotonic() - start, self.activity()
            if turn.seconds > self._spec.seconds:
                await self.end()
                raise Hung(self._spec.on_hang)
            if cpu_before is None:  # not read at the start, since most jobs never get here
                cpu_before = cpu - _WATCH_SECONDS
            least = 0 if is_runnable else _LEAST_PACE * turn.seconds
            work = min(max(cpu - cpu_before, least), turn.seconds)
            if not turn.may_go_on(work):
                await self.end()
                raise _Interrupted
            on_tick()

    async def _send(self, record: Struct, data: bytes | None) -> None:
        if data is None:
            self.channel.send(record)
            return
        # In a memfd: through the socket, a photo would take a dozen turns of a busy event loop.
        if len(data) <= _INLINE_BYTES:
            file = in_memory(data)
        else:
            file = await asyncio.wrap_future(self._copiers.submit(in_memory, data))
        with file:
            self.channel.send(record, [file.fileno()])

    async def _await_start(self) -> None:
        """Neither the time that this takes nor its failure is the input's fault."""
        try:
            async with asyncio.timeout(_START_SECONDS):
                await self.channel.receive()
        except (EOFError, TimeoutError):
            raise ChildProcessError(f"it ended with {describe_exit(await self.end())}") from None
        self._has_started = True


class Pool:
    def __init__(self, spec: PoolSpec, size: int) -> None:
        self._spec, self.size = spec, size
        self._idle: list[_Process] = []  # the last one used has the warmest memory, and goes next
        self._busy: set[_Process] = set()
        self._lanes = new_lanes(size)
        self._copiers = ThreadPoolExecutor(len(LANES) * size, "mmserve-copy")
        self._retirement: asyncio.Task[None] | None = None
        self._jobs: set[asyncio.Task[Received]] = set()
        self._kept, self._is_closed = 0, False
        self.on_fault: Callable[[str], None] = lambda kind: None
        """Hears of each `crash` and `hang`."""

    def start(self, count: int | None = None) -> None:
        """So many, or all. The first job starts the rest."""
        self._kept = max(self._kept, count or self.size)
        self._replace_dead()

    @property
    def pids(self) -> list[int]:
        self._replace_dead()
        return sorted(process.pid for process in (*self._idle, *self._busy))

    async def ask(
        self, compose: Compose, owner: Owner, cost: Cost, familiar: Container[int] = ()
    ) -> Received:
        """Raises BadInput if the fault is the data's, and otherwise Unavailable.

        `familiar` has the ids of processes that would do the job sooner than others.
        """
        while True:
            turn = Turn(self._lanes, owner.share, cost)
            await turn.enter()
            # In a task of its own, since the process stays busy when the caller leaves.
            task = asyncio.create_task(self._run(compose, owner.request, turn, familiar))
            self._jobs.add(task)
            task.add_done_callback(self._jobs.discard)
            try:
                with suppress(_Interrupted):
                    return await asyncio.shield(task)
            except asyncio.CancelledError:
                turn.abandoned_at = time.monotonic()
                task.add_done_callback(_drop_result)
                raise

    async def close(self) -> None:
        self._is_closed = True
        if self._retirement:
            self._retirement.cancel()
        await asyncio.gather(*(process.end() for process in (*self._idle, *self._busy)))
        await asyncio.gather(*self._jobs, return_exceptions=True)

    async def _run(
        self, compose: Compose, request: str, turn: Turn, familiar: Container[int]
    ) -> Received:
        name = self._spec.name
        self.start()
        try:
            # A first crash may be due to a kill from outside, or to an earlier input.
            with suppress(_Crashed, OSError):
                return await self._attempt(compose, turn, self._take_idle(familiar))
            return await self._attempt(compose, turn, None)
        except BadInput as error:
            log.warning("Request %r: %s. The %s is replaced.", request, error, name)
            raise
        except OSError as error:
            log.error("Request %r failed with 503: no %s starts: %s", request, name, error)
            raise Unavailable(f"no {name} starts: {error}") from None
        finally:
            turn.leave()
            self._replace_dead()

    def _take_idle(self, familiar: Container[int]) -> _Process | None:
        if not self._idle:
            return None
        known = (process for process in reversed(self._idle) if process.pid in familiar)
        self._idle.remove(process := next(known, self._idle[-1]))
        return process

    async def _attempt(self, compose: Compose, turn: Turn, process: _Process | None) -> Received:
        """With no process given, it takes a new one."""
        if self._is_closed:
            raise Unavailable("the server is shutting down")
        process = process or _Process(self._spec, self._copiers)
        self._busy.add(process)
        try:
            return await process.ask(compose, turn, lambda: self._keep_a_spare(turn))
        except BadInput as error:
            self.on_fault("crash" if isinstance(error, _Crashed) else "hang")
            raise
        finally:
            self._busy.remove(process)
            if process.alive:
                self._idle.append(process)

    def _keep_a_spare(self, turn: Turn) -> None:
        """While slow jobs have every process, a quick one would have to wait for a start."""
        if turn.lane and turn.seconds > LANES[0].tolerates and not self._idle:
            self._start_up_to(min(len(self._busy) + 1, len(LANES) * self.size))

    def _replace_dead(self) -> None:
        for process in [process for process in self._idle if not process.alive]:
            self._idle.remove(process)
            process.channel.close()
        self._start_up_to(self._kept)

    def _start_up_to(self, count: int) -> None:
        if self._is_closed:
            return
        with suppress(OSError):  # the next job tries again, and reports it
            while self._count() < count:
                self._idle.insert(0, _Process(self._spec, self._copiers))
        if self._count() > self.size and not self._retirement:
            self._retirement = asyncio.create_task(self._retire_surplus())

    def _count(self) -> int:
        return len(self._idle) + len(self._busy)

    async def _retire_surplus(self) -> None:
        while self._count() > self.size:
            spares = 1 if self._busy else 0
            unused = time.monotonic() - _SURPLUS_SECONDS
            if len(self._idle) > spares and self._idle[0].idle_since < unused:
                await self._idle.pop(0).end()
            else:
                await asyncio.sleep(_SURPLUS_SECONDS / 10)
        self._retirement = None


def _drop_result(task: "asyncio.Task[Received]") -> None:
    if not task.cancelled() and not task.exception():
        close_all(task.result()[1])
