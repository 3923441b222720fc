"""Launch shapes for the DeltaNet kernels, chosen to fit the device's shared memory."""

from functools import cache
from typing import NamedTuple

import torch

from mmserve_kernels.deltanet.batch import BLOCK_TOKENS
from mmserve_kernels.deltanet.operands import Sizes
from mmserve_kernels.device import (
    NO_BLOCK_AHEAD,
    ONE_BLOCK_AHEAD,
    SMALLEST_DOT,
    TWO_BLOCKS_AHEAD,
    block_size,
    device_limits,
)

_SCAN_OVERHEAD = 24 * 1024  # a bound on the shared memory in which results change layout


class Shape(NamedTuple):
    warps: int
    programs_per_multiprocessor: int  # bounds the grid, and so the cost of idle programs


class SolveShape(NamedTuple):
    keys: int  # the part of a key that one dot takes
    warps: int
    programs_per_multiprocessor: int


class ScanShape(NamedTuple):
    values: int  # the columns of a head's state that one program carries
    warps: int
    stages: int
    programs_per_multiprocessor: int


CONV_SHAPE = Shape(warps=4, programs_per_multiprocessor=32)
FINISH_SHAPE = Shape(warps=8, programs_per_multiprocessor=16)


def padded(size: int) -> int:
    """The extent of a tile that holds a head."""
    return max(block_size(size), SMALLEST_DOT)


def grid(tasks: int, shape: Shape | SolveShape | ScanShape, device: torch.device) -> tuple[int]:
    return (min(tasks, device_limits(device).multiprocessors * shape.programs_per_multiprocessor),)


def decode_warps(sizes: Sizes, has_drafts: bool) -> int:
    """A head's state stays in registers. On an H100, 128 to a thread is 15% faster than 64."""
    each = 64 if has_drafts else 128  # a loop over tokens would spill
    return min(max(padded(sizes.key_size) * padded(sizes.value_size) // (each * 32), 1), 16)


def solve_shape(sizes: Sizes, dtype: torch.dtype) -> SolveShape:
    if dtype.itemsize == 4:
        # IEEE dots run without tensor cores, and hold their operands in registers.
        return SolveShape(SMALLEST_DOT, 8, 16)
    return SolveShape(min(padded(sizes.key_size), 128), 4, 16)


@cache
def scan_shapes(sizes: Sizes, dtype: torch.dtype, shared_memory: int) -> tuple[ScanShape, ...]:
    """The best that fits, and then the smallest."""
    smallest = ScanShape(SMALLEST_DOT, 4, NO_BLOCK_AHEAD, 8)
    if dtype.itemsize == 4:
        return (smallest._replace(warps=8),)
    # 64 columns suit Hopper's matrix instructions, which keep one more block in shared memory.
    choices = (64, TWO_BLOCKS_AHEAD, 3), (32, TWO_BLOCKS_AHEAD, 2), (32, ONE_BLOCK_AHEAD, 1)
    for most, stages, buffers in choices:
        values = min(padded(sizes.value_size), most)
        token_bytes = (2 * padded(sizes.key_size) + 2 * BLOCK_TOKENS + values) * dtype.itemsize
        if buffers * BLOCK_TOKENS * token_bytes + _SCAN_OVERHEAD <= shared_memory:
            return ScanShape(values, 4, stages, 5), smallest
    return (smallest,)
