"""Visitors' files, and pictures of them as the server decodes them. None is decoded here.

A browser shows no HEIC or TIFF, and disagrees with the server about turns and transparency. So the
page shows only these previews.
"""

import asyncio
import hashlib
import secrets
import shutil
from pathlib import Path
from weakref import WeakValueDictionary, finalize

import msgspec

from mmserve.ipc.child import Child

_PREVIEW_SECONDS = 120
_PROCESSES, _PROCESSES_EACH = 8, 2


class Ask(msgspec.Struct):
    file: bytes
    number: int
    target: bytes


class Contents(msgspec.Struct):
    kind: str = "image"
    """Or `pdf`, or `video`."""
    pages: int = 1
    refusal: str | None = None

    @property
    def has_pages(self) -> bool:
        return self.kind == "pdf" or self.pages > 1


class Painter:
    """Runs the previews' processes, of which no address can take more than a few."""

    def __init__(self) -> None:
        self._all = asyncio.Semaphore(_PROCESSES)
        self._shares: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def paint(self, address: str, file: Path, number: int, target: Path) -> Contents:
        """The target exists afterwards, unless the file is bad, or crashed or hung its decoder."""
        share = self._shares.setdefault(address, asyncio.Semaphore(_PROCESSES_EACH))
        async with share, self._all:
            child = Child(f"{__package__}.preview_process", Contents)
            try:
                child.channel.send(Ask(bytes(file), number, bytes(target)))
                contents: Contents
                contents, _ = await asyncio.wait_for(child.channel.receive(), _PREVIEW_SECONDS)
                return contents
            except (TimeoutError, EOFError):
                return Contents()
            finally:
                await child.end()


class File:
    """Has its own folder, which is deleted once nothing refers to the file."""

    def __init__(self, name: str, root: Path, address: str, painter: Painter) -> None:
        self.name, self._address, self._painter = name, address, painter
        self.secret = secrets.token_urlsafe(24)
        """Only who knows it can see the file."""
        self.contents = Contents()
        """Known once the first preview has been tried."""
        self.digest = b""
        self.path = root / self.secret / "original"
        self.path.parent.mkdir()
        finalize(self, shutil.rmtree, self.path.parent, ignore_errors=True)
        self._paintings: dict[int, asyncio.Task[Contents]] = {}

    def copy_from(self, source: Path) -> None:
        shutil.copyfile(source, self.path)
        with self.path.open("rb") as opened:
            self.digest = hashlib.file_digest(opened, "sha256").digest()

    async def preview(self, number: int = 0) -> Path | None:
        """Of a page, or of a video's frame."""
        target = self.path.with_name(f"{number}.jpg")
        if number not in self._paintings:
            painting = self._painter.paint(self._address, self.path, number, target)
            self._paintings[number] = asyncio.create_task(painting)
        contents = await asyncio.shield(self._paintings[number])  # others may wait for it too
        if number == 0:
            self.contents = contents
        return target if target.exists() else None


class Files:
    def __init__(self, root: Path, uploads: Path) -> None:
        self._root, self._uploads, self._painter = root, uploads.resolve(), Painter()
        self._by_secret: WeakValueDictionary[str, File] = WeakValueDictionary()
        self._recent: dict[tuple[Path, str], File] = {}
        """So that the message box and the chat share one preview."""

    def find(self, secret: str) -> File | None:
        return self._by_secret.get(secret)

    async def take_upload(self, path: Path, address: str) -> File:
        """The path comes from a browser. Raises FileNotFoundError unless it is an upload's."""
        if not (await asyncio.to_thread(path.resolve)).is_relative_to(self._uploads):
            raise FileNotFoundError(path)
        return await self.take(path, address)

    async def take(self, path: Path, address: str) -> File:
        """No two turns get the same `File`, since one of them may have it refused."""
        if not (file := self._recent.pop((path, address), None)):
            file = File(path.name, self._root, address, self._painter)
            await asyncio.to_thread(file.copy_from, path)
            self._by_secret[file.secret] = file
        return file

    async def borrow_upload(self, path: Path, address: str) -> File:
        """Leaves it to be taken."""
        file = self._recent[path, address] = await self.take_upload(path, address)
        return file

    def forget_unused(self) -> None:
        self._recent.clear()
