"""The front's view of the keeper and of one worker.

With tensor parallelism each is a process for every rank. They live and die as one, and the first
speaks for all.
"""

import asyncio
import os
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import psutil
from msgspec.structs import replace

from mmserve.ipc.channel import close_all
from mmserve.ipc.child import Child, describe_exit
from mmserve.ipc.messages import (
    Boot,
    Fatal,
    FromKeeper,
    FromWorker,
    Handed,
    Loading,
    MemoryPlan,
    MemoryQuery,
    MemoryReport,
    Message,
    Progress,
    Ready,
    SharedStore,
    Stored,
    Warm,
)
from mmserve.ipc.recorder import Chore, Member, Recorder
from mmserve.ipc.signals import crash_signals_blocked, was_killed
from mmserve.settings import Settings

_SILENCE_WHILE_STARTING = 600
_STOPPED = psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP

M = TypeVar("M", bound=Message)
OnLoading = Callable[[Loading], None]


class Died(Exception):
    def __init__(self, fatal: Fatal) -> None:
        super().__init__(fatal.reason)
        self.remedy, self.from_outside = fatal.remedy, fatal.from_outside


class _Handle(Child):
    def __init__(self, module: str, incoming: Any) -> None:
        try:
            with crash_signals_blocked():
                super().__init__(module, incoming)
        except OSError as error:
            raise Died(Fatal(f"cannot start a process: {error}")) from error
        self._our_reason: Died | None = None
        self.lost_at = 0.0
        """When its death showed, which is some time before it can be reaped."""

    def kill_because(self, reason: str, from_outside: bool = False) -> None:
        self._our_reason = self._our_reason or Died(Fatal(reason, from_outside=from_outside))
        self.kill()

    async def receive(self) -> tuple[Any, list[int]]:
        """Raises Died only once the process is reaped, and all that it sent has been read."""
        try:
            message, descriptors = await self.channel.receive()
        except EOFError:
            self.lost_at = time.monotonic()
            status = await self._clear_away()
            died = Died(Fatal(describe_exit(status), from_outside=was_killed(status)))
            raise self._our_reason or died from None
        if isinstance(message, Fatal):
            self.lost_at = time.monotonic()
            await self._clear_away()
            raise Died(message)
        return message, descriptors

    async def _clear_away(self) -> int:
        return await super().end()

    async def expect(self, kind: type[M], on_loading: OnLoading | None) -> tuple[M, list[int]]:
        while True:
            try:
                async with asyncio.timeout(_SILENCE_WHILE_STARTING):
                    message, descriptors = await self.receive()
            except TimeoutError:
                self.kill_because(f"no sign of life for {_SILENCE_WHILE_STARTING} s while starting")
                continue
            if isinstance(message, kind):
                return message, descriptors
            if on_loading and isinstance(message, Loading):
                on_loading(message)


class _Ranks(_Handle):
    def __init__(self, module: str, incoming: Any, ranks: int) -> None:
        super().__init__(module, incoming)
        self._followers: list[_Handle] = []
        try:
            for _ in range(1, ranks):
                self._followers.append(_Handle(module, incoming))
        except Died:
            for rank in self._ranks:
                rank.kill()
                rank.channel.close()
            raise

    @property
    def _ranks(self) -> list[_Handle]:
        return [self, *self._followers]

    @property
    def pids(self) -> list[int]:
        return [rank.pid for rank in self._ranks]

    @property
    def is_whole(self) -> bool:
        return all(rank.alive for rank in self._ranks)

    async def query_memory(self, settings: Settings, first_seat: int) -> list[MemoryReport]:
        for seat, rank in enumerate(self._ranks, first_seat):
            rank.channel.send(MemoryQuery(settings, seat))
        return [(await rank.expect(MemoryReport, None))[0] for rank in self._ranks]

    async def end(self) -> int:
        for follower in self._followers:
            follower.kill()
        status = await super().end()
        for follower in self._followers:
            await follower.end()
        return status


class Keeper(_Ranks):
    def __init__(self, ranks: int) -> None:
        super().__init__("mmserve.worker.keeper", FromKeeper, ranks)
        self.orders_to_attach: list[Boot] = []
        self.descriptors: list[list[int]] = [[] for _ in range(ranks)]

    @property
    def is_loaded(self) -> bool:
        return bool(self.orders_to_attach)

    async def load(self, boots: list[Boot], on_loading: OnLoading | None) -> None:
        for rank, boot in zip(self._ranks, boots, strict=True):
            rank.channel.send(boot)
        # All are heard at once, since one whose reports of progress pile up would stop loading.
        try:
            async with asyncio.TaskGroup() as group:
                waits = [
                    group.create_task(self._await_store(index, on_loading))
                    for index in range(len(boots))
                ]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        self.orders_to_attach = [
            replace(boot, store=wait.result()) for boot, wait in zip(boots, waits, strict=True)
        ]

    async def _await_store(self, index: int, on_loading: OnLoading | None) -> SharedStore:
        stored, self.descriptors[index] = await self._ranks[index].expect(
            Stored, None if index else on_loading
        )
        return stored.store

    async def end(self) -> int:
        for descriptors in self.descriptors:
            close_all(descriptors)
            descriptors.clear()
        return await super().end()


