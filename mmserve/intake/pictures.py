"""The images of live requests. Their bytes are kept, and their pixels only cached."""

import asyncio
import os
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from mmserve.intake.decoders import DecoderPool
from mmserve.intake.video_process import VideoJob
from mmserve.settings import MIB
from mmserve_vision.layout import Size

_PIXEL_BYTES = 1024 * MIB
_PIXEL_FILES = 512
_SMALL_BYTES = 16 * MIB
_KNOWN_SIZES = 16384


@dataclass(eq=False)
class Picture:
    content_hash: bytes
    data: bytes
    video: VideoJob | None = None
    """For a video: the frames that make up its pixels. Its hash covers them."""
    users: int = 0
    was_sent: bool = False
    decoding: asyncio.Lock = field(default_factory=asyncio.Lock)


class Pictures:
    def __init__(self, decoders: DecoderPool) -> None:
        self.decoders = decoders
        self._live: dict[bytes, Picture] = {}
        self._sizes: OrderedDict[bytes, Size] = OrderedDict()
        self._pixels: dict[Picture, tuple[Size, int]] = {}
        self._pixel_bytes = 0
        self._closer = ThreadPoolExecutor(1)

    def hold(self, content_hash: bytes, data: bytes, video: VideoJob | None = None) -> Picture:
        picture = self._live.setdefault(content_hash, Picture(content_hash, data, video))
        picture.users += 1
        return picture

    def release(self, picture: Picture) -> None:
        picture.users -= 1
        if not picture.users:
            del self._live[picture.content_hash]
            self._drop_pixels(picture)

    async def measure(self, picture: Picture, request: str) -> Size:
        """Decodes the whole image, unless the same bytes have been decoded before."""
        async with picture.decoding:
            size = self._sizes.pop(picture.content_hash, None)
            if size is None:
                size, descriptor = await self._decode(picture, request)
                self._keep_pixels(picture, size, descriptor)
            self._sizes[picture.content_hash] = size
        if len(self._sizes) > _KNOWN_SIZES:
            self._sizes.popitem(last=False)
        return size

    async def lend(self, picture: Picture, request: str, use: Callable[[Size, int], None]) -> None:
        """Calls `use` with a descriptor of the pixels, which is valid during that call."""
        async with picture.decoding:
            picture.was_sent = True
            if picture in self._pixels:
                use(*self._pixels[picture])
                return
            size, descriptor = await self._decode(picture, request)
            try:
                use(size, descriptor)
            finally:
                self._keep_pixels(picture, size, descriptor)

    def lend_if_new(self, picture: Picture) -> tuple[Size, int] | None:
        """The pixels of a small image that no worker has had, valid until the next `await`."""
        size, descriptor = self._pixels.get(picture, (None, -1))
        if not size or picture.was_sent or 3 * size[0] * size[1] > _SMALL_BYTES:
            return None
        picture.was_sent = True
        return size, descriptor

    def _decode(self, picture: Picture, request: str) -> Awaitable[tuple[Size, int]]:
        if picture.video:
            return self.decoders.videos.decode(picture.video, picture.data, request)
        return self.decoders.decode(picture.data, request)

    def _keep_pixels(self, picture: Picture, size: Size, descriptor: int) -> None:
        self._drop_pixels(picture)
        self._pixels[picture] = size, descriptor
        self._pixel_bytes += 3 * size[0] * size[1]
        if not picture.users:
            self._drop_pixels(picture)
        while self._pixel_bytes > _PIXEL_BYTES or len(self._pixels) > _PIXEL_FILES:
            # Sent pixels only serve a replay. Of the rest, the newest are needed last.
            self._drop_pixels(next((p for p in self._pixels if p.was_sent), picture))

    def _drop_pixels(self, picture: Picture) -> None:
        if picture in self._pixels:
            (width, height), descriptor = self._pixels.pop(picture)
            self._pixel_bytes -= 3 * width * height
            self._closer.submit(os.close, descriptor)  # freeing a photo's pages takes 4 ms
