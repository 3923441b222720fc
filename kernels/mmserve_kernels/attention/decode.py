"""Attention for one new token a sequence, or for a few if it has drafts.

The heads that share keys, of each of an entry's tokens, are the rows of one dot.
When sequences are too few to fill the device, each context is split among several programs.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve_kernels.arrivals import arrival_counts, arrives_last
from mmserve_kernels.attention.batch import AttentionBatch
from mmserve_kernels.attention.shapes import DecodeShape
from mmserve_kernels.attention.softmax import LOG2_E, attend_range, empty_softmax
from mmserve_kernels.chain import chained, link
from mmserve_kernels.device import block_size, device_limits

_MERGE_ELEMENTS = 8192  # the partial results that a program holds in registers at once


def launch_decode(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: AttentionBatch,
    scale: float,
    window: int | None,
    out: Tensor,
    shape: DecodeShape,
) -> Any:
    _, kv_heads, page_size, head_size = keys.shape
    group, device = q.shape[1] // kv_heads, q.device
    rows, limits = group * batch.decode_queries, device_limits(device)
    max_programs = limits.multiprocessors * shape.programs_per_multiprocessor
    programs = min(batch.decodes.shape[0] * kv_heads * shape.max_splits, max_programs)
    scratch = torch.empty(programs * rows * (head_size + 1), dtype=torch.float32, device=device)
    dims = block_size(head_size)
    return _decode_kernel[(programs,)](
        q,
        q.stride(0),
        q.stride(1),
        keys,
        values,
        batch.decodes,
        batch.counts,
        batch.pages,
        out,
        scratch,
        arrival_counts(device, max_programs),
        scale * LOG2_E,
        TOKENS=batch.decode_queries,
        GROUP=group,
        KV_HEADS=kv_heads,
        HEAD_SIZE=head_size,
        PAGE_SIZE=page_size,
        WINDOW=window,
        MAX_SPLITS=shape.max_splits,
        MERGE_ROWS=min(block_size(rows), max(_MERGE_ELEMENTS // (shape.max_splits * dims), 1)),
        BLOCK_QUERIES=shape.queries,
        BLOCK_KEYS=shape.keys,
        BLOCK_DIMS=dims,
        num_warps=shape.warps,
        num_stages=shape.stages,
        **chained(device),
    )


@triton.jit(do_not_specialize_on_alignment=["decodes", "counts", "pages"])
def _decode_kernel(
    q: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    decodes: tl.tensor,
    counts: tl.tensor,
    pages: tl.tensor,
    out: tl.tensor,
    scratch: tl.tensor,
    arrivals: tl.tensor,
    log2_scale: tl.tensor,
    TOKENS: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    MERGE_ROWS: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    link(CHAINED)
    # A context is one KV head of one sequence. Contexts are split only as far as there are
    # programs, so a split task's number always indexes the scratch.
    programs = tl.num_programs(0)
    contexts = tl.load(counts) * KV_HEADS
    splits = tl.minimum(tl.maximum(programs // tl.maximum(contexts, 1), 1), MAX_SPLITS)
    ROWS: tl.constexpr = TOKENS * GROUP
    partials, log_totals = scratch, scratch + programs * (ROWS * HEAD_SIZE)

    for task in tl.range(tl.program_id(0), contexts * splits, programs, disable_licm=True):
        context, split = task % contexts, task // contexts
        entry, kv_head = decodes + context // KV_HEADS * 4, context % KV_HEADS
        token = tl.load(entry).to(tl.int64)
        kv_len, page_start = tl.load(entry + 2), tl.load(entry + 3)
        tokens = 1 if TOKENS == 1 else tl.load(entry + 1)

        visible = kv_len if WINDOW is None else tl.minimum(kv_len, WINDOW + tokens - 1)
        split_len = tl.cdiv(visible, splits * BLOCK_KEYS) * BLOCK_KEYS
        start = kv_len - visible + split * split_len
        if start < kv_len:
            rows = tl.arange(0, BLOCK_QUERIES)
            later, heads = _token_and_head(rows[:, None], TOKENS, GROUP)
            dims = tl.arange(0, BLOCK_DIMS)[None, :]
            exists = (rows[:, None] < tokens * GROUP) & (dims < HEAD_SIZE)
            in_token = (kv_head * GROUP + heads) * head_stride + dims
            weighted, peak, total = attend_range(
                empty_softmax(BLOCK_QUERIES, BLOCK_DIMS),
                tl.load(q + (token + later) * token_stride + in_token, exists, other=0.0),
                kv_len - tokens + later,
                kv_len - tokens + later,
                keys + kv_head * (PAGE_SIZE * HEAD_SIZE),
                values + kv_head * (PAGE_SIZE * HEAD_SIZE),
                pages + page_start,
                start,
                tl.minimum(start + split_len, kv_len),
                log2_scale,
                KV_HEADS,
                HEAD_SIZE,
                PAGE_SIZE,
                BLOCK_KEYS,
                WINDOW=None if TOKENS == 1 else WINDOW,
                MASKED=True,
            )
            if TOKENS > 1:
                total = tl.where(total == 0, 1.0, total)  # a token may see nothing of a split
            attended = weighted * (1 / total)[:, None]

            group_out = out + (token * KV_HEADS + kv_head) * (GROUP * HEAD_SIZE)
            used_splits = tl.cdiv(visible, split_len)
            if used_splits == 1:
                in_group = (later * (KV_HEADS * GROUP) + heads) * HEAD_SIZE + dims
                tl.store(group_out + in_group, attended, exists)
            else:
                first_row = context * splits * ROWS
                own = first_row + split * ROWS + rows
                tl.store(partials + own[:, None] * HEAD_SIZE + dims, attended, exists)
                tl.store(log_totals + own, peak + tl.log2(total), rows < tokens * GROUP)
                if arrives_last(arrivals + context, used_splits):
                    _merge_splits(
                        partials + first_row * HEAD_SIZE,
                        log_totals + first_row,
                        used_splits,
                        tokens * GROUP,
                        group_out,
                        TOKENS,
                        GROUP,
                        KV_HEADS,
                        HEAD_SIZE,
                        MAX_SPLITS,
                        MERGE_ROWS,
                        BLOCK_DIMS,
                    )


@triton.jit
def _token_and_head(rows: tl.tensor, TOKENS: tl.constexpr, GROUP: tl.constexpr) -> tl.tuple:
    token = 0 if TOKENS == 1 else rows // GROUP
    return token, rows - token * GROUP


@triton.jit
def _merge_splits(
    partials: tl.tensor,
    log_totals: tl.tensor,
    used_splits: tl.tensor,
    used_rows: tl.tensor,
    out: tl.tensor,
    TOKENS: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    MERGE_ROWS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
) -> None:
    """Average [splits, rows, HEAD_SIZE] partial results, each by its share of the softmax."""
    splits = tl.arange(0, MAX_SPLITS)[:, None, None]
    dims = tl.arange(0, BLOCK_DIMS)[None, None, :]
    for first_row in range(0, used_rows, MERGE_ROWS):
        own = first_row + tl.arange(0, MERGE_ROWS)[None, :, None]
        rows = splits * (TOKENS * GROUP) + tl.minimum(own, used_rows - 1)
        is_used, in_head = splits < used_splits, dims < HEAD_SIZE
        # Other multiprocessors wrote these, so they are read from L2.
        log_total = tl.load(log_totals + rows, is_used, float("-inf"), cache_modifier=".cg")
        partial = tl.load(
            partials + rows * HEAD_SIZE + dims, is_used & in_head, 0.0, cache_modifier=".cg"
        )
        shares = tl.exp2(log_total - tl.max(log_total, 0, keep_dims=True))
        merged = tl.sum(partial * shares, 0, keep_dims=True) / tl.sum(shares, 0, keep_dims=True)
        later, heads = _token_and_head(own, TOKENS, GROUP)
        in_group = (later * (KV_HEADS * GROUP) + heads) * HEAD_SIZE + dims
        tl.store(out + in_group, merged, (own < used_rows) & in_head)