class Worker(_Ranks):
    """Each has a channel of its own, closed at its death: no stale message can reach the front."""

    def __init__(self, max_rows: int, ranks: int) -> None:
        module = "mmserve.worker.worker" if ranks == 1 else "mmserve.worker.ranks"
        super().__init__(module, FromWorker, ranks)
        # The ranks write the same steps to it, so it has the fatal one whichever was ahead.
        self._recorder_descriptor = Recorder.allocate(max_rows, ranks)
        self._recorder = Recorder(self._recorder_descriptor)
        self._acknowledged = 0
        self._watches: list[asyncio.Task[None]] = []
        self.is_booted = False
        self.is_warm = False
        self.plan: MemoryPlan | None = None

    def boot(self, boots: list[Boot], stores: Sequence[list[int]] = ()) -> None:
        """Takes each rank's orders, and the descriptors of its store if a keeper has it."""
        if self.is_booted:
            return
        self.is_booted = True
        with ExitStack() as ours:
            ties = _tie_together(len(boots), ours)
            for index, rank in enumerate(self._ranks):
                store = stores[index] if stores else []
                handed = Handed(self._recorder_descriptor, store, ties[index])
                rank.channel.send(boots[index], handed.flatten())
        self._watches = [
            asyncio.create_task(self._share_fate(follower, rank))
            for rank, follower in enumerate(self._followers, 1)
        ]

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        self.channel.send(message, descriptors)
        for follower in self._followers:
            try:
                follower.channel.send(message, descriptors)
            except OSError as error:
                self.kill_because(f"a message reached only some of the ranks: {error}", True)

    async def end(self) -> int:
        while self._watches:
            self._watches.pop().cancel()
        return await super().end()

    async def _clear_away(self) -> int:
        return await self.end()  # the fence is for every rank

    async def _share_fate(self, follower: _Handle, rank: int) -> None:
        """Its death becomes the leader's, whose last reports are still read."""
        try:
            while True:
                await follower.receive()
        except Died as died:
            fatal = Fatal(f"rank {rank}: {died}", died.remedy, died.from_outside)
            self._our_reason = self._our_reason or Died(fatal)
            self.kill()

    async def become_ready(self, on_loading: OnLoading | None, warm: bool) -> MemoryPlan:
        self.plan = self.plan or (await self.expect(Ready, on_loading))[0].plan
        if warm and not self.is_warm:
            await self.expect(Warm, on_loading)
        return self.plan

    async def receive(self) -> tuple[Any, list[int]]:
        message, descriptors = await super().receive()
        if isinstance(message, Progress):
            self._acknowledged = message.step
        self.is_warm |= isinstance(message, Warm)
        return message, descriptors

    @property
    def is_stopped(self) -> bool:
        with suppress(psutil.Error):
            return any(psutil.Process(pid).status() in _STOPPED for pid in self.pids)
        return False

    def pulses(self) -> Sequence[tuple[int, float]]:
        """Until it is ready it has no heartbeat, so each rank's CPU time stands in."""
        if self.plan:
            return self._recorder.pulses()
        return [(rank.pid, rank.activity()[0]) for rank in self._ranks]

    def unfinished_chores(self) -> set[Chore]:
        return self._recorder.chores()

    def unreported_steps(self) -> list[list[Member]]:
        return self._recorder.steps_after(self._acknowledged)

    async def dismiss(self) -> None:
        await self.end()
        if self._recorder_descriptor >= 0:
            self._recorder.close()
            os.close(self._recorder_descriptor)
            self._recorder_descriptor = -1


def _tie_together(ranks: int, ours: ExitStack) -> list[list[int]]:
    """Each rank's descriptors: the rendezvous, and its ends of the leader's links to the others."""
    if ranks == 1:
        return [[]]
    rendezvous = os.memfd_create("mmserve-rendezvous")
    ours.callback(os.close, rendezvous)
    ties = [[rendezvous] for _ in range(ranks)]
    for follower in ties[1:]:
        for tie, end in zip((ties[0], follower), socket.socketpair(), strict=True):
            tie.append(ours.enter_context(end).fileno())
    return ties
