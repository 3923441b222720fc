"""Runs a Service on a thread of its own, so that it needs nothing of the caller's event loop.

The thread starts every child, and the kernel kills the children when it ends. Whatever touches
the service, an ASGI application over it included, has to get there through `submit`.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import uvloop

from mmserve.errors import Unavailable
from mmserve.settings import Settings
from mmserve.sockets import allow_many_connections
from mmserve.supervisor.fleet import Fleet

_CLOSED = "the engine is closed"

T = TypeVar("T")


class Host:
    def __init__(self, settings: Settings) -> None:
        """Returns once the model serves."""
        allow_many_connections()  # each decoded image is a descriptor too
        self._fleet, self._pid = Fleet(settings), os.getpid()
        self._loop, self._closing = uvloop.new_event_loop(), asyncio.Event()
        self._lock, self._is_closed = threading.Lock(), False
        self._thread = threading.Thread(target=self._live, name="mmserve", daemon=True)
        self._thread.start()
        try:
            self._start(settings)
        except BaseException:
            self.close()
            raise

    @property
    def is_failing(self) -> bool:
        return self._running.done() or self.service.state == "failing"

    def submit(self, work: Callable[[], Awaitable[T]]) -> Future[T]:
        """From any thread. Cancelling the future cancels the work."""
        if os.getpid() != self._pid:
            raise Unavailable("the engine belongs to the process that this one was forked from")
        with self._lock:
            if self._is_closed:
                raise Unavailable(_CLOSED)
            return asyncio.run_coroutine_threadsafe(self._attend(work), self._loop)

    def close(self) -> None:
        """Fails the calls that still run, and returns once every child has been reaped."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                self._loop.call_soon_threadsafe(self._closing.set)
        if threading.current_thread() is not self._thread:  # the collector runs on any thread
            self._thread.join()

    def _start(self, settings: Settings) -> None:
        # Imports take seconds here and in the children, so the children start first.
        self.submit(self._spawn).result()
        from mmserve.intake.checkpoint import read_checkpoint
        from mmserve.service import Service

        # On the caller's thread, where Ctrl-C can stop a download.
        self.service = Service(settings, read_checkpoint(settings), self._fleet)
        self.submit(self._serve).result()

    async def _spawn(self) -> None:
        self._fleet.spawn()

    async def _serve(self) -> None:
        self._running = asyncio.create_task(self.service.run(lambda _: None))
        ready = asyncio.create_task(self.service.supervisor.has_served.wait())
        tasks: list[asyncio.Task[Any]] = [self._running, ready]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if self._running.done():
            self._running.result()

    async def _attend(self, work: Callable[[], Awaitable[T]]) -> T:
        try:
            return await work()
        except asyncio.CancelledError:
            if self._is_closed:
                raise Unavailable(_CLOSED) from None
            raise

    def _live(self) -> None:
        # Not asyncio.run: it ends by starting a thread, which an exiting interpreter may refuse.
        try:
            self._loop.run_until_complete(self._close_when_told())
        finally:
            self._loop.close()

    async def _close_when_told(self) -> None:
        await self._closing.wait()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._fleet.dismiss()
