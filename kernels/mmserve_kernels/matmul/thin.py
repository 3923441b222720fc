"""Products of a few rows with 16-bit weights, which take as long as the weights take to read.

A library's kernel reads them as fast, but the memory then idles during the small kernels between
two products. This one starts during those, and has its first weights fetched meanwhile.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mmserve_kernels.chain import start_next, wait
from mmserve_kernels.device import device_limits
from mmserve_kernels.fallback import uses_twins
from mmserve_kernels.matmul.shapes import MatmulShape
from mmserve_kernels.matmul.tiles import launch_tiles, store_tile

# By the most rows that each serves. The times are an H100's for a whole layer of Qwen3-VL-8B.
THIN_SHAPES = {
    8: MatmulShape(8, 32, 4, 4, 1, 1),  # 152 µs at one row, and 164 with cuBLAS
    32: MatmulShape(32, 64, 4, 6, 1, 4),  # 196 and 206
    64: MatmulShape(64, 64, 4, 6, 1, 4),  # 239 and 244
}
# A multiprocessor's reads pause between two wide tiles, whereas three narrow ones cover for each
# other. That saves about 5% where wide ones take two or three waves. At one or six it is slower.
_NARROW, _NARROW_WAVES = MatmulShape(8, 16, 4, 4, 3, 1), (2, 3)
_BYTES_AHEAD = 8 << 20  # about what the memory delivers to a full device between two products


def thin_shape(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> MatmulShape | None:
    """None if the product is for the library, as are those of twins, which must need no kernel."""
    if not (limits := device_limits(x.device)).is_like_hopper or uses_twins():
        return None
    shape = next((shape for most, shape in THIN_SHAPES.items() if 0 < len(x) <= most), None)
    if not (shape and _suits_kernel(x, weight, bias)):
        return None
    waves = -(-len(weight) // (shape.outputs * limits.multiprocessors))
    return _NARROW if shape.rows == _NARROW.rows and waves in _NARROW_WAVES else shape


def _suits_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """It is told no stride but that of the rows of `x`, and would not notice a mismatch."""
    if x.itemsize != 2 or x.dtype != weight.dtype or x.shape[1:] != weight.shape[1:]:
        return False
    if bias is not None and (bias.shape != weight.shape[:1] or not bias.is_contiguous()):
        return False
    is_aligned = x.shape[1] % 16 == 0 and weight.data_ptr() % 16 == 0  # or the prefetch faults
    return is_aligned and x.stride(1) == 1 and weight.is_contiguous()


def launch_thin(
    x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, shape: MatmulShape
) -> Any:
    # A tile that is too small to share out stays whole in each warp, for a slice of the inputs.
    slices = shape.warps if shape.max_splits == 1 else 1
    resident = device_limits(x.device).multiprocessors * shape.programs_per_multiprocessor
    operands = x, x.stride(0), weight, _BYTES_AHEAD, resident
    constants = {"SLICES": slices, "THREADS": 32 * shape.warps}
    return launch_tiles(_thin_kernel, shape, weight.shape[1], bias, out, *operands, **constants)


@triton.jit(do_not_specialize=["row_count", "split_blocks", "ahead", "resident"])
def _thin_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    ahead: tl.tensor,
    resident: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    row_count: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    split_blocks: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    SLICES: tl.constexpr,
    THREADS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    first_column = tl.program_id(1) * BLOCK_OUTPUTS
    start = tl.program_id(2) * split_blocks * BLOCK_INPUTS
    end = tl.minimum(start + split_blocks * BLOCK_INPUTS, inputs)
    weight += first_column.to(tl.int64) * inputs
    if CHAINED:  # each program that starts at once fetches its part, a piece to a thread
        PIECES: tl.constexpr = THREADS // BLOCK_OUTPUTS
        piece = tl.minimum(ahead // (2 * BLOCK_OUTPUTS * resident), end - start) // PIECES // 8 * 8
        if (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1) < resident) & (piece > 0):
            threads = tl.arange(0, THREADS)
            own = tl.minimum(threads % BLOCK_OUTPUTS, outputs - first_column - 1)
            _prefetch(weight + own * inputs + start + threads // BLOCK_OUTPUTS * piece, 2 * piece)
    wait(CHAINED)

    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[None, :]
    columns = tl.arange(0, BLOCK_OUTPUTS)[:, None]
    has_row, has_column = rows < row_count, columns < outputs - first_column
    steps = tl.arange(0, BLOCK_INPUTS)
    if SLICES == 1:
        start_next(CHAINED)
        tile = tl.zeros([BLOCK_OUTPUTS, BLOCK_ROWS], tl.float32)
        for at in range(start, end, BLOCK_INPUTS):
            along = tl.multiple_of(at, BLOCK_INPUTS) + steps
            weights = tl.load(
                weight + columns * inputs + along[None, :], has_column & (along[None, :] < end), 0.0
            )
            values = tl.load(
                x + rows * x_stride + along[:, None], has_row & (along[:, None] < end), 0.0
            )
            tile = tl.dot(weights, values, tile)
    else:
        sliced = tl.arange(0, SLICES)[:, None] * BLOCK_INPUTS + steps[None, :]
        tiles = tl.zeros([SLICES, BLOCK_OUTPUTS, BLOCK_ROWS], tl.float32)
        for at in range(start, end, SLICES * BLOCK_INPUTS):
            along = tl.multiple_of(at, BLOCK_INPUTS) + sliced
            across, down = along[:, None, :], along[:, :, None]
            weights = tl.load(
                weight + (columns * inputs)[None] + across, has_column[None] & (across < end), 0.0
            )
            values = tl.load(x + (rows * x_stride)[None] + down, has_row[None] & (down < end), 0.0)
            tiles = tl.dot(weights, values, tiles)
        tile = tl.sum(tiles, 0)
        start_next(CHAINED)
    store_tile(tile, bias, out, out_stride, partials, arrivals, row_count, outputs, MAX_SPLITS)


@triton.jit
def _prefetch(starts: tl.tensor, size: tl.tensor) -> None:
    """Into L2. Both are multiples of 16 bytes."""
    instruction: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(
        instruction, "=r,l,r", [starts.to(tl.int64), size], tl.int32, is_pure=False, pack=1
    )
