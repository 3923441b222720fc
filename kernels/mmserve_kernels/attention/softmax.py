"""The online softmax over a range of paged keys, shared by the prefill and decode kernels."""

import math

import triton
import triton.language as tl

LOG2_E = math.log2(math.e)


@triton.jit
def empty_softmax(QUERIES: tl.constexpr, BLOCK_DIMS: tl.constexpr) -> tl.tuple:
    """Each query's weighted sum of values, highest score and sum of weights, before any key."""
    weighted = tl.zeros([QUERIES, BLOCK_DIMS], tl.float32)
    # Finite, so that a query which sees nothing in its first block never computes inf - inf.
    peak = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    return weighted, peak, total


@triton.jit
def raise_peak(peak: tl.tensor, scores: tl.tensor, log2_scale: tl.tensor) -> tl.tuple:
    """Also returns the factor by which the sums so far decay."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * log2_scale)
    return new_peak, tl.exp2(peak - new_peak)


@triton.jit
def has_overflowed(total: tl.tensor) -> tl.tensor:
    """Whether a frozen peak was too low for any query, whose work must then be done again.

    A softmax is the same whatever is taken from its scores, and the peak only keeps the weights in
    range. bf16 has the range of fp32, so the peak of the first keys nearly always does for all.
    """
    return tl.max(total) > 2.0**64


@triton.jit
def attend_range(
    softmax: tl.tuple,
    q: tl.tensor,
    query_positions: tl.tensor,
    last_seen: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    log2_scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    MASKED: tl.constexpr,
    FROZEN: tl.constexpr = False,
) -> tl.tuple:
    """Fold positions [start, end) into `softmax`. `keys` and `values` point at one KV head.

    Unless MASKED, the range is whole blocks that every query sees. Nothing outside the range is
    read: a weight of zero would not hide a NaN there.
    """
    weighted, peak, total = softmax
    dims = tl.arange(0, q.shape[1])[None, :]
    for block_start in range(start, end, BLOCK_KEYS):
        positions = block_start + tl.arange(0, BLOCK_KEYS)
        # Unsigned division by a power of two is a bare shift.
        page_index = positions.to(tl.uint32) // PAGE_SIZE
        in_page = positions.to(tl.uint32) % PAGE_SIZE
        readable = dims < HEAD_SIZE
        if MASKED:
            page = tl.load(pages + page_index, positions < end, other=0)
            readable = readable & (positions < end)[:, None]
        else:
            page = tl.load(pages + page_index)
        rows = page.to(tl.int64) * (KV_HEADS * PAGE_SIZE) + in_page
        offsets = rows[:, None] * HEAD_SIZE + dims

        k = tl.load(keys + offsets, readable, other=0.0).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if MASKED:
            visible = positions[None, :] <= last_seen
            if WINDOW is not None:
                visible = visible & (positions[None, :] > query_positions - WINDOW)
            scores = tl.where(visible, scores, float("-inf"))

        if not FROZEN:
            peak, decay = raise_peak(peak, scores, log2_scale)
            weighted, total = weighted * decay[:, None], total * decay
        weights = tl.exp2(scores * log2_scale - peak[:, None])
        total += tl.sum(weights, 1)

        v = tl.load(values + offsets, readable, other=0.0).to(q.dtype)
        weighted = tl.dot(weights.to(v.dtype), v, weighted, input_precision="ieee")
    return weighted, peak, total
