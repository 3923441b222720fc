"""The product of every assignment's row with its expert's matrix, in one launch.

A program multiplies a tile's rows, or some of them, by a block of outputs. Programs of one tile
are neighbours, and so are the tiles of one expert: what they share is read from memory once.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve_kernels.activation import Activation, activate
from mmserve_kernels.chain import chained, link
from mmserve_kernels.device import device_limits
from mmserve_kernels.experts.accumulate import accumulate_groups, accumulate_int4, accumulate_plain
from mmserve_kernels.experts.routing import Routing
from mmserve_kernels.experts.shapes import Format, ProductShape, product_shapes
from mmserve_kernels.experts.weights import ExpertWeights, Fp8Experts, Int4Experts, output_count
from mmserve_kernels.fallback import launch_first
from mmserve_kernels.matmul.fp8_groups import quantize_groups_triton
from mmserve_kernels.matmul.fp8_rows import quantize_rows_triton

Rows = tuple[Tensor, Tensor | None]
"""Values, and their scales if they are FP8."""


def multiply(
    x: Tensor, routing: Routing, weights: ExpertWeights, activation: Activation | None = None
) -> Tensor:
    """A row for each assignment. Those of padding are left undefined.

    With an activation, `x` has a row for each token, and the result is activation(gate) * up.
    Without, it has one for each assignment.
    """
    rows, format = _prepare(x, weights)
    out = x.new_empty(routing.ids.numel(), output_count(weights) // (2 if activation else 1))
    shapes = product_shapes(format, routing.order.shape[1], device_limits(x.device).shared_memory)
    launch_first(
        f"{format} experts",
        shapes,
        lambda shape: launch_product(rows, routing, weights, activation, out, shape),
        x.device,
    )
    return out


def _prepare(x: Tensor, weights: ExpertWeights) -> tuple[Rows, Format]:
    if isinstance(weights, Fp8Experts):
        if weights.block:
            return quantize_groups_triton(x, weights.block), "block_fp8"
        return quantize_rows_triton(x)[:2], "fp8"
    if isinstance(weights, Int4Experts):
        return (x, None), "fp32_int4" if x.dtype == torch.float32 else "int4"
    return (x, None), "fp32" if x.dtype == torch.float32 else "half"


def launch_product(
    rows: Rows,
    routing: Routing,
    weights: ExpertWeights,
    activation: Activation | None,
    out: Tensor,
    shape: ProductShape,
) -> Any:
    (x, x_scales), (tiles, tile_rows) = rows, routing.order.shape
    values, scales, group, has_one_scale = weights, None, None, False
    if isinstance(weights, Int4Experts):
        values, scales, group = *weights, weights.expert(0).group_size
    elif isinstance(weights, Fp8Experts):
        values, scales, group, output_block = weights
        width = shape.outputs // (2 if activation else 1)
        has_one_scale = output_block % width == 0 and out.shape[1] % width == 0
    grid = -(-output_count(weights) // shape.outputs), -(-tile_rows // shape.rows), tiles
    return _product_kernel[grid](
        *(x, x.stride(0), x_scales, values, scales, routing.order, routing.tiles, tile_rows, out),
        ASSIGNMENTS_PER_ROW=routing.ids.shape[1] if activation else 1,
        INPUTS=x.shape[1],
        OUTPUTS=out.shape[1],
        ACTIVATION=activation,
        GROUP=group,
        # With few rows, a vector of scales costs nothing.
        HAS_ONE_SCALE=has_one_scale and shape.rows >= 64,
        BLOCK_ROWS=shape.rows,
        BLOCK_OUTPUTS=shape.outputs,
        BLOCK_INPUTS=shape.inputs,
        STAGES=shape.stages,
        num_warps=shape.warps,
        num_stages=shape.stages,
        **chained(x.device),
    )


@triton.jit(do_not_specialize=["tile_rows"])
def _product_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    x_scales: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    tile_rows: tl.tensor,
    out: tl.tensor,
    ASSIGNMENTS_PER_ROW: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_ONE_SCALE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    STAGES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    link(CHAINED)
    index, first_row = tl.program_id(2), tl.program_id(1) * BLOCK_ROWS
    places = first_row + tl.arange(0, BLOCK_ROWS)
    size, expert = tl.load(tiles + 2 * index), tl.load(tiles + 2 * index + 1).to(tl.int64)
    assignments = tl.load(order + index * tile_rows + places, places < tile_rows, 0)
    if first_row >= size:
        return
    has_row = places < size
    assignments = tl.where(has_row, assignments, 0)
    rows = assignments // ASSIGNMENTS_PER_ROW
    x += rows.to(tl.int64) * x_stride

    # Gate and up alternate in a tile, which puts each pair in one thread's registers.
    PARTS: tl.constexpr = 1 if ACTIVATION is None else 2
    WIDTH: tl.constexpr = BLOCK_OUTPUTS // PARTS
    HEIGHT: tl.constexpr = PARTS * OUTPUTS
    first_column, lanes = tl.program_id(0) * WIDTH, tl.arange(0, BLOCK_OUTPUTS)
    columns = first_column + lanes // PARTS
    if OUTPUTS % WIDTH != 0:
        columns = tl.minimum(columns, OUTPUTS - 1)
    columns += lanes % PARTS * OUTPUTS

    if weights.dtype.element_ty == tl.int32:
        PADDED: tl.constexpr = (INPUTS + 127) // 128 * 128
        weights += expert * (HEIGHT * PADDED // 8)
        scales += expert * (HEIGHT * PADDED // GROUP)
        tile = accumulate_int4(x, has_row, weights, scales, columns, HEIGHT, INPUTS, GROUP)
    elif GROUP is None:
        weights += expert * (HEIGHT * INPUTS) + columns * INPUTS
        tile = accumulate_plain(x, has_row, weights, INPUTS, BLOCK_INPUTS)
        if scales is not None:
            tile *= tl.load(x_scales + rows)[:, None]
            tile *= tl.load(scales + expert * HEIGHT + columns)[None, :]
    else:
        GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
        weights += expert * (HEIGHT * INPUTS) + columns * INPUTS
        scales += expert * (HEIGHT * GROUPS) + (first_column if HAS_ONE_SCALE else 0)
        tile = accumulate_groups(
            x,
            x_scales + rows * GROUPS,
            has_row,
            weights,
            scales,
            None if HAS_ONE_SCALE else columns,
            HEIGHT - OUTPUTS,
            HEIGHT,
            INPUTS,
            GROUP,
            BLOCK_INPUTS,
            STAGES,
        )

    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(tile, [BLOCK_ROWS, WIDTH, 2]))
        tile = activate(gate, ACTIVATION) * up
    outputs = first_column + tl.arange(0, WIDTH)[None, :]
    targets = out + assignments.to(tl.int64)[:, None] * OUTPUTS + outputs
    tl.store(targets, tile, has_row[:, None] & (outputs < OUTPUTS))
