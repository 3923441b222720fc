"""Rows in FP8, each with a scale of its own, so that no row changes another's numbers.

A row that holds a NaN or an infinity gets an infinite scale, and so do all its products. The cast
alone would not do: it turns an infinity into the largest number.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve_kernels.chain import chained, link
from mmserve_kernels.device import block_size, row_warps
from mmserve_kernels.fallback import kernel_or_twin

FP8 = torch.float8_e4m3fn

_LARGEST = tl.constexpr(torch.finfo(FP8).max)
_LEAST_PEAK = tl.constexpr(1e-20)  # keeps the scale of a row of zeros invertible


class Fp8Rows(NamedTuple):
    values: Tensor
    scales: Tensor
    """fp32 [rows], or [rows, groups] for weights that are scaled in blocks."""
    dtype: torch.dtype
    """What the rows were, and what their products will be."""

    @classmethod
    def empty(cls, like: Tensor, width: int) -> "Fp8Rows":
        values = like.new_empty(len(like), width, dtype=FP8)
        return cls(values, like.new_empty(len(like), dtype=torch.float32), like.dtype)


def quantize_rows(x: Tensor, limit: float = math.inf) -> Fp8Rows:
    """Each row's largest magnitude becomes FP8's. Magnitudes past `limit` are clipped to it."""
    return kernel_or_twin(quantize_rows_triton, quantize_rows_torch, x)(x, limit)


def quantize_rows_torch(x: Tensor, limit: float = math.inf) -> Fp8Rows:
    wide, largest = x.float(), _LARGEST.value
    peaks = wide.abs().amax(1)
    peaks = peaks.clamp(_LEAST_PEAK.value, limit).where(peaks.isfinite(), math.inf)
    factors = torch.full_like(peaks, largest) / peaks
    values = (wide * factors[:, None]).clamp_(-largest, largest).to(FP8)
    return Fp8Rows(values, peaks * (1 / largest), x.dtype)


def quantize_rows_triton(x: Tensor, limit: float = math.inf) -> Fp8Rows:
    width = x.shape[1]
    out, block = Fp8Rows.empty(x, width), block_size(width)
    _quantize_rows_kernel[(len(x),)](
        x,
        x.stride(0),
        out.values,
        out.scales,
        limit,
        width,
        block,
        num_warps=row_warps(block),
        **chained(x.device),
    )
    return out


@triton.jit
def scale_to_fp8(wide: tl.tensor, limit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The values and the scale of a vector, or the values and a column of scales of a matrix."""
    magnitudes = tl.where(wide == wide, tl.abs(wide), float("inf"))  # a maximum skips NaN
    peak = tl.max(magnitudes) if len(wide.shape) == 1 else tl.max(magnitudes, 1)[:, None]
    clipped = tl.minimum(tl.maximum(peak, _LEAST_PEAK), limit)
    peak = tl.where(peak < float("inf"), clipped, peak)
    return (wide * tl.div_rn(_LARGEST, peak)).to(tl.float8e4nv), peak * (1 / _LARGEST)


@triton.jit
def store_row(
    row: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    limit: tl.tensor,
    token: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Store columns of a row as they are; or, given `scales`, quantise the whole row."""
    in_row = columns < WIDTH
    if scales is not None:
        row, scale = scale_to_fp8(tl.where(in_row, row.to(tl.float32), 0.0), limit)
        tl.store(scales + token, scale)
    tl.store(out + token * WIDTH + columns, row, in_row)


@triton.jit
def _quantize_rows_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    limit: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    link(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    row = tl.load(x + token * x_stride + columns, columns < WIDTH)
    store_row(row, out, scales, limit, token, columns, WIDTH)
