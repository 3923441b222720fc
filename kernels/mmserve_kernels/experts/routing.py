"""Which experts each token goes to, and with what weights."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve_kernels.arrivals import arrival_counts, arrives_last
from mmserve_kernels.chain import chained, link
from mmserve_kernels.device import block_size
from mmserve_kernels.experts.shapes import tile_count, tile_rows
from mmserve_kernels.experts.sorting import (
    COUNT_STRIDE,
    SORT_BLOCK,
    sort_block,
    sort_kernel,
    sort_torch,
)
from mmserve_kernels.fallback import kernel_or_twin

MAX_FUSED_ASSIGNMENTS = 1024
"""Up to here the last program to choose experts also sorts, which saves two launches."""


class Routing(NamedTuple):
    ids: Tensor
    """int32 [tokens, active]; -1 throughout a row of padding"""
    weights: Tensor
    """fp32 [tokens, active]"""
    order: Tensor
    """int32 [tiles, rows]: each tile's assignments. Past its size they are undefined."""
    tiles: Tensor
    """int32 [tiles, 2]: each tile's size, and its expert unless that is 0"""

    @classmethod
    def empty(cls, logits: Tensor, active: int) -> "Routing":
        tokens, experts = logits.shape
        tiles, rows = tile_count(tokens * active, experts), tile_rows(tokens * active, experts)
        return cls(
            logits.new_empty(tokens, active, dtype=torch.int32),
            logits.new_empty(tokens, active, dtype=torch.float32),
            logits.new_empty(tiles, rows, dtype=torch.int32),
            logits.new_empty(tiles, 2, dtype=torch.int32),
        )


def route(
    logits: Tensor,
    active: int,
    renormalises: bool,
    slots: Tensor | None = None,
    expert_scales: Tensor | None = None,
) -> Routing:
    """The `active` likeliest experts of each row of logits. Of equals, the first is chosen.

    A row whose slot is negative is padding. A row with a NaN gets real experts and NaN weights.
    """
    implementation = kernel_or_twin(route_triton, route_torch, logits)
    return implementation(logits, active, renormalises, slots, expert_scales)


def route_torch(
    logits: Tensor,
    active: int,
    renormalises: bool,
    slots: Tensor | None = None,
    expert_scales: Tensor | None = None,
) -> Routing:
    routing = Routing.empty(logits, active)
    ranked = logits.softmax(1, dtype=torch.float32).sort(dim=1, descending=True, stable=True)
    ids = routing.ids.copy_(ranked.indices[:, :active])
    weights = routing.weights.copy_(ranked.values[:, :active])
    if renormalises:
        weights /= weights.sum(1, keepdim=True)
    if expert_scales is not None:
        weights *= expert_scales[ids]
    if slots is not None:
        ids.masked_fill_(slots[:, None] < 0, -1)
    sort_torch(ids, routing.order, routing.tiles)
    return routing


def route_triton(
    logits: Tensor,
    active: int,
    renormalises: bool,
    slots: Tensor | None = None,
    expert_scales: Tensor | None = None,
) -> Routing:
    tokens, experts = logits.shape
    routing, assignments = Routing.empty(logits, active), tokens * active
    counts = arrivals = None
    ranks = torch.empty_like(routing.ids)
    if routing.order.shape[1] > 1 and assignments <= MAX_FUSED_ASSIGNMENTS:
        counts = arrival_counts(logits.device, experts * COUNT_STRIDE.value)
        arrivals = arrival_counts(logits.device, 1)
    elif routing.order.shape[1] > 1:
        counts = ranks.new_zeros(experts * COUNT_STRIDE.value)

    sorting = counts, ranks, routing.ids, routing.order, routing.tiles, *routing.order.shape
    sizes = {"EXPERTS": experts, "BLOCK_EXPERTS": max(block_size(experts), 32)}
    # With one warp a token, no reduction passes through shared memory.
    _route_kernel[(tokens,)](
        *(logits, logits.stride(0), slots, expert_scales, routing.weights, arrivals, *sorting),
        ACTIVE=active,
        RENORMALISES=renormalises,
        num_warps=1,
        **chained(logits.device),
        **sizes,
    )
    if counts is not None and arrivals is None:
        sort_kernel[(-(-assignments // SORT_BLOCK.value),)](*sorting, assignments, **sizes)
    return routing


@triton.jit(
    do_not_specialize=["logit_stride", "tile_count", "tile_rows"],
    do_not_specialize_on_alignment=["logits", "slots"],
)
def _route_kernel(
    logits: tl.tensor,
    logit_stride: tl.tensor,
    slots: tl.tensor,
    expert_scales: tl.tensor,
    weights: tl.tensor,
    arrivals: tl.tensor,
    counts: tl.tensor,
    ranks: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    tile_count: tl.tensor,
    tile_rows: tl.tensor,
    ACTIVE: tl.constexpr,
    RENORMALISES: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    link(CHAINED)
    token, experts = tl.program_id(0), tl.arange(0, BLOCK_EXPERTS)
    exists = experts < EXPERTS
    row = tl.load(logits + token.to(tl.int64) * logit_stride + experts, exists, float("-inf"))
    slot = 0 if slots is None else tl.load(slots + token)
    scales = 1.0 if expert_scales is None else tl.load(expert_scales + experts, exists, 0.0)

    wide = row.to(tl.float32)
    odds = tl.exp(wide - tl.max(wide))
    probabilities = odds / tl.sum(odds)
    choices = _choose(probabilities, exists, ACTIVE)
    is_chosen, assignments = choices >= 0, token * ACTIVE + choices
    if RENORMALISES:
        probabilities /= tl.sum(tl.where(is_chosen, probabilities, 0.0))
    tl.store(weights + assignments, probabilities * scales, is_chosen)
    targets = tl.where(slot >= 0, experts, -1)
    tl.store(ids + assignments, targets, is_chosen)

    if counts is None:  # each assignment is a tile
        tl.store(order + assignments, assignments, is_chosen)
        tl.store(tiles + 2 * assignments, (targets >= 0).to(tl.int32), is_chosen)
        tl.store(tiles + 2 * assignments + 1, targets, is_chosen)
    else:
        counters, is_counted = counts + experts * COUNT_STRIDE, is_chosen & (targets >= 0)
        rank = tl.atomic_add(counters, 1, is_counted, sem="relaxed")
        tl.store(ranks + assignments, rank, is_counted)
        if arrivals is not None:  # noqa: SIM102 (this one is decided when compiling)
            if arrives_last(arrivals, tl.num_programs(0)):
                totals = tl.load(counters, exists, 0, cache_modifier=".cg")
                total = tl.num_programs(0) * ACTIVE
                for start in range(0, total, SORT_BLOCK):
                    sort_block(
                        start, totals, ranks, ids, order, tiles, tile_count, tile_rows, total
                    )
                tl.store(counters, 0, exists)


@triton.jit
def _choose(probabilities: tl.tensor, exists: tl.tensor, ACTIVE: tl.constexpr) -> tl.tensor:
    """For each expert, which choice it is, or -1.

    Probabilities are compared by their bits, which keeps their order and gives NaN one too.
    """
    experts = tl.arange(0, probabilities.shape[0])
    keys = tl.where(exists, probabilities.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    choices = tl.full(probabilities.shape, -1, tl.int32)
    for choice in tl.static_range(ACTIVE):
        is_best = experts == tl.min(tl.where(keys == tl.max(keys), experts, experts.shape[0]))
        keys, choices = tl.where(is_best, -1, keys), tl.where(is_best, choice, choices)
    return choices
