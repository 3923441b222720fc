"""Tile shapes for the products. Those for quantised weights are chosen to fit the device."""

from functools import cache
from typing import NamedTuple

import torch

BLOCK_INPUTS = 128

VARIANT_ROWS = (16, 32, 64, 128, 256, 512)
"""Products of these many rows launch every variant that any other would."""

SPLIT_SCRATCH_BYTES = 32 << 20
"""Bounds the partial tiles of one product: an fp32 tile for each program that is wanted."""


class MatmulShape(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int
    programs_per_multiprocessor: int  # the inputs are split until there are about these many
    max_splits: int


_SMALLEST = MatmulShape(16, 32, 4, 2, 4, 8)

# By the most rows that each serves; the last serves any number. The times are an H100's for one
# layer of a 7B Llama, which takes 154 µs in bf16 at one row, 157 at 64 and 184 at 256.
_INT4 = {
    16: MatmulShape(16, 64, 4, 4, 4, 8),  # 56 µs at one row
    32: MatmulShape(32, 64, 4, 4, 4, 8),  # 66
    64: MatmulShape(64, 64, 4, 3, 3, 4),  # 88
    128: MatmulShape(128, 64, 4, 3, 2, 4),  # 157
    256: MatmulShape(128, 128, 8, 4, 1, 4),  # 267
}
_FP8 = {
    16: MatmulShape(16, 64, 4, 5, 2, 4),  # 78 µs at one row
    32: MatmulShape(32, 64, 4, 5, 1, 4),  # 83
    64: MatmulShape(64, 64, 4, 5, 1, 4),  # 89
    256: MatmulShape(128, 128, 4, 3, 1, 1),  # 154
}
# Not timed. Each block's sums wait for their scales, so a multiprocessor needs several programs.
_FP8_BLOCKS = {
    16: MatmulShape(16, 64, 4, 5, 2, 4),
    32: MatmulShape(32, 64, 4, 5, 2, 4),
    128: MatmulShape(64, 64, 4, 5, 2, 4),
    256: MatmulShape(64, 128, 4, 3, 1, 1),
}


@cache
def int4_shapes(rows: int, dtype: torch.dtype, shared_memory: int) -> tuple[MatmulShape, ...]:
    if dtype.itemsize == 4:
        return (_SMALLEST,)  # IEEE dots run without tensor cores, and hold operands in registers
    # An output's inputs take half a byte each, and up to four scales.
    return _fitting(_INT4, rows, 2 * BLOCK_INPUTS, BLOCK_INPUTS // 2 + 16, shared_memory)


@cache
def fp8_shapes(rows: int, shared_memory: int) -> tuple[MatmulShape, ...]:
    return _fitting(_FP8, rows, BLOCK_INPUTS, BLOCK_INPUTS, shared_memory)


@cache
def fp8_block_shapes(rows: int, shared_memory: int) -> tuple[MatmulShape, ...]:
    with_scale = BLOCK_INPUTS + 4
    return _fitting(_FP8_BLOCKS, rows, with_scale, with_scale, shared_memory)


def _fitting(
    tuned: dict[int, MatmulShape], rows: int, row_bytes: int, output_bytes: int, shared_memory: int
) -> tuple[MatmulShape, ...]:
    """The tuned shape and then ever smaller ones, less those whose stages would not fit."""
    last = min((most for most in tuned if most >= rows), default=max(tuned))
    shapes = [shape for most, shape in reversed(tuned.items()) if most <= last]
    fitting = [
        shape
        for shape in shapes
        if shape.stages * (shape.rows * row_bytes + shape.outputs * output_bytes) <= shared_memory
    ]
    return (*fitting, _SMALLEST)
