"""LoRA in Triton, as two launches: x to its few values under A, and those back out under B.

A program takes a block of neighbouring rows, and goes through the slots that occur in it. In a
prompt that is one slot. Among decodes it is many, and since the device is then nearly idle, each
slot gets a lane of programs of its own.

The first launch cuts the inputs into parts so that even one row spreads over the device. The second
adds those parts in a fixed order, so results repeat exactly.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS = tl.constexpr(64)
_RANKS = tl.constexpr(16)
_SPLITS = tl.constexpr(8)
_INPUT_BYTES = 256
_COLUMNS = 128
_FEW_ROWS = 256


def scratch_bytes(rows: int, parts: int, max_rank: int) -> int:
    return 4 * _SPLITS.value * rows * parts * triton.cdiv(max_rank, _RANKS.value) * _RANKS.value


def add_low_rank_triton(
    x: Tensor,
    y: Tensor,
    widths: tuple[int, ...],
    pool: Tensor,
    table: Tensor,
    slots: Tensor,
    max_rank: int,
) -> None:
    (rows, inputs), parts = x.shape, len(widths)
    rank_blocks = triton.cdiv(max_rank, _RANKS.value)
    low = x.new_empty(parts * rank_blocks * _SPLITS.value, rows, _RANKS.value, dtype=torch.float32)
    grid = triton.cdiv(rows, _ROWS.value), len(pool) if rows <= _FEW_ROWS else 1
    routes = (pool, pool.stride(0), table, len(pool) + 1, slots, rows // len(slots))
    shared = (low, *routes, rows, rank_blocks, inputs)
    _shrink[len(low), *grid](x, *shared, _INPUT_BYTES // x.itemsize, num_stages=3)
    tiles = sum(triton.cdiv(width, _COLUMNS) for width in widths)
    _expand[tiles, *grid](y, *shared, y.shape[1], widths[0], widths[-1], _COLUMNS, num_stages=1)


_kernel = triton.jit(
    do_not_specialize=["table_slots", "rows_per_entry", "row_count", "rank_blocks"],
    do_not_specialize_on_alignment=["table", "slots"],
)


@_kernel
def _shrink(
    x: tl.tensor,
    low: tl.tensor,  # fp32 [parts, rank_blocks, _SPLITS, row_count, _RANKS]
    pool: tl.tensor,
    slot_stride: tl.tensor,
    table: tl.tensor,
    table_slots: tl.tensor,
    slots: tl.tensor,
    rows_per_entry: tl.tensor,
    row_count: tl.tensor,
    rank_blocks: tl.tensor,
    inputs: tl.tensor,
    BLOCK_INPUTS: tl.constexpr,
) -> None:
    task = tl.program_id(0)
    split, block = task % _SPLITS, task // _SPLITS
    part, first_rank = block // rank_blocks, block % rank_blocks * _RANKS
    ranks = first_rank + tl.arange(0, _RANKS)
    share = tl.cdiv(inputs, _SPLITS * BLOCK_INPUTS) * BLOCK_INPUTS
    rows, row_slots, first, last = _block_of_rows(slots, rows_per_entry, row_count, table_slots)

    for slot in range(first, last + 1, tl.num_programs(2)):
        entry = table + (part * table_slots + slot) * 3
        offset, rank, is_own = tl.load(entry), tl.load(entry + 1), row_slots == slot
        if (first_rank < rank) & (tl.max(is_own.to(tl.int32)) > 0):
            a = pool + (slot - 1) * slot_stride.to(tl.int64) + offset // 16 * 16
            total = tl.zeros([_ROWS, _RANKS], tl.float32)
            for start in range(0, share, BLOCK_INPUTS):
                columns = (split * share + start + tl.arange(0, BLOCK_INPUTS))[None, :]
                inside = columns < inputs
                xs = tl.load(x + rows[:, None] * inputs + columns, is_own[:, None] & inside, 0.0)
                used = (ranks < rank)[:, None] & inside
                weights = tl.load(a + ranks[:, None] * inputs + columns, used, 0.0)
                total = tl.dot(xs, tl.trans(weights), total, input_precision="ieee")
            tl.store(_low_rows(low, task, rows, row_count), total, is_own[:, None])


@_kernel
def _expand(
    y: tl.tensor,
    low: tl.tensor,
    pool: tl.tensor,
    slot_stride: tl.tensor,
    table: tl.tensor,
    table_slots: tl.tensor,
    slots: tl.tensor,
    rows_per_entry: tl.tensor,
    row_count: tl.tensor,
    rank_blocks: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    first_width: tl.tensor,
    later_width: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    later_tile = tl.program_id(0) - tl.cdiv(first_width, COLUMNS)
    is_first, later_tiles = later_tile < 0, tl.cdiv(later_width, COLUMNS)
    part = tl.where(is_first, 0, 1 + later_tile // later_tiles)
    width = tl.where(is_first, first_width, later_width)
    tile = tl.where(is_first, tl.program_id(0), later_tile % later_tiles)
    columns = (tile * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    y += tl.where(is_first, 0, first_width + (part - 1) * later_width)
    rows, row_slots, first, last = _block_of_rows(slots, rows_per_entry, row_count, table_slots)

    for slot in range(first, last + 1, tl.num_programs(2)):
        entry = table + (part * table_slots + slot) * 3
        offset, rank, is_own = tl.load(entry), tl.load(entry + 1), row_slots == slot
        if (rank > 0) & (tl.max(is_own.to(tl.int32)) > 0):
            scale = tl.load(entry + 2).to(tl.float32, bitcast=True)
            b = pool + (slot - 1) * slot_stride.to(tl.int64) + offset // 16 * 16 + rank * inputs
            out, written = (
                y + rows[:, None] * outputs + columns,
                is_own[:, None] & (columns < width),
            )
            before = tl.load(out, written)
            total = tl.zeros([_ROWS, COLUMNS], tl.float32)
            for first_rank in range(0, rank, _RANKS):
                ranks = first_rank + tl.arange(0, _RANKS)[:, None]
                used = (ranks < rank) & (columns < width)
                weights = tl.load(b + ranks * width + columns, used, 0.0)
                task = (part * rank_blocks + first_rank // _RANKS) * _SPLITS
                lows = tl.zeros([_ROWS, _RANKS], tl.float32)
                for split in tl.static_range(_SPLITS):
                    partial = _low_rows(low, task + split, rows, row_count)
                    lows += tl.load(partial, is_own[:, None], 0.0)
                scaled = (lows * scale).to(weights.dtype)
                total = tl.dot(scaled, weights, total, input_precision="ieee")
            tl.store(out, before.to(tl.float32) + total, written)


@triton.jit
def _block_of_rows(
    slots: tl.tensor, rows_per_entry: tl.tensor, row_count: tl.tensor, table_slots: tl.tensor
) -> tl.tuple:
    """This program's rows, their slots, and the first and last slot that its lane may have."""
    rows = tl.program_id(1) * _ROWS + tl.arange(0, _ROWS)
    row_slots = tl.load(slots + rows // rows_per_entry, rows < row_count, 0)
    lowest = tl.min(tl.where(row_slots > 0, row_slots, table_slots))
    return rows.to(tl.int64), row_slots, lowest + tl.program_id(2), tl.max(row_slots)


@triton.jit
def _low_rows(low: tl.tensor, task: tl.tensor, rows: tl.tensor, row_count: tl.tensor) -> tl.tensor:
    return low + (task * row_count + rows[:, None]) * _RANKS + tl.arange(0, _RANKS)[None, :]
