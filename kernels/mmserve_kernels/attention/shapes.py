"""Tile shapes for the attention kernels, chosen to fit the device's shared memory."""

from functools import cache
from typing import NamedTuple, TypeVar

import torch

from mmserve_kernels.device import (
    NO_BLOCK_AHEAD,
    ONE_BLOCK_AHEAD,
    SMALLEST_DOT,
    TWO_BLOCKS_AHEAD,
    DeviceLimits,
    block_size,
)

QUERY_TILE = 128  # the most queries in one entry of a prefill


class DecodeShape(NamedTuple):
    queries: int  # rows of a dot: at least an entry's tokens times the heads that share a KV head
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
    freezes: bool = False  # see `has_overflowed`


# By the size of a head. On an H100, for eight prompts of 827 tokens and the end of one of 12,288:
_FREEZING = {
    128: PrefillShape(64, 32, 4, TWO_BLOCKS_AHEAD, 8, freezes=True),  # 241 and 423 TFLOP/s
    256: PrefillShape(128, 32, 8, TWO_BLOCKS_AHEAD, 8, freezes=True),  # 233 and 459
}


Shape = TypeVar("Shape", DecodeShape, PrefillShape)


def free_queries(group: int) -> int:
    """The tokens of a decode that cost no more than one, since a dot has that many rows anyway."""
    return max(SMALLEST_DOT // group, 1)


@cache
def decode_shape(
    head_size: int, rows: int, dtype: torch.dtype, shared_memory: int, fp8_cache: bool = False
) -> DecodeShape:
    queries = max(block_size(rows), SMALLEST_DOT)
    row_bytes = block_size(head_size) * dtype.itemsize
    keys = 32 if _footprint(queries, 32, 1, row_bytes) <= shared_memory else SMALLEST_DOT
    if fp8_cache and queries * row_bytes <= 4096:
        keys *= 2  # as many bytes in flight: on an H100, 175 µs instead of 209 at 64 sequences
    # Many small programs hide each other's latency. On an H100 they read 2.9 TB/s at 16 sequences,
    # where 64 keys on 4 warps read 2.5.
    warps = 2 if queries * row_bytes <= 8192 else 4
    programs = 8 if row_bytes <= 128 else 4
    return DecodeShape(queries, keys, warps, ONE_BLOCK_AHEAD, programs, max_splits=32)


@cache
def prefill_shape(head_size: int, dtype: torch.dtype, limits: DeviceLimits) -> PrefillShape:
    if dtype == torch.bfloat16 and limits.is_like_hopper and head_size in _FREEZING:
        return _FREEZING[head_size]
    shared_memory = limits.shared_memory
    row_bytes = block_size(head_size) * dtype.itemsize
    if dtype.itemsize == 4:
        # IEEE dots run without tensor cores, and hold their operands in registers.
        return PrefillShape(16, 32 if head_size <= 128 else 16, 4, ONE_BLOCK_AHEAD, 8)
    # On an H100, 64 queries measured 4 to 12% faster than 128: two programs share a multiprocessor.
    for keys in 64, 32:
        if _footprint(64, keys, 3, row_bytes) <= shared_memory:
            return PrefillShape(64, keys, 4, TWO_BLOCKS_AHEAD, 8)
    if row_bytes > 512 and _footprint(64, 32, 2, row_bytes) <= shared_memory:
        return PrefillShape(64, 32, 8, ONE_BLOCK_AHEAD, 4)  # 4 warps could not hold the sums
    keys = 32 if _footprint(32, 32, 1, row_bytes) <= shared_memory else SMALLEST_DOT
    return PrefillShape(32, keys, 4, ONE_BLOCK_AHEAD, 8)


@cache
def with_fallback(shape: Shape) -> tuple[Shape, Shape]:
    """The shape, and the smallest that can do its work."""
    smallest = shape._replace(keys=SMALLEST_DOT, warps=4, stages=NO_BLOCK_AHEAD)
    if isinstance(smallest, PrefillShape):
        smallest = smallest._replace(queries=SMALLEST_DOT)
    return shape, smallest


def _footprint(queries: int, keys: int, buffers: int, row_bytes: int) -> int:
    """An estimate of a program's shared memory: queries, keys and values, and the scores."""
    return (queries + 2 * buffers * keys) * row_bytes + queries * keys * 4
