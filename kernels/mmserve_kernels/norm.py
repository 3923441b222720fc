"""RMS normalisation, fused with the residual addition that precedes it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve_kernels.chain import chained, link
from mmserve_kernels.device import block_size, row_warps
from mmserve_kernels.fallback import kernel_or_twin
from mmserve_kernels.matmul.fp8_rows import Fp8Rows
from mmserve_kernels.matmul.fp8_scaling import Fp8Scaling, Target, store_target


class Update(NamedTuple):
    """Rows on their way to the residual, with what has yet to be done to them."""

    rows: Tensor
    gain: Tensor | None = None
    """They are normalised with it first."""
    scalar: Tensor | None = None
    """One element, by which the sum is multiplied."""


def _as_update(x: Tensor | Update) -> Update:
    return x if isinstance(x, Update) else Update(x)


def add_update(update: Update, eps: float, residual: Tensor, plus_one: bool = False) -> None:
    """Only the addition of `rms_norm`."""
    kernel_or_twin(add_update_triton, add_update_torch, residual)(update, eps, residual, plus_one)


def add_update_torch(update: Update, eps: float, residual: Tensor, plus_one: bool = False) -> None:
    rows, gain, scalar = update
    residual.add_(rows if gain is None else rms_norm_torch(rows, gain, eps, None, plus_one))
    if scalar is not None:
        residual.mul_(scalar)


def add_update_triton(update: Update, eps: float, residual: Tensor, plus_one: bool = False) -> None:
    _launch(update, None, eps, residual, plus_one, Target(residual))


def rms_norm(
    x: Tensor | Update,
    weight: Tensor,
    eps: float,
    residual: Tensor | None = None,
    plus_one: bool = False,
) -> Tensor:
    """Normalise the rows of `x`, or add `x` to `residual` in place and normalise that.

    As in transformers, a row is normalised in fp32 and rounded before the weight is applied. With
    `plus_one` the gain is 1 + weight, and is applied in fp32 before the rounding.
    """
    return kernel_or_twin(rms_norm_triton, rms_norm_torch, weight)(
        x, weight, eps, residual, plus_one
    )


def rms_norm_torch(
    x: Tensor | Update,
    weight: Tensor,
    eps: float,
    residual: Tensor | None = None,
    plus_one: bool = False,
) -> Tensor:
    if residual is not None:
        add_update_torch(_as_update(x), eps, residual, plus_one)
    rows = _as_update(x).rows if residual is None else residual
    if plus_one:
        return torch.rms_norm(rows.float(), weight.shape, 1 + weight.float(), eps).to(rows.dtype)
    return torch.rms_norm(rows, weight.shape, None, eps).mul_(weight)


def rms_norm_triton(
    x: Tensor | Update,
    weight: Tensor,
    eps: float,
    residual: Tensor | None = None,
    plus_one: bool = False,
) -> Tensor:
    update = _as_update(x)
    out = update.rows.new_empty(update.rows.shape)
    _launch(update, weight, eps, residual, plus_one, Target(out))
    return out


def rms_norm_fp8(
    x: Tensor | Update,
    weight: Tensor,
    eps: float,
    residual: Tensor | None,
    scaling: Fp8Scaling,
    plus_one: bool = False,
) -> Fp8Rows:
    """`rms_norm` and then `scaling.quantize`, in one pass."""
    implementation = kernel_or_twin(rms_norm_fp8_triton, rms_norm_fp8_torch, weight)
    return implementation(x, weight, eps, residual, scaling, plus_one)


def rms_norm_fp8_torch(
    x: Tensor | Update,
    weight: Tensor,
    eps: float,
    residual: Tensor | None,
    scaling: Fp8Scaling,
    plus_one: bool = False,
) -> Fp8Rows:
    return scaling.quantize_torch(rms_norm_torch(x, weight, eps, residual, plus_one))


def rms_norm_fp8_triton(
    x: Tensor | Update,
    weight: Tensor,
    eps: float,
    residual: Tensor | None,
    scaling: Fp8Scaling,
    plus_one: bool = False,
) -> Fp8Rows:
    update = _as_update(x)
    out = scaling.empty(update.rows, len(weight))
    _launch(update, weight, eps, residual, plus_one, scaling.target(out))
    return out


def _launch(
    update: Update,
    weight: Tensor | None,
    eps: float,
    residual: Tensor | None,
    plus_one: bool,
    target: Target,
) -> None:
    x, *pending = update
    tokens, width = x.shape
    residual_stride = 0 if residual is None else residual.stride(0)
    block = max(block_size(width), target.group or 1)
    operands = x, x.stride(0), *pending, residual, residual_stride, weight, *target
    _rms_norm_kernel[(tokens,)](
        *operands, eps, plus_one, width, block, num_warps=row_warps(block), **chained(x.device)
    )


@triton.jit(do_not_specialize=["group_stride"])
def _rms_norm_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    x_gain: tl.tensor,
    scalar: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    limit: tl.tensor,
    group_stride: tl.tensor,
    GROUP: tl.constexpr,
    eps: tl.tensor,
    PLUS_ONE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    link(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    in_row = columns < WIDTH

    if weight is not None:  # loaded first, so that its latency passes during the reduction
        gain = tl.load(weight + columns, in_row)
    row = tl.load(x + token * x_stride + columns, in_row, other=0.0)
    if residual is not None:
        residual_row = residual + token * residual_stride + columns
        before = tl.load(residual_row, in_row, other=0.0)
        if x_gain is not None:
            row = _normalised(
                row, tl.load(x_gain + columns, in_row, other=0.0), eps, PLUS_ONE, WIDTH
            )
        row += before
        if scalar is not None:
            row *= tl.load(scalar)
        tl.store(residual_row, row, in_row)
    if weight is not None:
        gained = _normalised(row, gain, eps, PLUS_ONE, WIDTH)
        store_target(gained, token, columns, out, scales, limit, group_stride, GROUP, WIDTH)


@triton.jit
def _normalised(
    row: tl.tensor, gain: tl.tensor, eps: tl.tensor, PLUS_ONE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    wide = row.to(tl.float32)
    return apply_gain(wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps), gain, PLUS_ONE)


@triton.jit
def apply_gain(unit: tl.tensor, gain: tl.tensor, PLUS_ONE: tl.constexpr) -> tl.tensor:
    """From normalised fp32 values to the gain's dtype, rounded as in `rms_norm`."""
    if PLUS_ONE:
        gained = (unit * (1 + gain.to(tl.float32))).to(gain.dtype)
    else:
        gained = unit.to(gain.dtype) * gain
    return gained
