"""The images to ask about, as data URLs: drawn ones, or the user's own."""

import io
import random
from itertools import cycle
from pathlib import Path
from threading import Lock
from typing import Protocol

from PIL import Image

from mmserve.client import data_url
from mmserve.errors import StartupError
from mmserve.image_folder import list_folder

_GRAIN_TILE = 256


class Images(Protocol):
    @property
    def repeats(self) -> int:
        """How many of those taken were taken before, and so may be in the server's caches."""

    def take(self, size: tuple[int, int]) -> str:
        """Called from many threads."""


class DrawnImages:
    """Each is new, from run to run too, or a second run would time the server's caches."""

    repeats = 0

    def take(self, size: tuple[int, int]) -> str:
        width, height = size
        picture = _noise(width // 32, height // 32).resize(size, Image.Resampling.BICUBIC)
        # Without grain a JPEG is far smaller and quicker to decode than a photograph.
        tile, grain = _noise(_GRAIN_TILE, _GRAIN_TILE), Image.new("RGB", size)
        for left in range(0, width, _GRAIN_TILE):
            for top in range(0, height, _GRAIN_TILE):
                grain.paste(tile, (left, top))
        file = io.BytesIO()
        Image.blend(picture, grain, 0.1).save(file, "JPEG", quality=90)
        return data_url(file.getvalue(), "drawn.jpg")


class FolderImages:
    """The files as they are, in order of name, and round again when they run out."""

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise StartupError(f"--images: {folder} is not a folder")
        names, _ = list_folder(folder)
        if not (files := [folder / name for name in names if (folder / name).is_file()]):
            raise StartupError(f"--images: {folder} holds no images")
        self._files, self._unused, self._lock = cycle(files), len(files), Lock()

    @property
    def repeats(self) -> int:
        return max(0, -self._unused)

    def take(self, size: tuple[int, int]) -> str:
        with self._lock:
            file = next(self._files)
            self._unused -= 1
        try:
            return data_url(file.read_bytes(), file.name)
        except OSError as error:
            raise StartupError(f"cannot read the image {file}: {error.strerror}") from error


def _noise(width: int, height: int) -> Image.Image:
    return Image.frombytes("RGB", (width, height), random.randbytes(3 * width * height))
