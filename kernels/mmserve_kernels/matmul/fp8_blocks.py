"""Products of FP8 rows that have a scale for each 128 inputs with weights that have one too."""

from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from mmserve_kernels.chain import link
from mmserve_kernels.device import device_limits
from mmserve_kernels.fallback import kernel_or_twin, launch_first
from mmserve_kernels.matmul.fp8_groups import dequantize_groups
from mmserve_kernels.matmul.fp8_rows import FP8, Fp8Rows
from mmserve_kernels.matmul.fp8_scaling import SCALE_ALIGNMENT
from mmserve_kernels.matmul.linear import linear
from mmserve_kernels.matmul.shapes import BLOCK_INPUTS, MatmulShape, fp8_block_shapes
from mmserve_kernels.matmul.tiles import launch_tiles, store_tile

BLOCK = BLOCK_INPUTS
"""The side of a checkpoint's blocks."""

# Up to here a product is bound by reading its weights, which takes more programs than the
# library's tiles make.
_MAX_TRITON_ROWS = 128
_LIBRARY = "torch.nn.functional.scaled_mm"


class BlockWeight(NamedTuple):
    values: Tensor
    """e4m3 [outputs, inputs]"""
    scales: Tensor
    """fp32 [outputs / span, inputs / 128], rounded up, and the second to a multiple of four."""
    span: int
    """The outputs that share a scale: 128, or a divisor where a block is cut or left unfilled."""

    @classmethod
    def empty(cls, inputs: int, outputs: int, span: int = BLOCK) -> "BlockWeight":
        groups = -(-inputs // BLOCK)
        shape = -(-outputs // span), groups + -groups % SCALE_ALIGNMENT
        values = torch.empty(outputs, inputs, dtype=FP8)
        return cls(values, torch.empty(shape, dtype=torch.float32), span)


def fp8_block_linear(x: Fp8Rows, weight: BlockWeight, bias: Tensor | None) -> Tensor:
    """`x` comes from an `Fp8Scaling` with groups of 128."""
    implementation = kernel_or_twin(fp8_block_linear_triton, fp8_block_linear_torch, x.values)
    return implementation(x, weight, bias)


def fp8_block_linear_torch(x: Fp8Rows, weight: BlockWeight, bias: Tensor | None) -> Tensor:
    scales = weight.scales.repeat_interleave(weight.span, 0)[: len(weight.values)]
    rows = dequantize_groups(x.values, x.scales, BLOCK)
    product = linear(rows, dequantize_groups(weight.values, scales, BLOCK))
    return (product if bias is None else product.add_(bias)).to(x.dtype)


def fp8_block_linear_triton(x: Fp8Rows, weight: BlockWeight, bias: Tensor | None) -> Tensor:
    rows, device = len(x.values), x.values.device
    limit = device_limits(device).shared_memory
    shapes: tuple[MatmulShape | str, ...] = fp8_block_shapes(rows, limit)
    if rows > _MAX_TRITON_ROWS and _suits_library(weight, x.dtype):
        shapes = (_LIBRARY, *shapes)
    out: Tensor

    def launch(shape: MatmulShape | str) -> Any:
        nonlocal out
        if isinstance(shape, MatmulShape):
            out = x.values.new_empty(rows, len(weight.values), dtype=x.dtype)
            return launch_fp8_blocks(x, weight, bias, out, shape)
        out = multiply_in_library(x, weight, bias)
        return None

    launch_first("block FP8", shapes, launch, device)
    return out


def launch_fp8_blocks(
    x: Fp8Rows, weight: BlockWeight, bias: Tensor | None, out: Tensor, shape: MatmulShape
) -> Any:
    values, scales, span = weight
    operands = x.values, x.scales, x.scales.stride(1), values, scales, scales.stride(0)
    constants = {"STAGES": shape.stages, "SPAN": span}
    return launch_tiles(
        _fp8_block_kernel, shape, values.shape[1], bias, out, *operands, **constants
    )


def multiply_in_library(x: Fp8Rows, weight: BlockWeight, bias: Tensor | None) -> Tensor:
    """Also multiplies the rows that pad `x`. Whatever they hold stays in their own products."""
    padded = x.scales.stride(1)
    values, scales = (t.as_strided((padded, t.shape[1]), t.stride()) for t in (x.values, x.scales))
    out: Tensor = F.scaled_mm(
        values,
        weight.values.T,
        scales,
        F.ScalingType.BlockWise1x128,
        weight.scales.T,
        F.ScalingType.BlockWise128x128,
        output_dtype=x.dtype,
    )[: len(x.values)]
    return out if bias is None else out.add_(bias)


def _suits_library(weight: BlockWeight, dtype: torch.dtype) -> bool:
    is_whole = weight.span == BLOCK and not any(n % BLOCK for n in weight.values.shape)
    return is_whole and dtype == torch.bfloat16 and library_scales_blocks(weight.values.device)


@cache
def library_scales_blocks(device: torch.device) -> bool:
    """cuBLAS does so on Hopper alone, since CUDA 12.9."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] != 9:
        return False
    return tuple(map(int, str(torch.version.cuda).split("."))) >= (12, 9)


@triton.jit(do_not_specialize=["group_stride", "span_stride", "row_count", "split_blocks"])
def _fp8_block_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    group_stride: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    span_stride: tl.tensor,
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
    STAGES: tl.constexpr,
    SPAN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    link(CHAINED)
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    has_row, has_column = rows < row_count, columns < outputs
    first = tl.program_id(2) * split_blocks
    end = tl.minimum(first + split_blocks, tl.cdiv(inputs, BLOCK_INPUTS))

    # With the rows on the left and one scale for the tile's weights, a thread needs only two
    # factors for a block, and one multiply-add for each of its sums.
    ROWS_LEFT: tl.constexpr = BLOCK_ROWS >= 64 and SPAN >= BLOCK_OUTPUTS
    if ROWS_LEFT:
        weight_scales += tl.program_id(1) * BLOCK_OUTPUTS // SPAN * span_stride
        tile = tl.zeros([BLOCK_ROWS, BLOCK_OUTPUTS], tl.float32)
    else:
        tile = tl.zeros([BLOCK_OUTPUTS, BLOCK_ROWS], tl.float32)

    # Loads that feed no dot, as the scales', are copied ahead only if the loop names its stages.
    for block in tl.range(first, end, num_stages=STAGES):
        at = block * BLOCK_INPUTS + tl.arange(0, BLOCK_INPUTS)[None, :]
        values = tl.load(x + rows[:, None] * inputs + at, has_row[:, None] & (at < inputs), 0.0)
        weights = tl.load(
            weight + columns[:, None] * inputs + at, has_column[:, None] & (at < inputs), 0.0
        )
        row_scales = tl.load(x_scales + block * group_stride + rows, has_row, 0.0)
        if ROWS_LEFT:
            factors = row_scales * tl.load(weight_scales + block)
            tile += tl.dot(values, tl.trans(weights)) * factors[:, None]
        else:
            scales = tl.load(weight_scales + columns // SPAN * span_stride + block, has_column, 0.0)
            tile += tl.dot(weights, tl.trans(values)) * scales[:, None] * row_scales[None, :]
    if ROWS_LEFT:
        tile = tl.trans(tile)
    store_tile(tile, bias, out, out_stride, partials, arrivals, row_count, outputs, MAX_SPLITS)
