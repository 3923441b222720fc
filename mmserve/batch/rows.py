"""One unit of a job, and how it is known again in the output."""

from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import NamedTuple, Protocol

ID_PREFIX = "batch_req_"
ID_DIGITS = 32
MAX_ROW_BYTES = 256 << 20

CustomId = str | int | None
Done = Mapping[str, CustomId]
"""The rows that an output holds, by id."""


class Row(NamedTuple):
    id: str
    custom_id: CustomId
    route: str = ""
    body: bytes = b""
    problem: str | None = None
    """Why it cannot be sent."""


class Source(Protocol):
    def survey(self, done: Done) -> tuple[int, set[str]]:
        """The number of rows, and the ids in `done` that are theirs."""

    def remaining(self, done: Done) -> Iterator[Row]: ...


def row_id(*parts: bytes) -> str:
    """A digest of all that decides a row's answer. Stored outputs depend on it: never change it."""
    digests = b"".join(sha256(part).digest() for part in parts)
    return ID_PREFIX + sha256(digests).hexdigest()[:ID_DIGITS]
