"""The feed-forward of a mixture of experts: two products, and each token's weighted sum.

Routing sorts each token's choices into tiles of one expert, with room for the worst case, so no
shape depends on the data. A token's experts are added in a fixed order.
"""

from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from mmserve_kernels.activation import Activation
from mmserve_kernels.chain import chained, link
from mmserve_kernels.experts.product import multiply
from mmserve_kernels.experts.routing import MAX_FUSED_ASSIGNMENTS, Routing
from mmserve_kernels.experts.shapes import TILE_ROWS, tile_count, tile_rows
from mmserve_kernels.experts.sorting import COUNT_STRIDE
from mmserve_kernels.experts.twin import apply_experts_torch
from mmserve_kernels.experts.weights import ExpertWeights
from mmserve_kernels.fallback import kernel_or_twin

_BLOCK = 512


def apply_experts(
    x: Tensor,
    routing: Routing,
    gate_up: ExpertWeights,
    down: ExpertWeights,
    activation: Activation,
    shared: Tensor | None = None,
    shared_gate: Tensor | None = None,
) -> Tensor:
    """The weighted sum of each row's experts, plus sigmoid(shared_gate) * shared. Padding gets 0.

    An expert of `gate_up` has the gate's outputs and then up's. Rows may be strided.
    """
    implementation = kernel_or_twin(apply_experts_triton, apply_experts_torch, x)
    return implementation(x, routing, gate_up, down, activation, shared, shared_gate)


def apply_experts_triton(
    x: Tensor,
    routing: Routing,
    gate_up: ExpertWeights,
    down: ExpertWeights,
    activation: Activation,
    shared: Tensor | None = None,
    shared_gate: Tensor | None = None,
) -> Tensor:
    answers = multiply(multiply(x, routing, gate_up, activation), routing, down)
    return combine(answers, routing, shared, shared_gate)


def combine(
    answers: Tensor, routing: Routing, shared: Tensor | None, shared_gate: Tensor | None
) -> Tensor:
    """Sums in the order of a token's choices, so the result never varies."""
    (tokens, active), hidden = routing.ids.shape, answers.shape[1]
    out = answers.new_empty(tokens, hidden)
    strides = (0 if rows is None else rows.stride(0) for rows in (shared, shared_gate))
    operands = answers, routing.ids, routing.weights, shared, shared_gate, *strides, out
    _combine_kernel[tokens, -(-hidden // _BLOCK)](
        *operands, active, hidden, _BLOCK, num_warps=2, **chained(out.device)
    )
    return out


def scratch_bytes(
    tokens: int, experts: int, active: int, hidden: int, size: int, itemsize: int
) -> int:
    """Bounds what `route` and the kernels hold at once, with the result, in any format."""
    assignments = tokens * active
    tiles = tile_count(assignments, experts) * (tile_rows(assignments, experts) + 2)
    routing = 4 * (3 * assignments + tiles + experts * COUNT_STRIDE.value)
    # An FP8 copy of a product's rows takes under two bytes a number, with its scales.
    inner = assignments * size * (itemsize + 2)
    return routing + inner + (assignments + tokens) * hidden * itemsize


@cache
def variant_tokens(experts: int, active: int) -> tuple[int, ...]:
    """The fewest tokens that launch each variant of `route` and `apply_experts`, ascending."""
    limits = MAX_FUSED_ASSIGNMENTS, *(share * experts for share in TILE_ROWS)
    return tuple(sorted({1, *(int(limit // active) + 1 for limit in limits)}))


@triton.jit(do_not_specialize=["gate_stride"], do_not_specialize_on_alignment=["shared_gate"])
def _combine_kernel(
    answers: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    shared_gate: tl.tensor,
    shared_stride: tl.tensor,
    gate_stride: tl.tensor,
    out: tl.tensor,
    ACTIVE: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    link(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_row = columns < HIDDEN
    is_real = tl.load(ids + token * ACTIVE) >= 0
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(ACTIVE):
        assignment = token * ACTIVE + choice
        answer = tl.load(answers + assignment * HIDDEN + columns, in_row, 0.0)
        total += tl.load(weights + assignment) * answer.to(tl.float32)
    if shared is not None:
        addend = tl.load(shared + token * shared_stride + columns, in_row, 0.0).to(tl.float32)
        if shared_gate is not None:
            addend *= tl.sigmoid(tl.load(shared_gate + token * gate_stride).to(tl.float32))
        total += addend
    # Padding's answers are undefined. Masking their loads would make every token wait for its id.
    tl.store(out + token * HIDDEN + columns, tl.where(is_real, total, 0.0), in_row)
