"""The images to ask about, as data URLs: drawn ones, or the user's own."""

import io
import random
from itertools import cycle
from pathlib import Path
from threading import Lock
from typing import Protocol

import numpy as np
from PIL import Image

from mmserve.bench.workloads import Picture
from mmserve.client.bodies import data_url
from mmserve.errors import StartupError
from mmserve.image_folder import list_folder

_GRAIN_TILE = 256
_DOT_PIXELS, _LINE_DOTS, _LETTER_DOTS, _INKED_SHARE = 3, 9, 5, 0.3


class Images(Protocol):
    @property
    def repeats(self) -> int:
        """How many of those taken were taken before, and so may be in the server's caches."""

    def take(self, picture: Picture) -> str:
        """Called from many threads."""


class DrawnImages:
    """Each is new, from run to run too, or a second run would time the server's caches."""

    repeats = 0

    def take(self, picture: Picture) -> str:
        file, size = io.BytesIO(), (picture.width, picture.height)
        if picture.format == "PNG":
            _print(size).save(file, "PNG", compress_level=3)
        else:
            _photograph(size).save(file, "JPEG", quality=90)
        return data_url(file.getvalue(), f"drawn.{picture.format}")


class FolderImages:
    """The files as they are, in order of name, and round again when they run out."""

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise StartupError(f"--images: {folder} is not a folder")
        names, _ = list_folder(folder, ["image", "PDF"])
        if not (files := [folder / name for name in names if (folder / name).is_file()]):
            raise StartupError(f"--images: {folder} holds no images")
        self._files, self._unused, self._lock = cycle(files), len(files), Lock()

    @property
    def repeats(self) -> int:
        return max(0, -self._unused)

    def take(self, picture: Picture) -> str:
        with self._lock:
            file = next(self._files)
            self._unused -= 1
        try:
            return data_url(file.read_bytes(), file.name)
        except OSError as error:
            raise StartupError(f"cannot read the image {file}: {error.strerror}") from error


def _photograph(size: tuple[int, int]) -> Image.Image:
    width, height = size
    shapes = _noise(width // 32, height // 32).resize(size, Image.Resampling.BICUBIC)
    # Without grain a JPEG is far smaller and quicker to decode than a photograph.
    tile, grain = _noise(_GRAIN_TILE, _GRAIN_TILE), Image.new("RGB", size)
    for left in range(0, width, _GRAIN_TILE):
        for top in range(0, height, _GRAIN_TILE):
            grain.paste(tile, (left, top))
    return Image.blend(shapes, grain, 0.1)


def _print(size: tuple[int, int]) -> Image.Image:
    """Lines of dots, smoothed as type is, so that the PNG costs what a page's does to decode."""
    columns, rows = (side // _DOT_PIXELS for side in size)
    in_line = np.arange(rows)[:, None] % _LINE_DOTS < _LETTER_DOTS
    inked = in_line & (np.random.default_rng().random((rows, columns)) < _INKED_SHARE)
    page = Image.new("L", (columns, rows), "white")
    page.paste(20, mask=Image.fromarray(inked))
    return page.resize(size, Image.Resampling.BILINEAR).convert("RGB")


def _noise(width: int, height: int) -> Image.Image:
    return Image.frombytes("RGB", (width, height), random.randbytes(3 * width * height))
