"""Rows in FP8, with a scale for each group of neighbouring columns. The last group may be short.

A group that holds a NaN or an infinity gets an infinite scale, so its row's products are NaN.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from mmserve_kernels.chain import chained, link
from mmserve_kernels.device import block_size
from mmserve_kernels.fallback import kernel_or_twin
from mmserve_kernels.matmul.fp8_rows import FP8, quantize_rows_torch, scale_to_fp8

Groups = tuple[Tensor, Tensor]
"""Contiguous e4m3 values [rows, width], and fp32 scales [rows, groups]."""

_BLOCK = 1024


def quantize_groups(x: Tensor, group: int, out: Groups | None = None) -> Groups:
    """Each group's largest magnitude becomes FP8's. `group` is a power of two.

    The scales are contiguous, unless `out` brings others.
    """
    return kernel_or_twin(quantize_groups_triton, quantize_groups_torch, x)(x, group, out)


def quantize_groups_torch(x: Tensor, group: int, out: Groups | None = None) -> Groups:
    values, scales = out or _empty(x, group)
    padded = F.pad(x, (0, -x.shape[1] % group))
    groups = quantize_rows_torch(padded.reshape(-1, group))
    values.copy_(groups.values.view(padded.shape)[:, : x.shape[1]])
    return values, scales.copy_(groups.scales.view(scales.shape))


def quantize_groups_triton(x: Tensor, group: int, out: Groups | None = None) -> Groups:
    values, scales = out or _empty(x, group)
    rows, width = x.shape
    block = max(min(block_size(width), _BLOCK), group)
    operands = x, x.stride(0), values, scales, *scales.stride()
    _quantize_groups_kernel[rows, -(-width // block)](
        *operands, width, group, block, **chained(x.device)
    )
    return values, scales


def dequantize_groups(values: Tensor, scales: Tensor, group: int) -> Tensor:
    """To fp32, in plain PyTorch."""
    return values.float().mul_(scales.repeat_interleave(group, 1)[:, : values.shape[1]])


def _empty(x: Tensor, group: int) -> Groups:
    scales = x.new_empty(len(x), -(-x.shape[1] // group), dtype=torch.float32)
    return x.new_empty(x.shape, dtype=FP8), scales


@triton.jit
def store_groups(
    piece: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    group_stride: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Quantise the piece of a row that the grid's second axis names. The pointers are the row's."""
    COUNT: tl.constexpr = piece.shape[0] // GROUP
    groups = tl.program_id(1) * COUNT + tl.arange(0, COUNT)[:, None]
    columns = groups * GROUP + tl.arange(0, GROUP)[None, :]
    wide = tl.where(columns < WIDTH, tl.reshape(piece.to(tl.float32), [COUNT, GROUP]), 0.0)
    values, group_scales = scale_to_fp8(wide, float("inf"))
    tl.store(scales + groups * group_stride, group_scales, groups * GROUP < WIDTH)
    tl.store(out + columns, values, columns < WIDTH)


@triton.jit(do_not_specialize=["row_stride", "group_stride"])
def _quantize_groups_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    row_stride: tl.tensor,
    group_stride: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    link(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    piece = tl.load(x + row * x_stride + columns, columns < WIDTH)
    store_groups(piece, out + row * WIDTH, scales + row * row_stride, group_stride, WIDTH, GROUP)
