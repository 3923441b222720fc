"""What the front tells a worker of the tokens that an answer may draw."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from mmserve.ipc.interning import Interned, Packed


def allows(bits: bytes, token: int) -> bool:
    return bool(bits[token // 8] >> token % 8 & 1)


def allowing(bits: bytes, tokens: Collection[int]) -> bytes:
    """With these tokens' bits set too, and longer if they need that."""
    more = bytearray(bits.ljust(max(tokens, default=-1) // 8 + 1, b"\0"))
    for token in tokens:
        more[token // 8] |= 1 << token % 8
    return bytes(more)


class Meanwhile(Struct, frozen=True, array_like=True):
    """What holds for the draws before a mask's place."""

    bits: bytes
    """With none, any token is allowed."""
    triggers: frozenset[int]
    """After one of these, the next draw has to wait for another mask."""


class Ahead(NamedTuple):
    """A token that is likely to come next, and the bits that would hold after it."""

    token: int
    is_forced: bool
    bits: bytes


PackedPath = list[tuple[int, bool, Packed]]


def pack_path(path: Iterable[Ahead], sent: Interned) -> PackedPath:
    return [(token, is_forced, sent.pack(bits)) for token, is_forced, bits in path]


def unpack_path(path: PackedPath, received: Interned) -> list[Ahead]:
    return [Ahead(token, is_forced, received.unpack(bits)) for token, is_forced, bits in path]


class Mask(NamedTuple):
    """The tokens that are allowed at one place in an answer. The draws before it need not wait."""

    id: int
    output_index: int
    bits: bytes
    """One for each id, as far as the last that is set. With none, that place has to wait."""
    meanwhile: Meanwhile | None = None
    path: Sequence[Ahead] = ()
    """From that place on. An answer needs no other mask for as long as it keeps to it."""

    @property
    def last_index(self) -> int:
        """Of the draws that it can serve."""
        return self.output_index + (len(self.path) if self.bits else -1)

    def at(self, output_index: int, before: Sequence[int]) -> bytes | None:
        """The bits for the draw after these tokens: empty if it is free, None if it must wait."""
        if (steps := output_index - self.output_index) > 0:
            if steps > len(path := self.path):
                return None
            is_on_path = [ahead.token for ahead in path[:steps]] == [*before[-steps:]]
            return path[steps - 1].bits if is_on_path else None
        if not steps:
            return self.bits or None
        if not self.meanwhile:
            return b""
        is_triggered = output_index and before[-1] in self.meanwhile.triggers
        return None if is_triggered else self.meanwhile.bits
