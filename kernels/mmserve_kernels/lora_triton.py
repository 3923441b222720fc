"""LoRA in Triton, as two launches: x to its few values under A, and those back out under B.

A program takes a block of neighbouring rows, and goes through the slots that occur in it. In a
prompt that is one slot. Among decodes, which are a step's first rows, it is many, so there each
slot gets a lane of programs of its own.

The first launch cuts the inputs into parts so that even one row spreads over the device. The last
program to finish adds those parts in a fixed order, so results repeat exactly.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve_kernels.arrivals import arrival_counts, arrives_last
from mmserve_kernels.device import block_size

_ROWS = tl.constexpr(64)
_RANKS = tl.constexpr(16)
_LANE_BLOCKS = tl.constexpr(4)
_LEAST_COUNTS = 1 << 16  # so that nearly all launches share one array
_SPLITS = 8
_INPUT_BYTES = 256
_STAGES = 4
_COLUMNS = 128


def scratch_bytes(rows: int, parts: int, max_rank: int) -> int:
    return 4 * (_SPLITS + 1) * rows * parts * triton.cdiv(max_rank, _RANKS.value) * _RANKS.value


def add_low_rank_triton(
    x: Tensor,
    y: Tensor,
    widths: tuple[int, ...],
    pool: Tensor,
    table: Tensor,
    slots: Tensor,
    max_rank: int,
) -> None:
    (rows, inputs), rank_blocks = x.shape, triton.cdiv(max_rank, _RANKS.value)
    blocks = triton.cdiv(rows, _ROWS.value)
    programs = blocks + min(blocks, _LANE_BLOCKS.value) * (len(pool) - 1)
    low = x.new_empty(len(widths) * rank_blocks, rows, _RANKS.value)
    partials = x.new_empty(_SPLITS, *low.shape, dtype=torch.float32)
    counts = arrival_counts(x.device, max(block_size(len(low) * programs), _LEAST_COUNTS))
    routes = (pool, pool.stride(0), table, len(pool) + 1, slots, rows // len(slots))
    shared = (low, *routes, rows, rank_blocks, inputs)
    _shrink[_SPLITS * len(low), programs](
        x, partials, counts, *shared, _SPLITS, _INPUT_BYTES // x.itemsize, num_stages=_STAGES
    )
    tiles = sum(triton.cdiv(width, _COLUMNS) for width in widths)
    _expand[tiles, programs](y, *shared, y.shape[1], widths[0], widths[-1], _COLUMNS, num_stages=1)


_kernel = triton.jit(
    do_not_specialize=["table_slots", "rows_per_entry", "row_count", "rank_blocks"],
    do_not_specialize_on_alignment=["table", "slots"],
)


@_kernel
def _shrink(
    x: tl.tensor,
    partials: tl.tensor,  # fp32 [parts, rank_blocks, SPLITS, row_count, _RANKS]
    counts: tl.tensor,
    low: tl.tensor,  # [parts, rank_blocks, row_count, _RANKS], scaled
    pool: tl.tensor,
    slot_stride: tl.tensor,
    table: tl.tensor,
    table_slots: tl.tensor,
    slots: tl.tensor,
    rows_per_entry: tl.tensor,
    row_count: tl.tensor,
    rank_blocks: tl.tensor,
    inputs: tl.tensor,
    SPLITS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> None:
    split, block = tl.program_id(0) % SPLITS, tl.program_id(0) // SPLITS
    part, first_rank = block // rank_blocks, block % rank_blocks * _RANKS
    ranks = first_rank + tl.arange(0, _RANKS)
    share = tl.cdiv(inputs, SPLITS * BLOCK_INPUTS) * BLOCK_INPUTS
    rows, row_slots, first, end, step = _lane(slots, rows_per_entry, row_count, table_slots)
    if first < end:
        entries = table + part * table_slots * 3
        scales = tl.load(entries + row_slots * 3 + 2).to(tl.float32, bitcast=True)
        has_rank = tl.load(entries + row_slots * 3 + 1) > first_rank
        is_done = (row_slots >= first) & ((row_slots - first) % step == 0) & has_rank

        for slot in range(first, end, step):
            offset, rank = tl.load(entries + slot * 3), tl.load(entries + slot * 3 + 1)
            is_own = row_slots == slot
            if (first_rank < rank) & (tl.max(is_own.to(tl.int32)) > 0):
                a = pool + (slot - 1) * slot_stride.to(tl.int64) + offset // 16 * 16
                total = tl.zeros([_ROWS, _RANKS], tl.float32)
                for start in range(0, share, BLOCK_INPUTS):
                    columns = (split * share + start + tl.arange(0, BLOCK_INPUTS))[None, :]
                    inside = columns < inputs
                    xs = tl.load(
                        x + rows[:, None] * inputs + columns, is_own[:, None] & inside, 0.0
                    )
                    used = (ranks < rank)[:, None] & inside
                    weights = tl.load(a + ranks[:, None] * inputs + columns, used, 0.0)
                    total = tl.dot(xs, tl.trans(weights), total, input_precision="ieee")
                own = _low_rows(partials, tl.program_id(0), rows, row_count)
                tl.store(own, total, is_own[:, None])

        if arrives_last(counts + block * tl.num_programs(1) + tl.program_id(1), SPLITS):
            merged = tl.zeros([_ROWS, _RANKS], tl.float32)
            for other in tl.static_range(SPLITS):
                # Other multiprocessors wrote these, so they are read from L2.
                partial = _low_rows(partials, block * SPLITS + other, rows, row_count)
                merged += tl.load(partial, is_done[:, None], 0.0, cache_modifier=".cg")
            scaled = merged * scales[:, None]
            tl.store(_low_rows(low, block, rows, row_count), scaled, is_done[:, None])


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
    rows, row_slots, first, end, step = _lane(slots, rows_per_entry, row_count, table_slots)

    for slot in range(first, end, step):
        entry = table + (part * table_slots + slot) * 3
        offset, rank, is_own = tl.load(entry), tl.load(entry + 1), row_slots == slot
        if (rank > 0) & (tl.max(is_own.to(tl.int32)) > 0):
            b = pool + (slot - 1) * slot_stride.to(tl.int64) + offset // 16 * 16 + rank * inputs
            out = y + rows[:, None] * outputs + columns
            written = is_own[:, None] & (columns < width)
            before = tl.load(out, written)
            total = tl.zeros([_ROWS, COLUMNS], tl.float32)
            for first_rank in range(0, rank, _RANKS):
                ranks = first_rank + tl.arange(0, _RANKS)[:, None]
                used = (ranks < rank) & (columns < width)
                weights = tl.load(b + ranks * width + columns, used, 0.0)
                own = _low_rows(low, part * rank_blocks + first_rank // _RANKS, rows, row_count)
                lows = tl.load(own, is_own[:, None], 0.0)
                total = tl.dot(lows, weights, total, input_precision="ieee")
            tl.store(out, before.to(tl.float32) + total, written)


@triton.jit
def _lane(
    slots: tl.tensor, rows_per_entry: tl.tensor, row_count: tl.tensor, table_slots: tl.tensor
) -> tl.tuple:
    """This program's rows, their slots, and the range of slots that its lane may have."""
    lanes, program = table_slots - 1, tl.program_id(1)
    has_lanes = program < _LANE_BLOCKS * lanes
    block = tl.where(has_lanes, program // lanes, program - _LANE_BLOCKS * (lanes - 1))
    lane, step = tl.where(has_lanes, program % lanes, 0), tl.where(has_lanes, lanes, 1)
    rows = block * _ROWS + tl.arange(0, _ROWS)
    row_slots = tl.load(slots + rows // rows_per_entry, rows < row_count, 0)
    lowest = tl.min(tl.where(row_slots > 0, row_slots, table_slots))
    return rows.to(tl.int64), row_slots, lowest + lane, tl.max(row_slots) + 1, step


@triton.jit
def _low_rows(low: tl.tensor, task: tl.tensor, rows: tl.tensor, row_count: tl.tensor) -> tl.tensor:
    return low + (task * row_count + rows[:, None]) * _RANKS + tl.arange(0, _RANKS)[None, :]
