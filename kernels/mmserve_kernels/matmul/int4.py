"""Products of 16-bit rows with 4-bit weights.

A few rows are bound by reading the weights, so those are unpacked in registers. Many rows are
bound by arithmetic, where cuBLAS is ahead: one matrix at a time is unpacked into scratch for it.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve_kernels.chain import link
from mmserve_kernels.device import device_limits
from mmserve_kernels.fallback import kernel_or_twin, launch_first
from mmserve_kernels.matmul.int4_layout import Int4Weight, unpack_torch
from mmserve_kernels.matmul.shapes import BLOCK_INPUTS, MatmulShape, int4_shapes
from mmserve_kernels.matmul.tiles import launch_tiles, store_tile

# On an H100, unpacking a 7B layer takes 182 µs. That pays at 640 rows, and does not at 256.
_MAX_FUSED_ROWS = 384
_MAX_FUSED_FP32_ROWS = 64
_UNPACK_OUTPUTS = 32

# Two weights in three instructions, where the compiler takes six. Multiply-adds stand in for the
# subtraction and the product, which bf16 lacks before Hopper.
_UNPACK_PAIR = """{{
    .reg .b32 pair, zeros, scales, minus_one, minus_zero;
    mov.b32 zeros, {{$3, $3}};
    mov.b32 scales, {{$4, $4}};
    mov.b32 minus_one, {minus_one};
    mov.b32 minus_zero, 0x80008000;
    lop3.b32 pair, $1, 0x000F000F, $2, 0xEA;
    fma.rn.{kind} pair, zeros, minus_one, pair;
    fma.rn.{kind} $0, pair, scales, minus_zero;
}}"""
_UNPACK_BF16 = tl.constexpr(_UNPACK_PAIR.format(kind="bf16x2", minus_one="0xBF80BF80"))
_UNPACK_FP16 = tl.constexpr(_UNPACK_PAIR.format(kind="f16x2", minus_one="0xBC00BC00"))
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def int4_linear(x: Tensor, weight: Int4Weight, bias: Tensor | None, out: Tensor) -> None:
    """out = x @ weight.T + bias. The rows of `x` and of `out` may be strided."""
    kernel_or_twin(int4_linear_triton, int4_linear_torch, x)(x, weight, bias, out)


def int4_linear_torch(x: Tensor, weight: Int4Weight, bias: Tensor | None, out: Tensor) -> None:
    _multiply(x, unpack_torch(weight, x.dtype), bias, out)


def int4_linear_triton(x: Tensor, weight: Int4Weight, bias: Tensor | None, out: Tensor) -> None:
    if len(x) > (_MAX_FUSED_FP32_ROWS if x.itemsize == 4 else _MAX_FUSED_ROWS):
        _multiply(x, unpack_triton(weight, x.dtype), bias, out)
    else:
        shapes = int4_shapes(len(x), x.dtype, device_limits(x.device).shared_memory)
        launch_first("int4", shapes, lambda s: launch_int4(x, weight, bias, out, s), x.device)


def launch_int4(
    x: Tensor, weight: Int4Weight, bias: Tensor | None, out: Tensor, shape: MatmulShape
) -> Any:
    operands = x, x.stride(0), *weight, weight.scales.stride(0)
    return launch_tiles(
        _int4_kernel, shape, x.shape[1], bias, out, *operands, GROUP=weight.group_size
    )


def unpack_triton(weight: Int4Weight, dtype: torch.dtype) -> Tensor:
    blocks, outputs, _ = weight.words.shape
    out = weight.words.new_empty(outputs, blocks * BLOCK_INPUTS, dtype=dtype)
    _unpack_kernel[(blocks, -(-outputs // _UNPACK_OUTPUTS))](
        *weight, weight.scales.stride(0), out, outputs, weight.group_size, _UNPACK_OUTPUTS
    )
    return out


def _multiply(x: Tensor, unpacked: Tensor, bias: Tensor | None, out: Tensor) -> None:
    matrix = unpacked[:, : x.shape[1]].T
    if bias is None:
        torch.mm(x, matrix, out=out)
    else:
        torch.addmm(bias, x, matrix, out=out)


@triton.jit(do_not_specialize=["row_count", "split_blocks"])
def _int4_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    weight_stride: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    row_count: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    split_blocks: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    link(CHAINED)
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    columns = tl.minimum(columns, outputs - 1)
    first = tl.program_id(2) * split_blocks
    tile = tl.zeros([BLOCK_OUTPUTS, BLOCK_ROWS], tl.float32)
    for block in range(first, tl.minimum(first + split_blocks, tl.cdiv(inputs, BLOCK_INPUTS))):
        at = block * BLOCK_INPUTS + tl.arange(0, BLOCK_INPUTS)[None, :]
        values = tl.load(x + rows * x_stride + at, (rows < row_count) & (at < inputs), 0.0)
        weights = unpack_block(words, scales, weight_stride, block, columns, GROUP, values.dtype)
        tile = tl.dot(weights, tl.trans(values), tile, input_precision="ieee")
    store_tile(tile, bias, out, out_stride, partials, arrivals, row_count, outputs, MAX_SPLITS)


@triton.jit
def _unpack_kernel(
    words: tl.tensor,
    scales: tl.tensor,
    weight_stride: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    readable = tl.minimum(columns, outputs - 1)
    dtype: tl.constexpr = out.dtype.element_ty
    weights = unpack_block(words, scales, weight_stride, block, readable, GROUP, dtype)
    starts = (columns[:, None].to(tl.int64) * tl.num_programs(0) + block) * 128
    tl.store(out + starts + tl.arange(0, 128)[None, :], weights, columns[:, None] < outputs)


@triton.jit
def unpack_block(
    words: tl.tensor,
    scales: tl.tensor,
    stride: tl.tensor,
    block: tl.tensor,
    columns: tl.tensor,
    GROUP: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[columns, 128] weights. The joins only rename registers."""
    packed = tl.load(words + (block * stride + columns[:, None]) * 16 + tl.arange(0, 16)[None, :])
    groups = scales + block * (128 // GROUP) * stride + columns
    first = _unpack_nibble(packed, groups, stride, 0, GROUP, DTYPE)
    second = _unpack_nibble(packed, groups, stride, 1, GROUP, DTYPE)
    third = _unpack_nibble(packed, groups, stride, 2, GROUP, DTYPE)
    fourth = _unpack_nibble(packed, groups, stride, 3, GROUP, DTYPE)
    joined = tl.join(tl.join(first, third), tl.join(second, fourth))
    return joined.permute(0, 2, 3, 1).reshape(columns.shape[0], 128)


@triton.jit
def _unpack_nibble(
    packed: tl.tensor,
    groups: tl.tensor,
    stride: tl.tensor,
    NIBBLE: tl.constexpr,
    GROUP: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[columns, 32] weights.

    Converting an integer is slow. A level is instead written into the last bits of 128 in bf16, or
    of 1024 in fp16, where they count ones. The zero is too, and the subtraction cancels the rest.
    """
    HALF: tl.constexpr = tl.bfloat16 if DTYPE.is_bf16() else tl.float16
    BASE: tl.constexpr = 0x4300 if DTYPE.is_bf16() else 0x6400
    bits = tl.load(groups + NIBBLE * 32 // GROUP * stride)[:, None]
    zero = (bits & 15 | BASE).to(tl.int16).to(HALF, bitcast=True)
    scale = (bits & -16).to(tl.float32, bitcast=True).to(DTYPE)
    shifted = packed >> 4 * NIBBLE
    if _INTERPRETED or DTYPE.is_fp32():
        levels = tl.join(shifted, shifted >> 16).reshape(packed.shape[0], 32) & 15 | BASE
        weights = (levels.to(tl.int16).to(HALF, bitcast=True) - zero).to(DTYPE) * scale
    else:
        pairs = tl.inline_asm_elementwise(
            _UNPACK_BF16 if DTYPE.is_bf16() else _UNPACK_FP16,
            "=r,r,r,h,h",
            [shifted, BASE * 0x00010001, zero, scale],
            tl.int32,
            is_pure=True,
            pack=1,
        )
        halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
        weights = halves.reshape(packed.shape[0], 32).to(DTYPE, bitcast=True)
    return weights
