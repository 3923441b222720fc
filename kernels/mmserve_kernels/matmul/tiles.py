"""What the products share: how they are cut into tiles, and how a tile is stored.

A tile is computed transposed, as [outputs, rows]. The tensor cores want at least 64 on the left
and take as few as 8 on the right, and only the left operand may come from registers.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve_kernels.arrivals import arrival_counts, arrives_last
from mmserve_kernels.chain import chained
from mmserve_kernels.device import device_limits
from mmserve_kernels.matmul.shapes import BLOCK_INPUTS, MatmulShape

_MAX_SPLIT_TILES = 4096


def launch_tiles(
    kernel: Any,
    shape: MatmulShape,
    inputs: int,
    bias: Tensor | None,
    out: Tensor,
    *operands: Any,
    **constants: Any,
) -> Any:
    """When tiles are too few to fill the device, each one's inputs are split among programs."""
    (rows, outputs), device = out.shape, out.device
    grid = -(-rows // shape.rows), -(-outputs // shape.outputs)
    programs = device_limits(device).multiprocessors * shape.programs_per_multiprocessor
    wanted = min(min(programs, _MAX_SPLIT_TILES) // (grid[0] * grid[1]), shape.max_splits)
    blocks = -(-inputs // BLOCK_INPUTS)
    split_blocks = -(-blocks // max(wanted, 1))
    splits = -(-blocks // split_blocks)
    partials = out.new_empty(splits * out.numel() if splits > 1 else 1, dtype=torch.float32)
    return kernel[(*grid, splits)](
        *operands,
        bias,
        out,
        out.stride(0),
        partials,
        arrival_counts(device, _MAX_SPLIT_TILES),
        rows,
        inputs,
        outputs,
        split_blocks,
        BLOCK_ROWS=shape.rows,
        BLOCK_INPUTS=BLOCK_INPUTS,
        BLOCK_OUTPUTS=shape.outputs,
        MAX_SPLITS=shape.max_splits,
        num_warps=shape.warps,
        num_stages=shape.stages,
        **chained(device),
        **constants,
    )


@triton.jit
def store_tile(
    tile: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    row_count: tl.tensor,
    outputs: tl.tensor,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Store this program's fp32 tile, or its sum with those of the other splits."""
    rows = tl.program_id(0) * tile.shape[1] + tl.arange(0, tile.shape[1])[None, :]
    columns = tl.program_id(1) * tile.shape[0] + tl.arange(0, tile.shape[0])[:, None]
    exists = (rows < row_count) & (columns < outputs)
    targets = out + rows.to(tl.int64) * out_stride + columns
    splits = tl.num_programs(2)
    if bias is not None:
        biased = tl.where(tl.program_id(2) == 0, outputs, 0)  # only the first split adds it
        tile += tl.load(bias + columns, columns < biased, 0.0)
    if MAX_SPLITS == 1 or splits == 1:
        tl.store(targets, tile, exists)
    else:
        first, split_stride = partials + rows * outputs + columns, row_count * outputs
        tl.store(first + tl.program_id(2) * split_stride, tile, exists)
        count = arrivals + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        if arrives_last(count, splits):
            total = tl.zeros_like(tile)
            for split in tl.static_range(MAX_SPLITS):
                # Other multiprocessors wrote these, so they are read from L2.
                is_used = tl.where(split < splits, exists, False)
                total += tl.load(first + split * split_stride, is_used, 0.0, cache_modifier=".cg")
            tl.store(targets, total, exists)
