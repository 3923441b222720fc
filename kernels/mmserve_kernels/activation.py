"""The gated activation between an MLP's two projections."""

from typing import Literal

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from mmserve_kernels.chain import chained, link
from mmserve_kernels.device import block_size, row_warps
from mmserve_kernels.fallback import kernel_or_twin
from mmserve_kernels.matmul.fp8_rows import Fp8Rows
from mmserve_kernels.matmul.fp8_scaling import Fp8Scaling, Target, store_target

Activation = Literal["silu", "gelu_tanh"]

_BLOCK, _WARPS = 1024, 4


def gated_activation(gate_up: Tensor, kind: Activation, up: Tensor | None = None) -> Tensor:
    """activation(gate) * up. Unless `up` is given, each row holds the gate and then up."""
    implementation = kernel_or_twin(gated_activation_triton, gated_activation_torch, gate_up)
    return implementation(gate_up, kind, up)


def gated_activation_torch(gate_up: Tensor, kind: Activation, up: Tensor | None = None) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1) if up is None else (gate_up, up)
    activated = F.silu(gate) if kind == "silu" else F.gelu(gate, approximate="tanh")
    return activated.mul_(up)


def gated_activation_triton(gate_up: Tensor, kind: Activation, up: Tensor | None = None) -> Tensor:
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2 if up is None else up.shape[1])
    _launch(gate_up, kind, Target(out), _BLOCK, _WARPS, up)
    return out


def gated_activation_fp8(gate_up: Tensor, kind: Activation, scaling: Fp8Scaling) -> Fp8Rows:
    """`gated_activation` and then `scaling.quantize`, in one pass."""
    implementation = kernel_or_twin(
        gated_activation_fp8_triton, gated_activation_fp8_torch, gate_up
    )
    return implementation(gate_up, kind, scaling)


def gated_activation_fp8_torch(gate_up: Tensor, kind: Activation, scaling: Fp8Scaling) -> Fp8Rows:
    return scaling.quantize_torch(gated_activation_torch(gate_up, kind))


def gated_activation_fp8_triton(gate_up: Tensor, kind: Activation, scaling: Fp8Scaling) -> Fp8Rows:
    width = gate_up.shape[1] // 2
    out = scaling.empty(gate_up, width)
    # One scale for a row takes a program that holds all of it.
    block = _BLOCK if scaling.group else block_size(width)
    _launch(
        gate_up, kind, scaling.target(out), block, _WARPS if scaling.group else row_warps(block)
    )
    return out


def _launch(
    gate_up: Tensor,
    kind: Activation,
    target: Target,
    block: int,
    warps: int,
    up: Tensor | None = None,
) -> None:
    tokens, width = target.out.shape
    operands = gate_up, gate_up.stride(0), up, 0 if up is None else up.stride(0)
    _gated_activation_kernel[tokens, -(-width // block)](
        *operands, *target, kind, width, block, num_warps=warps, **chained(gate_up.device)
    )


@triton.jit(do_not_specialize=["group_stride"])
def _gated_activation_kernel(
    gate_up: tl.tensor,
    token_stride: tl.tensor,
    ups: tl.tensor,
    up_stride: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    limit: tl.tensor,
    group_stride: tl.tensor,
    GROUP: tl.constexpr,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    link(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_row = columns < WIDTH
    row = gate_up + token * token_stride
    gate = tl.load(row + columns, in_row).to(tl.float32)
    up = tl.load((row + WIDTH if ups is None else ups + token * up_stride) + columns, in_row)

    activated = activate(gate, KIND).to(up.dtype)
    store_target(activated * up, token, columns, out, scales, limit, group_stride, GROUP, WIDTH)


@triton.jit
def activate(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """In fp32. GELU is a sigmoid gate too, since (1 + tanh(z)) / 2 = sigmoid(2z)."""
    logit = x if KIND == "silu" else 2 * 0.7978845608028654 * (x + 0.044715 * x * x * x)
    return x * tl.sigmoid(logit)
