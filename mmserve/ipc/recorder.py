"""A worker's flight recorder: shared memory that says what it was doing when it died."""

import mmap
import os
from array import array
from collections.abc import Iterable
from typing import NamedTuple

_SLOTS = 2  # one step runs while the next is launched
_WORDS_PER_MEMBER = 3


class Member(NamedTuple):
    """A request's part in a step."""

    request: int
    start: int
    through: int
    """The request has redone this work once it is computed up to here."""


class Recorder:
    """Holds a heartbeat, then for each slot a step's number, its size and its members."""

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, 0)
        self._words = memoryview(self._memory).cast("q")
        self._slot_words = (len(self._words) - 1) // _SLOTS

    @staticmethod
    def allocate(max_members: int) -> int:
        descriptor = os.memfd_create("mmserve-recorder")
        os.ftruncate(descriptor, 8 * (1 + _SLOTS * (2 + _WORDS_PER_MEMBER * max_members)))
        return descriptor

    @property
    def heartbeat(self) -> int:
        return self._words[0]

    def beat(self) -> None:
        self._words[0] += 1

    def record(self, step: int, members: Iterable[tuple[int, int, int]]) -> None:
        words = array("q", [word for member in members for word in member])
        slot = self._slot(step)
        # The number goes last, so that a half-written slot reads as an old step.
        slot[2 : 2 + len(words)] = memoryview(words)
        slot[1] = len(words)
        slot[0] = step

    def steps_after(self, acknowledged: int) -> list[list[Member]]:
        steps = []
        for step in range(acknowledged + 1, acknowledged + 1 + _SLOTS):
            slot = self._slot(step)
            if slot[0] == step:
                words = slot[2 : 2 + slot[1]].tolist()
                steps.append(list(map(Member, words[0::3], words[1::3], words[2::3])))
        return steps

    def close(self) -> None:
        self._words.release()
        self._memory.close()

    def _slot(self, step: int) -> memoryview:
        start = 1 + step % _SLOTS * self._slot_words
        return self._words[start : start + self._slot_words]
