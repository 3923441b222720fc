"""Counts the tokens of a client's prediction that appear in the answer.

It looks only at the answer, so the counts do not depend on load, nor on what was drafted.
"""

from array import array

import numpy as np

from mmserve.text.token_strings import spell

_ANCHOR = 3  # the tokens that must match before the place counts as found again
_REACH = 4096  # in each direction; it bounds what a token costs


class PredictionCount:
    def __init__(self, predicted: str) -> None:
        """`predicted` is from `spell`. Thousands of answers may be given a long one at once."""
        self._predicted = predicted
        self._has_appeared = np.zeros(len(predicted), bool)  # untouched, unlike a bytearray
        self._place, self._unmatched = 0, ""
        self.accepted = 0

    @property
    def rejected(self) -> int:
        return len(self._predicted) - self.accepted

    def add(self, id: int) -> None:
        token, predicted, place = spell(array("i", [id])), self._predicted, self._place
        if not self._unmatched and predicted.startswith(token, place):
            self._accept(place, 1)
            return
        self._unmatched = anchor = (self._unmatched + token)[-_ANCHOR:]
        if len(anchor) < _ANCHOR:
            return
        if (start := predicted.find(anchor, place, place + _REACH)) < 0:
            start = predicted.rfind(anchor, max(0, place - _REACH), place + _ANCHOR)
        if start >= 0:
            self._accept(start, _ANCHOR)

    def _accept(self, start: int, count: int) -> None:
        self._place, self._unmatched = start + count, ""
        self.accepted += count - int(np.count_nonzero(self._has_appeared[start : self._place]))
        self._has_appeared[start : self._place] = True
