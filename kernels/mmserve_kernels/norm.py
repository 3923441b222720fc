"""RMS normalisation, fused with the residual addition that precedes it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve_kernels.device import block_size


def rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
    """Normalise the rows of `x`, or add `x` to `residual` in place and normalise that.

    As in transformers, a row is normalised in fp32 and rounded before the weight is applied.
    """
    return (rms_norm_triton if x.is_cuda else rms_norm_torch)(x, weight, eps, residual)


def rms_norm_torch(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
    rows = x if residual is None else residual.add_(x)
    return torch.rms_norm(rows, weight.shape, None, eps).mul_(weight)


def rms_norm_triton(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None
) -> Tensor:
    tokens, width = x.shape
    out = torch.empty((tokens, width), dtype=x.dtype, device=x.device)
    residual_stride = 0 if residual is None else residual.stride(0)
    block = block_size(width)
    warps = min(max(block // 512, 1), 16)
    _rms_norm_kernel[(tokens,)](
        x, x.stride(0), residual, residual_stride, weight, out, eps, width, block, num_warps=warps
    )
    return out


@triton.jit
def _rms_norm_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    in_row = columns < WIDTH

    # Loaded first, so that its latency passes during the reduction.
    gain = tl.load(weight + columns, in_row)
    row = tl.load(x + token * x_stride + columns, in_row, other=0.0)
    if residual is not None:
        residual_row = residual + token * residual_stride + columns
        row += tl.load(residual_row, in_row, other=0.0)
        tl.store(residual_row, row, in_row)

    wide = row.to(tl.float32)
    normalised = wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)
    tl.store(out + token * WIDTH + columns, normalised.to(row.dtype) * gain, in_row)
