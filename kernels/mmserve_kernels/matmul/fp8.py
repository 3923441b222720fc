"""Products of FP8 rows with FP8 weights, which have a scale for each output."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve_kernels.chain import link
from mmserve_kernels.device import device_limits
from mmserve_kernels.fallback import kernel_or_twin, launch_first
from mmserve_kernels.matmul.fp8_rows import Fp8Rows
from mmserve_kernels.matmul.linear import linear
from mmserve_kernels.matmul.shapes import MatmulShape, fp8_shapes
from mmserve_kernels.matmul.tiles import launch_tiles, store_tile

# On an H100 the library is a quarter slower at one row, level at 128, and ahead from there on.
_MAX_TRITON_ROWS = 64
_LIBRARY = "torch._scaled_mm"


def fp8_linear(x: Fp8Rows, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """x @ (weight * scales[:, None]).T + bias, for a contiguous [outputs, inputs] weight."""
    return kernel_or_twin(fp8_linear_triton, fp8_linear_torch, weight)(x, weight, scales, bias)


def fp8_linear_torch(x: Fp8Rows, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    product = linear(x.values.float(), weight.float()).mul_(scales).mul_(x.scales[:, None])
    return (product if bias is None else product.add_(bias)).to(x.dtype)


def fp8_linear_triton(x: Fp8Rows, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    rows, device = len(x.values), weight.device
    out = weight.new_empty(rows, len(weight), dtype=x.dtype)
    shapes: tuple[MatmulShape | str, ...] = fp8_shapes(rows, device_limits(device).shared_memory)
    if rows > _MAX_TRITON_ROWS and _suits_library(weight, x.dtype):
        shapes = (_LIBRARY, *shapes)
    launch_first("FP8", shapes, lambda s: launch_fp8(x, weight, scales, bias, out, s), device)
    return out


def launch_fp8(
    x: Fp8Rows,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    out: Tensor,
    shape: MatmulShape | str,
) -> Any:
    if isinstance(shape, MatmulShape):
        operands = x.values, x.scales, weight, scales
        return launch_tiles(_fp8_kernel, shape, weight.shape[1], bias, out, *operands)
    operands = x.values, weight.T, x.scales.view(-1, 1), scales.view(1, -1)
    torch._scaled_mm(*operands, bias, out_dtype=out.dtype, use_fast_accum=True, out=out)
    return None


def _suits_library(weight: Tensor, dtype: torch.dtype) -> bool:
    return weight.is_cuda and dtype.itemsize == 2 and not any(n % 16 for n in weight.shape)


@triton.jit(do_not_specialize=["row_count", "split_blocks"])
def _fp8_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    row_count: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    split_blocks: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    link(CHAINED)
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    has_row, has_column = rows < row_count, columns < outputs
    first = tl.program_id(2) * split_blocks
    tile = tl.zeros([BLOCK_OUTPUTS, BLOCK_ROWS], tl.float32)
    for block in range(first, tl.minimum(first + split_blocks, tl.cdiv(inputs, BLOCK_INPUTS))):
        at = block * BLOCK_INPUTS + tl.arange(0, BLOCK_INPUTS)[None, :]
        values = tl.load(x + rows[:, None] * inputs + at, has_row[:, None] & (at < inputs), 0.0)
        weights = tl.load(
            weight + columns[:, None] * inputs + at, has_column[:, None] & (at < inputs), 0.0
        )
        tile = tl.dot(weights, tl.trans(values), tile)
    tile *= tl.load(weight_scales + columns, has_column)[:, None]
    tile *= tl.load(x_scales + rows, has_row)[None, :]
    store_tile(tile, bias, out, out_stride, partials, arrivals, row_count, outputs, MAX_SPLITS)
