"""Tokens as a string of one character each, so that `str.find` can search them with no index."""

from array import array

import numpy as np

_OFFSET = 2  # an image's slot is -1, and NumPy drops trailing zeros
_FEW = 24  # fewer are quicker without NumPy


def spell(tokens: "array[int]") -> str:
    if len(tokens) < _FEW:
        return "".join([chr(id + _OFFSET) for id in tokens])
    return str((np.frombuffer(tokens, np.int32) + _OFFSET).view(f"U{len(tokens)}").item())
