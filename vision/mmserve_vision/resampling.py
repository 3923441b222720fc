"""Bilinear resizing of grids of feature rows, as weighted sums of rows that may lie anywhere."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmserve_vision.layout import Size


def bilinear_taps(grids: NDArray, size: Size) -> tuple[NDArray, NDArray[np.float32]]:
    """Resize [n, rows, columns] as `interpolate(mode="bilinear")` does, with no antialiasing.

    Returns the four entries of `grids` that each result is made of, and their weights. Both are
    [4, results], grid by grid and in reading order.
    """
    rows, row_weights = _neighbours(grids.shape[1], size[1])
    columns, column_weights = _neighbours(grids.shape[2], size[0])
    sources = [grids[:, y[:, None], x].ravel() for y in rows for x in columns]
    weights = [np.outer(y, x).ravel() for y in row_weights for x in column_weights]
    return np.stack(sources), np.tile(weights, len(grids))


def blend(features: Tensor, sources: Tensor, weights: Tensor) -> Tensor:
    """Sums in fp32, with plain operations that need no compiler."""
    total = features.new_zeros(sources.shape[1], features.shape[1], dtype=torch.float32)
    for rows, weight in zip(sources, weights, strict=True):
        total.addcmul_(features.index_select(0, rows), weight[:, None])
    return total.to(features.dtype)


def _neighbours(old_length: int, length: int) -> tuple[NDArray, NDArray[np.float32]]:
    centres = ((np.arange(length) + 0.5) * (old_length / length) - 0.5).clip(min=0)
    first, share = np.divmod(centres, 1)
    places = np.array([first, first + 1], dtype=np.int64).clip(max=old_length - 1)
    return places, np.array([1 - share, share], dtype=np.float32)
