"""The pool of image decoders. One that crashes or hangs fails its image and is replaced."""

import asyncio
import logging
import os

from mmserve.intake.decoder_process import Job, Result
from mmserve.ipc.channel import close_all
from mmserve.ipc.child import Child, describe_exit
from mmserve.settings import Settings
from mmserve_vision.layout import Size

log = logging.getLogger(__name__)

Decoded = tuple[Size, int]
"""An image's size, and the descriptor of its pixels."""


class Undecodable(Exception):
    pass


class DecoderPool:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        cores = len(os.sched_getaffinity(0))
        self.size = settings.image_decoders or min(max(2, cores * 3 // 4), 16)
        self._decoders: list[Child] = []
        self._idle: list[Child] = []
        self._vacancies = asyncio.Semaphore(self.size)
        self._jobs: set[asyncio.Task[Decoded]] = set()

    def start(self) -> None:
        self._idle = [self._spawn() for _ in range(self.size)]

    @property
    def pids(self) -> list[int]:
        self._replace_dead()
        return [decoder.pid for decoder in self._decoders]

    async def decode(self, data: bytes, request: str) -> Decoded:
        await self._vacancies.acquire()
        # Once begun, a job runs to its end: its decoder cannot take another before then.
        job = asyncio.create_task(self._run(data, request))
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)
        try:
            return await asyncio.shield(job)
        except asyncio.CancelledError:
            job.add_done_callback(_drop_result)
            raise

    async def close(self) -> None:
        for job in self._jobs:
            job.cancel()
        await asyncio.gather(*self._jobs, return_exceptions=True)
        await asyncio.gather(*(decoder.end() for decoder in self._decoders))

    async def _run(self, data: bytes, request: str) -> Decoded:
        try:
            self._replace_dead()
            decoder = self._idle.pop()  # the last one used has the warmest memory
            try:
                return await self._ask(decoder, data, request)
            finally:
                self._idle.append(decoder)
        finally:
            self._vacancies.release()

    async def _ask(self, decoder: Child, data: bytes, request: str) -> Decoded:
        settings = self._settings
        decoder.channel.send(Job(data, settings.max_image_pixels, settings.inject_fault))
        try:
            async with asyncio.timeout(settings.image_timeout):
                result, descriptors = await decoder.channel.receive()
        except TimeoutError:
            await decoder.end()
            cause = f"decoding the image took over {settings.image_timeout:g} s (--image-timeout)"
        except EOFError:
            cause = f"the image crashed its decoder with {describe_exit(await decoder.end())}"
        else:
            if result.refusal:
                raise Undecodable(result.refusal)
            return result.size, descriptors[0]
        log.warning("Request %r: %s. The decoder is replaced.", request, cause)
        raise Undecodable(cause)

    def _replace_dead(self) -> None:
        for index, decoder in enumerate(self._idle):
            if not decoder.alive:
                self._idle[index] = self._spawn()
                self._decoders.remove(decoder)
                decoder.channel.close()

    def _spawn(self) -> Child:
        self._decoders.append(Child("mmserve.intake.decoder_process", Result))
        return self._decoders[-1]


def _drop_result(job: "asyncio.Task[Decoded]") -> None:
    if not job.cancelled() and not job.exception():
        close_all([job.result()[1]])
