"""Typed records over a socket pair, each with any file descriptors that belong to it.

A socket pair has no name, so no other process can connect to it. The first byte of a frame carries
the frame's descriptors.
"""

import asyncio
import os
import select
import socket
import struct
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any, BinaryIO

import msgspec

_HEADER = struct.Struct("<QB")  # bytes of payload, number of descriptors
_READ_BYTES = 1 << 17
_MAX_DESCRIPTORS = 32

Received = tuple[Any, list[int]]


def _frame(record: msgspec.Struct, descriptors: int) -> bytearray:
    frame = bytearray(_HEADER.size)
    msgspec.msgpack.Encoder().encode_into(record, frame, _HEADER.size)
    _HEADER.pack_into(frame, 0, len(frame) - _HEADER.size, descriptors)
    return frame


def close_all(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def in_memory(data: bytes) -> BinaryIO:
    """A memfd that holds it."""
    file = os.fdopen(os.memfd_create("mmserve-file"), "wb")
    file.write(data)
    file.flush()
    return file


def take_file(descriptor: int) -> bytes:
    """All that a memfd holds. The descriptor is closed."""
    with os.fdopen(descriptor, "rb") as file:
        file.seek(0)
        return file.read()


class _Reader:
    def __init__(self, sock: socket.socket, incoming: Any) -> None:
        self._socket = sock
        self._decode = msgspec.msgpack.Decoder(incoming).decode
        self._buffer = bytearray()
        self._descriptors: list[int] = []

    def read(self) -> None:
        try:
            data, descriptors, _, _ = socket.recv_fds(self._socket, _READ_BYTES, _MAX_DESCRIPTORS)
        except ConnectionError:
            raise EOFError from None
        if not data:
            raise EOFError
        self._buffer += data
        self._descriptors += descriptors

    def take(self) -> Received | None:
        if len(self._buffer) < _HEADER.size:
            return None
        length, count = _HEADER.unpack_from(self._buffer)
        end = _HEADER.size + length
        if len(self._buffer) < end:
            return None
        record = self._decode(self._buffer[_HEADER.size : end])
        descriptors = self._descriptors[:count]
        del self._buffer[:end], self._descriptors[:count]
        return record, descriptors

    def close(self) -> None:
        close_all(self._descriptors)
        self._descriptors.clear()


class Channel:
    """A child's end. Any thread may send; one receives."""

    def __init__(self, sock: socket.socket, incoming: Any) -> None:
        self._socket = sock
        self._reader = _Reader(sock, incoming)
        self._sending = threading.Lock()

    def send(self, record: msgspec.Struct, descriptors: Sequence[int] = ()) -> None:
        frame = _frame(record, len(descriptors))
        with self._sending:
            if descriptors:
                del frame[: socket.send_fds(self._socket, [frame], descriptors)]
            if frame:
                self._socket.sendall(frame)

    def receive(self) -> Received:
        while (received := self._reader.take()) is None:
            self._reader.read()
        return received

    def poll(self) -> Received | None:
        """Does not wait."""
        mail = select.poll()
        mail.register(self._socket, select.POLLIN)
        while (received := self._reader.take()) is None and mail.poll(0):
            self._reader.read()
        return received


class AsyncChannel:
    """The front's end. Sending never blocks or fails: a dead peer shows in `receive`."""

    def __init__(self, sock: socket.socket, incoming: Any) -> None:
        sock.setblocking(False)
        self._socket = sock
        self._loop = asyncio.get_running_loop()
        self._reader = _Reader(sock, incoming)
        self._unsent: deque[tuple[memoryview, list[int]]] = deque()
        self._arrived = asyncio.Event()
        self._ended = False
        self._loop.add_reader(sock.fileno(), self._read)

    def send(self, record: msgspec.Struct, descriptors: Sequence[int] = ()) -> None:
        if self._ended:
            return
        # Copies, so that the caller may close its descriptors while the frame waits.
        copies = [os.dup(descriptor) for descriptor in descriptors]
        self._unsent.append((memoryview(_frame(record, len(copies))), copies))
        if len(self._unsent) == 1:
            self._write()

    async def receive(self) -> Received:
        """Raises EOFError once the peer is gone and all that it sent has been received."""
        while (received := self._reader.take()) is None:
            if self._ended:
                raise EOFError
            self._arrived.clear()
            await self._arrived.wait()
        return received

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._end()
            self._reader.close()
            self._socket.close()

    def _read(self) -> None:
        try:
            self._reader.read()
        except BlockingIOError:
            return
        except EOFError:
            self._end()
        self._arrived.set()

    def _write(self) -> None:
        while self._unsent:
            data, descriptors = self._unsent[0]
            try:
                if descriptors:
                    sent = socket.send_fds(self._socket, [data], descriptors)
                else:
                    sent = self._socket.send(data)
            except BlockingIOError:
                self._loop.add_writer(self._socket.fileno(), self._write)
                return
            except ConnectionError:
                break
            except OSError:  # a peer that misses a frame is as good as dead
                self._end()
                return
            close_all(descriptors)
            self._unsent.popleft()
            if sent < len(data):
                self._unsent.appendleft((data[sent:], []))
        self._stop_writing()

    def _stop_writing(self) -> None:
        self._loop.remove_writer(self._socket.fileno())
        while self._unsent:
            close_all(self._unsent.pop()[1])

    def _end(self) -> None:
        self._ended = True
        self._loop.remove_reader(self._socket.fileno())
        self._stop_writing()
        self._arrived.set()
