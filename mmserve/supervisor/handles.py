"""The front's view of the keeper and of one worker."""

import asyncio
import os
import signal
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar

from mmserve.ipc.channel import close_all
from mmserve.ipc.child import Child, describe_exit
from mmserve.ipc.messages import (
    Boot,
    Fatal,
    FromKeeper,
    FromWorker,
    Loading,
    MemoryPlan,
    Message,
    Progress,
    Ready,
    SharedStore,
    Stored,
    Warm,
)
from mmserve.ipc.recorder import Member, Recorder

_SILENCE_WHILE_STARTING = 600

M = TypeVar("M", bound=Message)
OnLoading = Callable[[Loading], None]


class Death(NamedTuple):
    number: int
    cause: str
    from_outside: bool
    """An operator's or the kernel's SIGKILL, or the keeper's death. It never convicts."""
    steps: list[list[Member]]
    """The steps that the worker had begun and not reported."""


class Outage(Enum):
    """Why a replica will have no worker for a while. A standby's takeover is too short to count."""

    NONE = auto()
    STARTING = auto()
    FAILING = auto()


class Died(Exception):
    def __init__(self, words: Fatal, killed: bool = False) -> None:
        super().__init__(words.reason)
        self.remedy, self.killed = words.remedy, killed


class _Handle(Child):
    def __init__(self, module: str, incoming: Any) -> None:
        try:
            super().__init__(module, incoming)
        except OSError as error:
            raise Died(Fatal(f"cannot start a process: {error}")) from error
        self._our_reason: str | None = None

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        self.channel.send(message, descriptors)

    def execute(self, reason: str) -> None:
        self._our_reason = self._our_reason or reason
        self.kill()

    async def receive(self) -> tuple[Any, list[int]]:
        """Raises Died only once the process is reaped, and all that it sent has been read."""
        try:
            message, descriptors = await self.channel.receive()
        except EOFError:
            status = await self.end()
            killed = status == -signal.SIGKILL and not self._our_reason
            raise Died(Fatal(self._our_reason or describe_exit(status)), killed) from None
        if isinstance(message, Fatal):
            await self.end()
            raise Died(message)
        return message, descriptors

    async def expect(self, kind: type[M], on_loading: OnLoading | None) -> tuple[M, list[int]]:
        while True:
            try:
                async with asyncio.timeout(_SILENCE_WHILE_STARTING):
                    message, descriptors = await self.receive()
            except TimeoutError:
                self.execute(f"no sign of life for {_SILENCE_WHILE_STARTING} s while starting")
                continue
            if isinstance(message, kind):
                return message, descriptors
            if on_loading and isinstance(message, Loading):
                on_loading(message)


class Keeper(_Handle):
    def __init__(self) -> None:
        super().__init__("mmserve.runner.keeper", FromKeeper)
        self.store: SharedStore | None = None
        self.descriptors: list[int] = []

    async def load(self, boot: Boot, on_loading: OnLoading | None) -> None:
        self.channel.send(boot)
        stored, self.descriptors = await self.expect(Stored, on_loading)
        self.store = stored.store

    async def end(self) -> int:
        close_all(self.descriptors)
        self.descriptors = []
        return await super().end()


class Worker(_Handle):
    """Each has a channel of its own, closed at its death: no stale message can reach the front."""

    def __init__(self, max_rows: int) -> None:
        super().__init__("mmserve.runner.worker", FromWorker)
        self._recorder_descriptor = Recorder.allocate(max_rows)
        self._recorder = Recorder(self._recorder_descriptor)
        self._acknowledged = 0
        self.is_booted = False
        self.is_warm = False
        self.plan: MemoryPlan | None = None

    def boot(self, boot: Boot, descriptors: list[int]) -> None:
        if not self.is_booted:
            self.is_booted = True
            self.channel.send(boot, [self._recorder_descriptor, *descriptors])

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
    def heartbeat(self) -> int:
        return self._recorder.heartbeat

    def unreported_steps(self) -> list[list[Member]]:
        return self._recorder.steps_after(self._acknowledged)

    async def dismiss(self) -> None:
        await self.end()
        if self._recorder_descriptor >= 0:
            self._recorder.close()
            os.close(self._recorder_descriptor)
            self._recorder_descriptor = -1
