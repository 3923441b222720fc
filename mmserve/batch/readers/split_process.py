"""Counts and cuts out a document's pages. It is a process, because pdfium can crash or hang."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Protocol

from msgspec import Struct

from mmserve.ipc.channel import Channel
from mmserve.ipc.memory_limit import limit_memory
from mmserve_vision.formats import HEAD_BYTES, BadImage, recognise
from mmserve_vision.tiff_pages import TiffPages

_MOST_BYTES = 4 << 30


class Ask(Struct, array_like=True):
    path: bytes
    page: int | None
    """From 0. None asks how many there are."""


class Reply(Struct, array_like=True):
    pages: int = 0
    content: bytes = b""
    refusal: str | None = None


class _Document(Protocol):
    def __len__(self) -> int: ...

    def extract(self, number: int) -> bytes: ...


def main(sock: socket.socket) -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # numpy would reserve memory for each core
    limit_memory(_MOST_BYTES)
    channel, path, files = Channel(sock, Ask), None, ExitStack()
    while True:
        ask, _ = channel.receive()
        try:
            if ask.path != path or ask.page is None:
                path = None
                files.close()
                document, path = files.enter_context(_opened(ask.path)), ask.path
            reply = Reply(len(document), b"" if ask.page is None else document.extract(ask.page))
        except BadImage as error:
            reply = Reply(refusal=str(error))
        except OSError as error:
            reply = Reply(refusal=f"cannot read the file: {error.strerror}")
        except MemoryError:
            reply = Reply(refusal="the file needs too much memory to split")
        channel.send(reply)


@contextmanager
def _opened(path: bytes) -> Iterator[_Document]:
    with open(path, "rb") as file:  # noqa: PTH123 (the name is bytes)
        if recognise(file.read(HEAD_BYTES)) == "TIFF":
            yield TiffPages(file)
        else:
            from mmserve_vision.pdf import Pdf

            with Pdf(file) as document:
                yield document
