"""Which files of a user's folder are images, for the commands that take one."""

import os
from pathlib import Path
from typing import NoReturn

from mmserve.errors import StartupError

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".avif", ".heic", ".heif"),
    *(".hif", ".gif", ".tif", ".tiff", ".bmp"),
)


def list_folder(root: Path) -> tuple[list[str], list[str]]:
    """The images at any depth, and what else is there. Hidden files are neither."""

    def refuse(error: OSError) -> NoReturn:
        raise StartupError(f"cannot list {error.filename}: {error.strerror}")

    images: list[str] = []
    others: list[str] = []
    for parent, folders, files in os.walk(root, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        at = Path(parent).relative_to(root)
        others += [str(at / name) for name in folders if Path(parent, name).is_symlink()]
        for name in files:
            if not name.startswith("."):
                (images if name.lower().endswith(_SUFFIXES) else others).append(str(at / name))
    return sorted(images), sorted(others)
