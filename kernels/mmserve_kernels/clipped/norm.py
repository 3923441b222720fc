"""The RMS norm that ends one branch, its addition to the stream, and the norm of the next."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve_kernels.clipped.bounds import clip, clip_torch
from mmserve_kernels.device import block_size, row_warps
from mmserve_kernels.fallback import kernel_or_twin


class Exit(NamedTuple):
    """A branch's output, which is clipped and then normalised."""

    update: Tensor
    bounds: Tensor | None
    gain: Tensor


class Entry(NamedTuple):
    """A branch's input is normalised and then clipped."""

    gain: Tensor
    bounds: Tensor | None


def sandwich_norm(stream: Tensor, done: Exit | None, entry: Entry | None, eps: float) -> Tensor:
    """Adds `done` to the contiguous `stream` in place. Returns the entry's input, or the stream."""
    implementation = kernel_or_twin(sandwich_norm_triton, sandwich_norm_torch, stream)
    return implementation(stream, done, entry, eps)


def sandwich_norm_torch(
    stream: Tensor, done: Exit | None, entry: Entry | None, eps: float
) -> Tensor:
    def normalised(x: Tensor, gain: Tensor) -> Tensor:
        return torch.rms_norm(x.float(), gain.shape, gain.float(), eps).to(x.dtype)

    if done:
        stream += normalised(clip_torch(done.update, done.bounds), done.gain)
    return clip_torch(normalised(stream, entry.gain), entry.bounds) if entry else stream


def sandwich_norm_triton(
    stream: Tensor, done: Exit | None, entry: Entry | None, eps: float
) -> Tensor:
    tokens, width = stream.shape
    out, block = torch.empty_like(stream) if entry else stream, block_size(width)
    operands = *(done or (None,) * 3), *(entry or (None,) * 2)
    _sandwich_norm_kernel[(tokens,)](
        stream, *operands, out, eps, width, block, num_warps=row_warps(block)
    )
    return out


@triton.jit
def _sandwich_norm_kernel(
    stream: tl.tensor,
    update: tl.tensor,
    exit_bounds: tl.tensor,
    exit_gain: tl.tensor,
    entry_gain: tl.tensor,
    entry_bounds: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    at, in_row = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    row = tl.load(stream + at, in_row, 0.0)
    if update is not None:
        branch = clip(tl.load(update + at, in_row, 0.0).to(tl.float32), exit_bounds, 0)
        row += _normalised(branch, exit_gain + columns, in_row, eps, WIDTH).to(row.dtype)
        tl.store(stream + at, row, in_row)
    if entry_gain is not None:
        entering = _normalised(row.to(tl.float32), entry_gain + columns, in_row, eps, WIDTH)
        tl.store(out + at, clip(entering, entry_bounds, 0), in_row)


@triton.jit
def _normalised(
    x: tl.tensor, gain: tl.tensor, in_row: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    scale = tl.rsqrt(tl.sum(tl.where(in_row, x * x, 0.0)) / WIDTH + eps)
    return x * scale * tl.load(gain, in_row, 0.0).to(tl.float32)
