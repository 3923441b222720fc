"""A residual addition and the LayerNorm that follows it, in one pass over memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from mmserve_kernels.device import block_size
from mmserve_kernels.fallback import kernel_or_twin


def layer_norm(
    stream: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor, eps: float
) -> Tensor:
    """Add `update` to `stream` in place, and return the sum normalised. Both are contiguous."""
    implementation = kernel_or_twin(layer_norm_triton, layer_norm_torch, stream)
    return implementation(stream, update, weight, bias, eps)


def layer_norm_torch(
    stream: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor, eps: float
) -> Tensor:
    if update is not None:
        stream += update
    return functional.layer_norm(stream, weight.shape, weight, bias, eps)


def layer_norm_triton(
    stream: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor, eps: float
) -> Tensor:
    assert stream.is_contiguous() and (update is None or update.is_contiguous())
    width = len(weight)
    block = block_size(width)
    normalized = torch.empty_like(stream)
    _layer_norm[(stream.numel() // width,)](
        stream,
        update,
        weight,
        bias,
        normalized,
        eps,
        WIDTH=width,
        BLOCK=block,
        num_warps=min(max(block // 256, 1), 8),  # One 16-byte load a thread in half precision.
    )
    return normalized


@triton.jit
def _layer_norm(
    stream: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    normalized: tl.tensor,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    offset = tl.program_id(0).to(tl.int64) * WIDTH + column
    row = tl.load(stream + offset, inside, other=0.0)
    if update is not None:
        addend = tl.load(update + offset, inside, other=0.0)
        # Normalise the sum as it is stored, as separate operations would.
        row = (row.to(tl.float32) + addend.to(tl.float32)).to(row.dtype)
        tl.store(stream + offset, row, inside)

    values = row.to(tl.float32)
    centred = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    unit = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
    gain = tl.load(weight + column, inside).to(tl.float32)
    shift = tl.load(bias + column, inside).to(tl.float32)
    tl.store(normalized + offset, unit * gain + shift, inside)
