"""Gated DeltaNet between its projections, for a step that mixes decodes with prefill.

Rows and slots outside the live entries may hold anything, NaN included, and are never read.

A call is not idempotent, since it advances states in place. In a `trial`, where a failure repeats
work, only entries that do not overwrite their source can be trusted.
"""

from functools import partial

from torch import Tensor

from mmserve_kernels.deltanet.batch import BLOCK_TOKENS, StateBatch
from mmserve_kernels.deltanet.conv import launch_conv
from mmserve_kernels.deltanet.decode import launch_decode
from mmserve_kernels.deltanet.finish import launch_finish
from mmserve_kernels.deltanet.operands import DeltaWeights, Scratch, Sizes, States
from mmserve_kernels.deltanet.scan import launch_scan
from mmserve_kernels.deltanet.shapes import (
    CONV_SHAPE,
    FINISH_SHAPE,
    scan_shapes,
    solve_shape,
)
from mmserve_kernels.deltanet.solve import launch_solve
from mmserve_kernels.deltanet.twin import absorb_torch, gated_delta_rule_torch
from mmserve_kernels.device import device_limits
from mmserve_kernels.fallback import kernel_or_twin, launch_first

__all__ = [
    "DeltaWeights",
    "States",
    "absorb",
    "absorb_torch",
    "absorb_triton",
    "gated_delta_rule",
    "gated_delta_rule_torch",
    "gated_delta_rule_triton",
    "scratch_bytes",
]


def gated_delta_rule(
    qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: States, batch: StateBatch, out: Tensor
) -> None:
    """Write the rows of `out` and the slots that belong to a live entry, and leave the others.

    A row of `qkvz` is every head's q, then k, v and the output's gate z. A row of `ba` is every
    value head's b, which sets how much a token writes, and then a, which sets the decay. Their rows
    may be strided. All else is contiguous, and `out` is [tokens, value_heads * value_size].
    """
    if not all(tensor.is_contiguous() for tensor in (weights.conv, *states, out)):
        raise ValueError("the convolution's weight, the states and the output must be contiguous")
    implementation = kernel_or_twin(gated_delta_rule_triton, gated_delta_rule_torch, qkvz)
    implementation(qkvz, ba, weights, states, batch, out)


def gated_delta_rule_triton(
    qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: States, batch: StateBatch, out: Tensor
) -> None:
    sizes, device = Sizes.of(states), qkvz.device
    if batch.runs.shape[0] and batch.blocks.shape[0]:
        scratch = Scratch.empty(qkvz, batch.blocks.shape[0], sizes)
        launch_conv(qkvz, weights, states, batch, scratch, CONV_SHAPE)
        launch_solve(ba, weights, sizes, batch, scratch, solve_shape(sizes, qkvz.dtype))
        scan = partial(launch_scan, states, batch, scratch, out)
        shapes = scan_shapes(sizes, qkvz.dtype, device_limits(device).shared_memory)
        launch_first("DeltaNet's scan", shapes, scan, device)
        launch_finish(qkvz, weights, states, batch, out, FINISH_SHAPE)
    if batch.decodes.shape[0]:
        launch_decode(qkvz, ba, weights, states, batch, out)


def absorb(
    qkv: Tensor, ba: Tensor, weights: DeltaWeights, states: States, batch: StateBatch
) -> None:
    """Write the slots that a batch with drafts left alone, once its lengths are cut to what holds.

    Working through the tokens again takes far less memory than a state for each of them would.
    """
    kernel_or_twin(absorb_triton, absorb_torch, qkv)(qkv, ba, weights, states, batch)


def absorb_triton(
    qkv: Tensor, ba: Tensor, weights: DeltaWeights, states: States, batch: StateBatch
) -> None:
    launch_decode(qkv, ba, weights, states, batch, None)


def scratch_bytes(
    tokens: int,
    blocks: int,
    key_heads: int,
    value_heads: int,
    key_size: int,
    value_size: int,
    itemsize: int,
) -> int:
    """The temporary memory of one call with these capacities. Decodes need none."""
    if not blocks:
        return 0
    mixed = 2 * key_heads * key_size + value_heads * value_size
    matrices = decays = 2 * value_heads * BLOCK_TOKENS
    return tokens * (mixed + matrices) * itemsize + blocks * decays * 4
