"""The pool of image decoders. One that crashes or hangs fails its image and is replaced."""

import asyncio
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from mmserve.errors import Unavailable
from mmserve.intake.decoder_process import Job, Result
from mmserve.ipc.channel import close_all
from mmserve.ipc.child import Child, describe_exit
from mmserve.settings import Settings
from mmserve_vision.layout import Size

_START_SECONDS = 60
_INLINE_BYTES = 1 << 19

log = logging.getLogger(__name__)

Decoded = tuple[Size, int]
"""An image's size, and the descriptor of its pixels."""


class Undecodable(Exception):
    pass


class _Crashed(Exception):
    pass


class _Hung(Exception):
    pass


class _Decoder(Child):
    def __init__(self) -> None:
        super().__init__("mmserve.intake.decoder_process", Result)
        self._has_started = False

    async def ask(self, job: Job, data: bytes, seconds: float) -> Decoded:
        if not self._has_started:
            await self._await_start()
        # Through the socket, a photo would take a dozen turns of a busy event loop.
        is_small = len(data) <= _INLINE_BYTES
        with _in_memory(data) if is_small else await asyncio.to_thread(_in_memory, data) as file:
            self.channel.send(job, [file.fileno()])
        try:
            async with asyncio.timeout(seconds):
                result, descriptors = await self.channel.receive()
        except TimeoutError:
            await self.end()
            raise _Hung(f"decoding the image took over {seconds:g} s (--image-timeout)") from None
        except EOFError:
            status = describe_exit(await self.end())
            raise _Crashed(f"the image crashed its decoder with {status}") from None
        if result.refusal:
            raise Undecodable(result.refusal)
        return result.size, descriptors[0]

    async def _await_start(self) -> None:
        """Neither the time that this takes nor its failure is the image's fault."""
        try:
            async with asyncio.timeout(_START_SECONDS):
                await self.channel.receive()
        except (EOFError, TimeoutError):
            raise ChildProcessError(f"it ended with {describe_exit(await self.end())}") from None
        self._has_started = True


class DecoderPool:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        cores = len(os.sched_getaffinity(0))
        self.size = settings.image_decoders or min(max(2, cores), 16)
        self._idle: list[_Decoder] = []  # the last one used has the warmest memory, and goes next
        self._busy: set[_Decoder] = set()
        self._vacancies = asyncio.Semaphore(self.size)
        self._jobs: set[asyncio.Task[Decoded]] = set()
        self._is_open = False
        self.on_fault: Callable[[str], None] = lambda kind: None

    def start(self) -> None:
        self._is_open = True
        self._replace_dead()

    @property
    def pids(self) -> list[int]:
        self._replace_dead()
        return sorted(decoder.pid for decoder in (*self._idle, *self._busy))

    async def decode(self, data: bytes, request: str) -> Decoded:
        """Raises Undecodable if the fault is the image's, and otherwise Unavailable."""
        await self._vacancies.acquire()
        # Once begun, a job runs to its end: its decoder cannot take another before then.
        job = asyncio.create_task(self._run(data, request))
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)
        job.add_done_callback(lambda _: self._vacancies.release())
        try:
            return await asyncio.shield(job)
        except asyncio.CancelledError:
            job.add_done_callback(_drop_result)
            raise

    async def close(self) -> None:
        self._is_open = False
        await asyncio.gather(*(decoder.end() for decoder in (*self._idle, *self._busy)))
        await asyncio.gather(*self._jobs, return_exceptions=True)

    async def _run(self, data: bytes, request: str) -> Decoded:
        self._replace_dead()
        try:
            # A first crash may be due to a kill from outside, or to an earlier image.
            with suppress(_Crashed, OSError):
                return await self._attempt(data, self._idle.pop() if self._idle else None)
            return await self._attempt(data, None)
        except (_Crashed, _Hung) as error:
            log.warning("Request %r: %s. The decoder is replaced.", request, error)
            raise Undecodable(str(error)) from None
        except OSError as error:
            log.error("Request %r failed with 503: no image decoder starts: %s", request, error)
            raise Unavailable(f"no image decoder starts: {error}") from None
        finally:
            self._replace_dead()

    async def _attempt(self, data: bytes, decoder: _Decoder | None) -> Decoded:
        """With no decoder given, it takes a new one."""
        if not self._is_open:
            raise Unavailable("the server is shutting down")
        decoder = decoder or _Decoder()
        self._busy.add(decoder)
        try:
            job = Job(self._settings.max_image_pixels, self._settings.inject_fault)
            return await decoder.ask(job, data, self._settings.image_timeout)
        except (_Crashed, _Hung) as error:
            self.on_fault("decoder_hang" if isinstance(error, _Hung) else "decoder_crash")
            raise
        finally:
            self._busy.remove(decoder)
            if decoder.alive:
                self._idle.append(decoder)

    def _replace_dead(self) -> None:
        for decoder in [decoder for decoder in self._idle if not decoder.alive]:
            self._idle.remove(decoder)
            decoder.channel.close()
        with suppress(OSError):  # the next image tries again, and reports it
            while self._is_open and len(self._idle) + len(self._busy) < self.size:
                self._idle.insert(0, _Decoder())


def _in_memory(data: bytes) -> BinaryIO:
    file = os.fdopen(os.memfd_create("mmserve-file"), "wb")
    file.write(data)
    file.flush()
    return file


def _drop_result(job: "asyncio.Task[Decoded]") -> None:
    if not job.cancelled() and not job.exception():
        close_all([job.result()[1]])
