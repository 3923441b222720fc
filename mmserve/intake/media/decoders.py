"""The pools of image decoders and of video decoders."""

import asyncio
import math
from pathlib import Path
from typing import NamedTuple

import msgspec

from mmserve import container
from mmserve.errors import Unavailable
from mmserve.intake.media.image_jobs import FIRST_PAGE, Contents, Count, Job, Need, Page, Result
from mmserve.intake.media.video_process import VideoJob, VideoResult
from mmserve.ipc.channel import Received
from mmserve.ipc.lanes import LANES, Cost
from mmserve.ipc.pool import BadInput, Owner, Pool, PoolSpec
from mmserve.request import MAX_WHOLE_PIXELS
from mmserve.settings import MIB, Settings
from mmserve_vision.cost import decoding_seconds, stated_pixels
from mmserve_vision.layout import Footage, Size
from mmserve_vision.paging import Spans

# A video decoder's memory. A codec keeps up to 16 earlier frames, and each thread a few more.
_BASE_BYTES, _VIDEO_BYTES_PER_PIXEL, _IMAGE_BYTES_PER_PIXEL = 1024 * MIB, 200, 24
# A larger picture takes several of a lane's slots, which bounds the memory of all jobs together.
_IMAGE_SLOT_PIXELS, _VIDEO_SLOT_PIXELS = 16 << 20, 4096 * 2304
# What a worker resizes within a tenth of a second or so. A GPU takes the photos of 50 megapixels.
_WHOLE_PIXELS_ON_CPU = 4 << 20
# For each pixel of a frame that is decoded or resized, and for each byte that is parsed.
_CODEC_SECONDS, _RESIZE_SECONDS, _PARSE_SECONDS = 2e-9, 1e-8, 2e-9
_FRAMES_PER_SEEK = 50


class Decoded(NamedTuple):
    size: Size
    descriptor: int | None
    """Of its pixels, unless they have to be shrunk first."""
    text: str = ""


class DecoderPool(Pool):
    def __init__(self, settings: Settings) -> None:
        spec = PoolSpec(
            "mmserve.intake.media.image_process",
            Result,
            "image decoder",
            settings.image_timeout,
            on_crash="the image crashed its decoder",
            on_hang=f"decoding the image took over {settings.image_timeout:g} s (--image-timeout)",
        )
        cores = container.cores()
        super().__init__(spec, settings.image_decoders or min(max(2, cores), 16))
        self.settings = settings
        self.max_whole_pixels = MAX_WHOLE_PIXELS if _has_gpu(settings) else _WHOLE_PIXELS_ON_CPU
        """A larger image is resized by its decoder."""
        self.videos = VideoPool(settings, cores)
        self.videos.on_fault = lambda kind: self.on_fault(kind)

    async def count_pages(self, data: bytes, spans: Spans, owner: Owner) -> Contents:
        job = self._job(count=Count(spans, self.settings.max_images_per_request))
        result, _ = await self._do(job, data, owner, Cost(len(data) * _PARSE_SECONDS))
        return result.contents

    async def decode(self, data: bytes, owner: Owner, page: Page = FIRST_PAGE) -> Decoded:
        shrinking = page.shrinking
        size = shrinking.original if shrinking else page.drawing and page.drawing.size
        pixels = math.prod(size) if size else stated_pixels(data)
        if pixels > self.settings.max_image_pixels:  # refusing it costs nothing
            pixels = 0
        need, cost = Need(pixels, decoding_seconds(data, pixels)), Cost()
        while True:
            cost.seconds = max(cost.seconds, need.seconds * (2 if shrinking else 1))
            cost.slots = max(cost.slots, -(-need.pixels // _IMAGE_SLOT_PIXELS))
            allowance = Need(cost.slots * _IMAGE_SLOT_PIXELS, LANES[cost.lane].expects)
            job = self._job(page, allowance=allowance)
            result, descriptors = await self._do(job, data, owner, cost)
            if not (need := result.need):
                descriptor = _pixels(descriptors) if result.has_pixels else None
                return Decoded(result.size, descriptor, result.text)

    async def close(self) -> None:
        await asyncio.gather(super().close(), self.videos.close())

    def _job(
        self, page: Page | None = None, count: Count | None = None, allowance: Need | None = None
    ) -> Job:
        most, faults = self.settings.max_image_pixels, self.settings.inject_fault
        return Job(most, self.max_whole_pixels, faults, page, count, allowance)

    async def _do(self, job: Job, data: bytes, owner: Owner, cost: Cost) -> Received:
        with owner.timed("decode"):
            result, descriptors = await self.ask(lambda _: (job, data), owner, cost)
        if result.refusal:
            raise BadInput(result.refusal)
        return result, descriptors


class VideoPool(Pool):
    """Apart, so that no image waits for a video. Its processes start with the first job."""

    def __init__(self, settings: Settings, cores: int) -> None:
        spec = PoolSpec(
            "mmserve.intake.media.video_process",
            VideoResult,
            "video decoder",
            settings.video_timeout,
            on_crash="the video crashed its decoder",
            on_hang=f"decoding the video took over {settings.video_timeout:g} s (--video-timeout)",
        )
        super().__init__(spec, settings.video_decoders or min(max(2, cores // 4), 8))
        self._settings = settings

    def job(self, frame_lengths: tuple[int, ...]) -> VideoJob:
        settings = self._settings
        if frame_lengths:
            pixels, memory = settings.max_image_pixels, _IMAGE_BYTES_PER_PIXEL
        else:
            pixels, memory = settings.max_video_pixels, _VIDEO_BYTES_PER_PIXEL
        return VideoJob(pixels, memory * pixels + _BASE_BYTES, settings.inject_fault, frame_lengths)

    async def probe(self, job: VideoJob, data: bytes, owner: Owner) -> Footage:
        result, _ = await self._do(job, data, owner, Cost(len(data) * _PARSE_SECONDS))
        return result.footage

    async def decode(self, job: VideoJob, data: bytes, owner: Owner) -> Decoded:
        """As one tall image."""
        assert job.clip
        chosen = len(job.clip.frames)
        decoded = min(job.frames, chosen * _FRAMES_PER_SEEK)
        seconds = job.frame_pixels * (decoded * _CODEC_SECONDS + chosen * _RESIZE_SECONDS)
        if via := job.clip.via:  # written once and read once
            seconds += 2 * via[0] * via[1] * chosen * _RESIZE_SECONDS
        slot = _IMAGE_SLOT_PIXELS if job.frame_lengths else _VIDEO_SLOT_PIXELS
        cost = Cost(seconds, max(1, -(-job.frame_pixels // slot)))
        _, descriptors = await self._do(job, data, owner, cost)
        return Decoded(job.clip.strip, _pixels(descriptors))

    async def _do(self, job: VideoJob, data: bytes, owner: Owner, cost: Cost) -> Received:
        job = msgspec.structs.replace(job, memory=job.memory + len(data))
        with owner.timed("decode"):
            result, descriptors = await self.ask(lambda _: (job, data), owner, cost)
        if result.refusal:
            raise BadInput(result.refusal)
        return result, descriptors


def _has_gpu(settings: Settings) -> bool:
    """A guess, since the front has no PyTorch to ask. A wrong one only costs time."""
    if settings.device == "auto":
        return any(Path(driver).exists() for driver in ("/dev/nvidiactl", "/dev/dxg"))
    return settings.device != "cpu"


def _pixels(descriptors: list[int]) -> int:
    if not descriptors:  # the kernel drops one that the receiver has no number for
        raise Unavailable("the server has too many open files to take the pixels")
    return descriptors[0]
