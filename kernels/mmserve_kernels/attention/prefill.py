"""Attention for tiles of queries: one head of one block of queries at a time."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mmserve_kernels.attention.batch import AttentionBatch
from mmserve_kernels.attention.shapes import QUERY_TILE, PrefillShape
from mmserve_kernels.attention.softmax import LOG2_E, attend_range, empty_softmax, has_overflowed
from mmserve_kernels.device import block_size, device_limits


def launch_prefill(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: AttentionBatch,
    scale: float,
    window: int | None,
    out: Tensor,
    shape: PrefillShape,
) -> Any:
    _, kv_heads, page_size, head_size = keys.shape
    query_heads = q.shape[1]
    limits = device_limits(q.device)
    blocks_per_tile = QUERY_TILE // shape.queries
    programs = min(
        batch.tiles.shape[0] * blocks_per_tile * query_heads,
        limits.multiprocessors * shape.programs_per_multiprocessor,
    )
    return _prefill_kernel[(programs,)](
        q,
        q.stride(0),
        q.stride(1),
        keys,
        values,
        batch.tiles,
        batch.counts,
        batch.pages,
        batch.ahead,
        out,
        scale * LOG2_E,
        QUERY_HEADS=query_heads,
        KV_HEADS=kv_heads,
        HEAD_SIZE=head_size,
        PAGE_SIZE=page_size,
        WINDOW=window,
        BLOCKS_PER_TILE=blocks_per_tile,
        BLOCK_QUERIES=shape.queries,
        BLOCK_KEYS=shape.keys,
        BLOCK_DIMS=block_size(head_size),
        FREEZES=shape.freezes,
        num_warps=shape.warps,
        num_stages=shape.stages,
    )


@triton.jit(do_not_specialize_on_alignment=["tiles", "counts", "pages", "ahead"])
def _prefill_kernel(
    q: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tiles: tl.tensor,
    counts: tl.tensor,
    pages: tl.tensor,
    ahead: tl.tensor,
    out: tl.tensor,
    log2_scale: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCKS_PER_TILE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
    FREEZES: tl.constexpr,
) -> None:
    tasks = tl.load(counts + 1) * (BLOCKS_PER_TILE * QUERY_HEADS)
    # Hoisting the address arithmetic out of this loop would only hold registers.
    for task in tl.range(tl.program_id(0), tasks, tl.num_programs(0), disable_licm=True):
        # Heads vary fastest, so that those which share keys run together and meet in L2.
        head, block = task % QUERY_HEADS, task // QUERY_HEADS
        entry = tiles + block // BLOCKS_PER_TILE * 4
        query_start, query_len = tl.load(entry), tl.load(entry + 1)
        kv_len, page_start = tl.load(entry + 2), tl.load(entry + 3)
        skipped = block % BLOCKS_PER_TILE * BLOCK_QUERIES
        if skipped < query_len:
            rows = tl.arange(0, BLOCK_QUERIES)[:, None]
            dims = tl.arange(0, BLOCK_DIMS)[None, :]
            tokens = (query_start + skipped).to(tl.int64) + rows
            exists = (rows < query_len - skipped) & (dims < HEAD_SIZE)
            queries = tl.load(q + tokens * token_stride + head * head_stride + dims, exists, 0.0)

            first = kv_len - query_len + skipped
            end = tl.minimum(first + BLOCK_QUERIES, kv_len)
            later, seen_end = 0, end
            if ahead is not None:
                is_query = rows < query_len - skipped
                later = tl.load(ahead + tokens, is_query, 0)
                seen_end = tl.max(tl.where(is_query, first + rows + later, 0)) + 1
            bounds = _key_ranges(first, end, seen_end, WINDOW, BLOCK_KEYS)
            in_page = head // (QUERY_HEADS // KV_HEADS) * (PAGE_SIZE * HEAD_SIZE)
            cache = keys + in_page, values + in_page, pages + page_start
            work = queries, first + rows, first + rows + later, cache, bounds, log2_scale
            softmax = _attend_ranges(
                work, KV_HEADS, HEAD_SIZE, PAGE_SIZE, BLOCK_KEYS, WINDOW, FREEZES
            )
            if FREEZES:  # noqa: SIM102 (this one is decided when compiling)
                if has_overflowed(softmax[2]):
                    softmax = _attend_ranges(
                        work, KV_HEADS, HEAD_SIZE, PAGE_SIZE, BLOCK_KEYS, WINDOW, False
                    )
            weighted, _, total = softmax
            attended = weighted * (1 / total)[:, None]
            tl.store(out + (tokens * QUERY_HEADS + head) * HEAD_SIZE + dims, attended, exists)


@triton.jit
def _attend_ranges(
    work: tl.tuple,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    FREEZES: tl.constexpr,
) -> tl.tuple:
    """The diagonal goes first: each query sees itself there, and so has a peak to freeze.

    The blocks with a frozen peak go last, since a later rise would hide that they overflowed.
    """
    queries, positions, last_seen, cache, bounds, log2_scale = work
    softmax = empty_softmax(queries.shape[0], queries.shape[1])
    ORDER: tl.constexpr = (2, 1) if WINDOW is None else (2, 0, 1)
    for turn in tl.static_range(len(ORDER)):
        softmax = attend_range(
            softmax,
            queries,
            positions,
            last_seen,
            cache[0],
            cache[1],
            cache[2],
            bounds[ORDER[turn]],
            bounds[ORDER[turn] + 1],
            log2_scale,
            KV_HEADS,
            HEAD_SIZE,
            PAGE_SIZE,
            BLOCK_KEYS,
            WINDOW,
            MASKED=ORDER[turn] != 1,
            FROZEN=FREEZES and ORDER[turn] == 1,
        )
    return softmax


@triton.jit
def _key_ranges(
    first: tl.tensor,
    end: tl.tensor,
    seen_end: tl.tensor,
    WINDOW: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tl.tuple:
    """Cut what the queries at [first, end) see into three ranges, and return their four bounds.

    They are the window's trailing edge, the whole blocks that every query sees, and the diagonal,
    which goes on to `seen_end`.
    """
    start = tl.zeros_like(first)
    common = start
    if WINDOW is not None:
        start = tl.maximum(first + 1 - WINDOW, 0)
        edge = tl.maximum(end - WINDOW, 0) - start
        common = tl.minimum(start + tl.cdiv(edge, BLOCK_KEYS) * BLOCK_KEYS, seen_end)
    diagonal = common + tl.maximum(first - common, 0) // BLOCK_KEYS * BLOCK_KEYS
    return start, common, diagonal, seen_end
