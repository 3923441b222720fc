"""GELU(gate) * up, between an MLP's two projections."""

import triton
import triton.language as tl
from torch import Tensor

from mmserve_kernels.activation import activate, gated_activation_torch
from mmserve_kernels.clipped.bounds import clip, clip_torch
from mmserve_kernels.fallback import kernel_or_twin

_BLOCK = 1024


def clipped_geglu(gate_up: Tensor, before: Tensor | None, after: Tensor | None) -> Tensor:
    """`gate_up` is contiguous. `before` bounds the gate and up, and `after` the result."""
    implementation = kernel_or_twin(clipped_geglu_triton, clipped_geglu_torch, gate_up)
    return implementation(gate_up, before, after)


def clipped_geglu_torch(gate_up: Tensor, before: Tensor | None, after: Tensor | None) -> Tensor:
    gate_up = clip_torch(gate_up.unflatten(1, (2, -1)), before).flatten(1)
    return clip_torch(gated_activation_torch(gate_up, "gelu_tanh"), after)


def clipped_geglu_triton(gate_up: Tensor, before: Tensor | None, after: Tensor | None) -> Tensor:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    _geglu_kernel[tokens, triton.cdiv(width, _BLOCK)](gate_up, before, after, out, width, _BLOCK)
    return out


@triton.jit
def _geglu_kernel(
    gate_up: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, in_row = gate_up + token * (2 * WIDTH) + columns, columns < WIDTH
    gate = clip(tl.load(at, in_row).to(tl.float32), before, 0)
    up = clip(tl.load(at + WIDTH, in_row).to(tl.float32), before, 1)
    gelu = activate(gate, "gelu_tanh")
    tl.store(out + token * WIDTH + columns, clip(gelu * up, after, 0), in_row)
