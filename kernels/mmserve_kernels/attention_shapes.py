"""Tile shapes for the attention kernels, chosen to fit the device's shared memory."""

from functools import cache
from typing import NamedTuple

import torch

from mmserve_kernels.device import block_size

QUERY_TILE = 128  # the most queries in one entry of a prefill

_SMALLEST_DOT = 16

# Keys and values are loaded through page ids, which are loaded too, and Triton shares a loop's
# stages between the two levels. Five stages keep two blocks in flight, and three keep one.
_TWO_BLOCKS_AHEAD = 5
_ONE_BLOCK_AHEAD = 3


class DecodeShape(NamedTuple):
    queries: int  # rows of a dot: at least the query heads that share a KV head
    keys: int
    warps: int
    stages: int
    programs_per_multiprocessor: int  # bounds the grid, and so the scratch
    max_splits: int  # a power of two


class PrefillShape(NamedTuple):
    queries: int  # divides QUERY_TILE
    keys: int
    warps: int
    stages: int
    programs_per_multiprocessor: int  # bounds the grid, and so the cost of idle programs


@cache
def decode_shape(head_size: int, group: int, dtype: torch.dtype, shared_memory: int) -> DecodeShape:
    queries = max(block_size(group), _SMALLEST_DOT)
    row_bytes = block_size(head_size) * dtype.itemsize
    keys = 64 if dtype.itemsize == 2 else 32
    # Half the memory, so that another program can load while this one computes.
    while keys > _SMALLEST_DOT and _footprint(queries, keys, 2, row_bytes) > shared_memory // 2:
        keys //= 2
    fits = _footprint(queries, keys, 2, row_bytes) <= shared_memory
    stages = _TWO_BLOCKS_AHEAD if fits else _ONE_BLOCK_AHEAD
    return DecodeShape(queries, keys, 4, stages, programs_per_multiprocessor=8, max_splits=16)


@cache
def prefill_shape(head_size: int, dtype: torch.dtype, shared_memory: int) -> PrefillShape:
    row_bytes = block_size(head_size) * dtype.itemsize
    if dtype.itemsize == 4:
        # IEEE dots run without tensor cores, and hold their operands in registers.
        return PrefillShape(16, 32 if head_size <= 128 else 16, 4, _ONE_BLOCK_AHEAD, 8)
    for queries, keys, warps in (128, 64, 8), (64, 64, 4), (64, 32, 4):
        if _footprint(queries, keys, 3, row_bytes) <= shared_memory:
            return PrefillShape(queries, keys, warps, _TWO_BLOCKS_AHEAD, 8)
    return PrefillShape(32, 32, 4, _ONE_BLOCK_AHEAD, 8)


def _footprint(queries: int, keys: int, buffers: int, row_bytes: int) -> int:
    """An estimate of a program's shared memory: queries, keys and values, and the scores."""
    return (queries + 2 * buffers * keys) * row_bytes + queries * keys * 4
