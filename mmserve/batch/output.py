"""The output file, which is also the only record of what a job has done.

A line is appended whole, so a kill can tear only the last one. Nothing in an existing file is
changed until all of it has proved to be this job's.
"""

import fcntl
import os
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from mmserve.batch.rows import ID_DIGITS, ID_PREFIX, CustomId, Row, Source
from mmserve.errors import StartupError

_OPENING = b'{"id":"' + ID_PREFIX.encode()
_TORN_ID = re.compile(rf'{{"id":"({ID_PREFIX}[0-9a-f]{{{ID_DIGITS}}})"'.encode())
_SNIFFED_BYTES = 4096
# Python's str.splitlines, among others, would end a line at these.
_LINE_BREAKS = {c.encode(): f"\\u{ord(c):04x}".encode() for c in "\x85\u2028\u2029"}


class Response(msgspec.Struct):
    status_code: int
    request_id: str | None
    body: Any


class Error(msgspec.Struct):
    code: str
    message: str


class Result(msgspec.Struct):
    """One line. Users store these: docs/batch.md is the contract."""

    id: str
    custom_id: CustomId
    text: str | None
    error: Error | None
    response: Response | None

    @classmethod
    def unsent(cls, row: Row) -> "Result":
        return cls(row.id, row.custom_id, None, Error("bad_row", row.problem or ""), None)


class Output:
    def __init__(self, path: Path, file: BinaryIO, source: Source) -> None:
        self._path, self._file = path, file
        self.done: dict[str, CustomId] = {}
        """What the file held at the start."""
        self.failures = 0
        end, torn = self._read()
        torn_id = match[1].decode() if (match := _TORN_ID.match(torn)) else None
        self.total, ours = source.survey(self.done)
        if strangers := [id for id in self.done if id not in ours]:
            raise self._refusal(
                f"may be a different job's: {len(strangers)} of its {len(self.done)} rows, such as "
                f"{self._name(strangers[0])}, came from another input, prompt, option or model",
                or_else=", or delete their lines" if ours else "",
            )
        # With no whole line to go by, the torn one has to show whose it is.
        if torn_id and not self.done and all(row.id != torn_id for row in source.remaining({})):
            raise self._refusal("is a different job's")
        self.written = len(self.done)
        self._mend(end)

    def append(self, result: Result) -> None:
        line = msgspec.json.encode(result)
        for character, escape in _LINE_BREAKS.items():
            line = line.replace(character, escape)
        self._file.write(line + b"\n")
        self._file.flush()
        self.written += 1
        self.failures += result.error is not None

    def _read(self) -> tuple[int, bytes]:
        """Returns where the last whole line ends, and what follows it."""
        self._file.seek(0)
        start = self._file.read(_SNIFFED_BYTES).removeprefix(BOM_UTF8).lstrip()
        if not _may_be_ours(start):  # known before a huge line is read
            raise self._refusal("exists, and is not a batch job's output in UTF-8")
        self._file.seek(end := 0)
        for number, line in enumerate(self._file, 1):
            if text := line.removeprefix(BOM_UTF8).strip():
                try:
                    result = msgspec.json.decode(text, type=Result)
                except (msgspec.MsgspecError, UnicodeDecodeError):
                    # A power cut can leave zeros where the last data should be.
                    if not line.endswith(b"\n") and _OPENING.startswith(
                        text.rstrip(b"\0")[: len(_OPENING)]
                    ):
                        return end, text
                    raise self._refusal(f"has no batch result on line {number}") from None
                self.failures += result.error is not None and result.id not in self.done
                self.done[result.id] = result.custom_id
            end += len(line)
        return end, b""

    def _mend(self, end: int) -> None:
        if end < self._file.seek(0, os.SEEK_END):
            self._file.truncate(end)
        self._file.seek(max(0, end - 1))
        if self._file.read(1) not in (b"", b"\n"):
            self._file.write(b"\n")

    def _name(self, id: str) -> str:
        return id if self.done[id] is None else repr(self.done[id])

    def _refusal(self, reason: str, or_else: str = "") -> StartupError:
        advice = f"name another --output{or_else}"
        return StartupError(f"{self._path} {reason}; it is untouched, so {advice}")


@contextmanager
def open_output(path: Path, source: Source) -> Iterator[Output]:
    is_new = not path.exists()
    if not is_new and not path.is_file():
        raise StartupError(f"{path} is not a regular file, which a job needs in order to resume")
    with _explained(path), path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another job is writing to {path}") from None
        try:
            yield Output(path, file, source)
            os.fsync(file.fileno())
        finally:
            if is_new and not os.fstat(file.fileno()).st_size:
                path.unlink(missing_ok=True)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from None


def _may_be_ours(start: bytes) -> bool:
    """Tools that rewrite JSON add spaces."""
    return _OPENING.startswith(start.replace(b" ", b"", 2)[: len(_OPENING)])
