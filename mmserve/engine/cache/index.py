"""What one pool has published, in shared memory where the next worker can read it.

Nothing here is trusted. Each row ends in a seal, which binds the slot's checksum to its label, its
number and the epoch. So a slot that was written over, a label that was, and whatever is older than
the last flush all fail the same test.
"""

import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_LABEL = struct.Struct("32sQQ")
KEY_WORDS, ROW_WORDS = 4, 7
_AUTHOR, _PLACE, _SEAL = range(KEY_WORDS, ROW_WORDS)

_WEIGHTS = np.random.default_rng(0).integers(1 << 64, size=2 * (_SEAL + 3), dtype=np.uint64)

Labels = dict[int, bytes]
"""By slot."""


class Entries(NamedTuple):
    """The oldest request's first, and its last place first: the order in which to evict them."""

    slots: list[int]
    keys: list[bytes]
    places: list[int]


class Index:
    def __init__(self, rows: np.ndarray, epoch: int) -> None:
        """`rows` has ROW_WORDS of uint64 for each slot."""
        self._rows, self.epoch = rows, epoch
        self._seals = rows.reshape(-1).data[_SEAL::ROW_WORDS]  # quicker for one at a time
        self.unsealed: Labels = {}
        self.fresh: Labels = {}
        """The unsealed whose checksums have not been asked for."""

    def add(self, slot: int, key: bytes, author: int, place: int) -> None:
        """No step may write the slot from now until it is removed."""
        self.fresh[slot] = self.unsealed[slot] = _LABEL.pack(key, author, place)

    def remove(self, slot: int) -> None:
        self._seals[slot] = 0
        if self.unsealed.pop(slot, None):
            self.fresh.pop(slot, None)

    def take_fresh(self) -> Labels:
        fresh, self.fresh = self.fresh, {}
        return fresh

    def seal(self, labels: Labels, checksums: np.ndarray) -> None:
        """Leaves out those that have been removed since they were taken."""
        stays = [self.unsealed.get(slot) is label for slot, label in labels.items()]
        slots = np.fromiter(labels, np.int64)[stays]
        words = np.frombuffer(b"".join(labels.values()), np.uint64).reshape(-1, _SEAL)[stays]
        self._rows[slots, :_SEAL] = words
        self._rows[slots, _SEAL] = self._seal_of(slots, checksums[stays])
        for slot in slots.tolist():
            del self.unsealed[slot]

    def sealed(self) -> np.ndarray:
        return np.flatnonzero(self._rows[1:, _SEAL]) + 1  # the canary's slot is never published

    def drop_authors(self, authors: list[int]) -> None:
        self._rows[np.isin(self._rows[:, _AUTHOR], authors), _SEAL] = 0

    def verify(self, checksums: np.ndarray, all_alike: Callable[[np.ndarray], np.ndarray]) -> int:
        """Takes the checksums of `sealed`. Removes and counts those that fail on any rank."""
        slots, rows = self.sealed(), self._rows
        sound = slots[rows[slots, _SEAL] == self._seal_of(slots, checksums)]
        claims = np.zeros(len(rows), np.uint64)
        claims[sound] = _hash(rows[sound, :_SEAL])
        is_kept = all_alike(claims.view(np.int64)) & (claims != 0)
        rows[~is_kept, _SEAL] = 0
        return len(slots) - int(is_kept.sum())

    def entries(self) -> Entries:
        slots = self.sealed()
        slots = slots[np.lexsort((~self._rows[slots, _PLACE], self._rows[slots, _AUTHOR]))]
        keys = np.ascontiguousarray(self._rows[slots, :KEY_WORDS]).view("V32")[:, 0]
        return Entries(slots.tolist(), keys.tolist(), self._rows[slots, _PLACE].tolist())

    def _seal_of(self, slots: np.ndarray, checksums: np.ndarray) -> np.ndarray:
        words = np.empty((len(slots), _SEAL + 3), np.uint64)
        words[:, :_SEAL] = self._rows[slots, :_SEAL]
        words[:, -3], words[:, -2], words[:, -1] = checksums.view(np.uint64), slots, self.epoch
        return _hash(words)


def _hash(words: np.ndarray) -> np.ndarray:
    """Of each row, and never 0. Taken by halves, so that a word's top bits count too."""
    halves = np.ascontiguousarray(words).view(np.uint32)
    return np.asarray(halves @ _WEIGHTS[: halves.shape[1]] | np.uint64(1))
