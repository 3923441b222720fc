"""Sends a value that recurs, such as a mask, as a number from its second time on.

A mask has 19 KB, and the answers under one grammar share a few dozen. Both ends keep the same ring
of values, so all that one end packs the other must unpack, in order.
"""

_PLACES = 256

Packed = bytes | int


class Interned:
    """One end. An unpacked value is the same object every time, and so is hashed only once."""

    def __init__(self) -> None:
        self._ring: list[bytes | None] = [None] * _PLACES
        self._places: dict[bytes | None, int] = {}
        self._next = 0

    def pack(self, value: bytes) -> Packed:
        if (place := self._places.get(value)) is not None:
            return place
        self._places.pop(self._ring[self._next], None)
        self._places[value] = self._next
        return self._keep(value)

    def unpack(self, packed: Packed) -> bytes:
        return self._keep(packed) if isinstance(packed, bytes) else self._ring[packed] or b""

    def _keep(self, value: bytes) -> bytes:
        self._ring[self._next], self._next = value, (self._next + 1) % _PLACES
        return value
