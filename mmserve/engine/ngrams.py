"""The tokens that would repeat an n-gram of a prompt or its answer, as transformers bars them."""

from array import array

import numpy as np
from numpy.typing import NDArray


class RepeatedNgrams:
    """Each token costs one vectorised pass over those before it, whatever they and the size are."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._matched: NDArray[np.int16] = np.zeros(0, np.int16)
        """For each position, how many of the tokens before it are also the last ones."""

    def barred(self, tokens: "array[int]") -> NDArray[np.int32]:
        repeats = np.frombuffer(tokens, np.int32)[self._catch_up(tokens) >= self._size - 1]
        return repeats[repeats >= 0]  # an image's positions hold no token

    def free_until(self, tokens: "array[int]") -> int:
        """Nothing is barred before this position, whatever tokens come until then."""
        return len(tokens) + self._size - 1 - int(self._catch_up(tokens).max())

    def _catch_up(self, tokens: "array[int]") -> NDArray[np.int16]:
        known, matched = np.frombuffer(tokens, np.int32), self._matched
        if not len(matched):
            matched = np.zeros(max(1, len(known) - self._size + 1), np.int16)
        for last in range(len(matched), len(known)):
            longer = np.minimum(matched, self._size) + np.int16(1)
            matched = np.concatenate(
                [np.zeros(1, np.int16), longer * (known[:last] == known[last])]
            )
        self._matched = matched
        return matched
