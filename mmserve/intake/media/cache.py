"""The images of live requests. Their bytes are kept, and their pixels only cached."""

import asyncio
import os
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mmserve.callers import PRIORITY_LEVEL, Share
from mmserve.intake.media.decoders import Decoded, DecoderPool
from mmserve.intake.media.image_jobs import FIRST_PAGE, Contents, Page
from mmserve.intake.media.video_process import VideoJob
from mmserve.ipc.pool import Owner
from mmserve.settings import MIB
from mmserve_vision.layout import Size
from mmserve_vision.paging import Spans

_PIXEL_BYTES = 1024 * MIB
_PIXEL_FILES = 512
_SMALL_BYTES = 16 * MIB
_KNOWN_SIZES, _KNOWN_DOCUMENTS, _KNOWN_CHARACTERS = 16384, 1024, 16 << 20


@dataclass(eq=False)
class MediaFile:
    content_hash: bytes
    data: bytes
    video: VideoJob | None = None
    """For a video: the frames that make up its pixels. Its hash covers them."""
    page: Page = FIRST_PAGE
    """The same, for an image."""
    text: str = ""
    """The text layer of a PDF's page, once it has been measured."""
    users: int = 0
    was_sent: bool = False
    decoding: asyncio.Lock = field(default_factory=asyncio.Lock)


class _Pixels(NamedTuple):
    size: Size
    descriptor: int
    share: Share

    @property
    def bytes(self) -> int:
        return 3 * self.size[0] * self.size[1]


class MediaCache:
    def __init__(self, decoders: DecoderPool) -> None:
        self.decoders = decoders
        self._live: dict[bytes, MediaFile] = {}
        self._known: OrderedDict[bytes, tuple[Size, str]] = OrderedDict()
        self._known_characters = 0
        self._contents: OrderedDict[tuple[bytes, Spans], Contents] = OrderedDict()
        self._pixels: dict[MediaFile, _Pixels] = {}
        self._pixel_bytes = 0
        self._closer = ThreadPoolExecutor(1)

    def hold(self, file: MediaFile) -> MediaFile:
        """This one, or the one with its hash that is already held."""
        file = self._live.setdefault(file.content_hash, file)
        file.users += 1
        return file

    def release(self, file: MediaFile) -> None:
        file.users -= 1
        if not file.users:
            del self._live[file.content_hash]
            self._drop_pixels(file)

    async def count_pages(
        self, content_hash: bytes, data: bytes, spans: Spans, owner: Owner
    ) -> Contents:
        """Asks a decoder, unless the same bytes have been counted before."""
        key = content_hash, spans
        contents = self._contents.pop(key, None)
        if contents is None:
            contents = await self.decoders.count_pages(data, spans, owner)
        self._contents[key] = contents
        if len(self._contents) > _KNOWN_DOCUMENTS:
            self._contents.popitem(last=False)
        return contents

    async def measure(self, file: MediaFile, owner: Owner) -> Size:
        """Decodes the whole image, unless the same bytes have been decoded before."""
        async with file.decoding:
            if known := self._known.get(file.content_hash):
                self._known.move_to_end(file.content_hash)
                size, file.text = known
                return size
            size, descriptor, file.text = await self._decode(file, owner)
            if descriptor is not None:
                self._keep_pixels(file, _Pixels(size, descriptor, owner.share))
            self._remember(file, size)
            return size

    async def lend(self, file: MediaFile, owner: Owner, use: Callable[[Size, int], None]) -> None:
        """Calls `use` with a descriptor of the pixels, which is valid during that call."""
        async with file.decoding:
            file.was_sent = True
            if pixels := self._pixels.get(file):
                use(pixels.size, pixels.descriptor)
                return
            size, descriptor, _ = await self._decode(file, owner)
            assert descriptor is not None
            try:
                use(size, descriptor)
            finally:
                self._keep_pixels(file, _Pixels(size, descriptor, owner.share))

    def lend_if_new(self, file: MediaFile) -> tuple[Size, int] | None:
        """The pixels of a small image that no worker has had, valid until the next `await`."""
        pixels = self._pixels.get(file)
        if not pixels or file.was_sent or pixels.bytes > _SMALL_BYTES:
            return None
        file.was_sent = True
        return pixels.size, pixels.descriptor

    def _decode(self, file: MediaFile, owner: Owner) -> Awaitable[Decoded]:
        if file.video:
            return self.decoders.videos.decode(file.video, file.data, owner)
        return self.decoders.decode(file.data, owner, file.page)

    def _remember(self, file: MediaFile, size: Size) -> None:
        known = self._known
        if file.content_hash not in known:  # one that was released may have been decoding too
            known[file.content_hash] = size, file.text
            self._known_characters += len(file.text)
        while len(known) > _KNOWN_SIZES or self._known_characters > _KNOWN_CHARACTERS:
            _, (_, text) = known.popitem(last=False)
            self._known_characters -= len(text)

    def _keep_pixels(self, file: MediaFile, pixels: _Pixels) -> None:
        self._drop_pixels(file)
        self._pixels[file] = pixels
        self._pixel_bytes += pixels.bytes
        if not file.users:
            self._drop_pixels(file)
        while self._pixel_bytes > _PIXEL_BYTES or len(self._pixels) > _PIXEL_FILES:
            self._drop_pixels(self._victim())

    def _victim(self) -> MediaFile:
        """One of the heaviest call of the heaviest user of the heaviest key."""
        by_bytes = self._pixel_bytes > _PIXEL_BYTES
        # Sent pixels only serve a replay. Of the rest, the newest are needed last.
        held = [each for each in self._pixels.items() if each[0].was_sent]
        held = held or list(reversed(self._pixels.items()))
        for level in range(len(Share._fields)):
            amounts: Counter[Any] = Counter()
            for _, pixels in held:
                amounts[pixels.share[level]] += pixels.bytes if by_bytes else 1
            last = max(amounts, key=None if level == PRIORITY_LEVEL else amounts.__getitem__)
            held = [each for each in held if each[1].share[level] == last]
        return held[0][0]

    def _drop_pixels(self, file: MediaFile) -> None:
        if pixels := self._pixels.pop(file, None):
            self._pixel_bytes -= pixels.bytes
            self._closer.submit(os.close, pixels.descriptor)  # freeing a photo's pages takes 4 ms
