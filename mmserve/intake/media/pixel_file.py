"""The shared memory in which a decoder hands over one image's packed rows."""

import mmap
import os

from PIL import Image

from mmserve_vision.decode import write_pixels
from mmserve_vision.layout import Size

_MOST_SPARE_BYTES = 64 << 20


class PixelFile:
    def __init__(self, likely: Size) -> None:
        """Fresh pages cost more than filling them does, so they are taken while nobody waits."""
        self.descriptor = os.memfd_create("mmserve-pixels")
        self._mapping: mmap.mmap | None = None
        if 0 < _bytes(likely) <= _MOST_SPARE_BYTES:
            self.room_for(likely)

    def room_for(self, size: Size) -> mmap.mmap:
        """Makes it that large, and returns a mapping that is at least so."""
        os.ftruncate(self.descriptor, length := _bytes(size))
        if self._mapping is None or len(self._mapping) < length:
            self._unmap()
            self._mapping = mmap.mmap(self.descriptor, length, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        return self._mapping

    def write(self, image: Image.Image) -> None:
        os.ftruncate(self.descriptor, _bytes(image.size))
        write_pixels(image, self.descriptor)

    def close(self) -> None:
        self._unmap()
        os.close(self.descriptor)

    def _unmap(self) -> None:
        if self._mapping is not None:
            self._mapping.close()


def _bytes(size: Size) -> int:
    return 3 * size[0] * size[1]
