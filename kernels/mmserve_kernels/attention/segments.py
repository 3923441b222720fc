"""Attention within runs of rows of any length: a tower's whole images, or windows of them.

No length is compiled in, so an image of a new size never waits for a compiler. A run reads nothing
of another, so a NaN stays in its image.
"""

from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from mmserve_kernels.attention.softmax import LOG2_E, has_overflowed, raise_peak
from mmserve_kernels.clipped.bounds import clip, clip_torch
from mmserve_kernels.device import (
    SMALLEST_DOT,
    block_size,
    device_limits,
)
from mmserve_kernels.fallback import kernel_or_twin, launch_first
from mmserve_kernels.transfer import to_device

QUERY_TILE = 128


class Segments(NamedTuple):
    lengths: list[int]
    tiles: Tensor
    """int32 [tiles, 3]: each tile's first query, and the start and end of its run."""

    @classmethod
    def of(cls, lengths: NDArray[np.int64], device: torch.device) -> "Segments":
        counts, ends = -(-lengths // QUERY_TILE), lengths.cumsum()
        run = np.repeat(np.arange(len(lengths)), counts)
        starts = (ends - lengths)[run]
        firsts = starts + QUERY_TILE * (np.arange(len(run)) - (counts.cumsum() - counts)[run])
        tiles = np.stack([firsts, starts, ends[run]], axis=1, dtype=np.int32, casting="unsafe")
        return cls(lengths.tolist(), to_device(torch.from_numpy(tiles), device))


class SegmentShape(NamedTuple):
    queries: int  # divides QUERY_TILE
    keys: int
    warps: int
    stages: int
    registers: int | None = None
    freezes: bool = False  # see `has_overflowed`


# By the size of a head. On an H100, for six images of 3,072 patches:
_FREEZING = {
    64: SegmentShape(128, 64, 8, 3, 128, freezes=True),  # 542 TFLOP/s, not 479
    72: SegmentShape(128, 32, 4, 4, 168, freezes=True),  # 433, not 370
}


def segment_attention(
    qkv: Tensor, segments: Segments, scale: float | None = None, bounds: Tensor | None = None
) -> Tensor:
    """From a contiguous [tokens, 3, heads, head_size] to [tokens, heads * head_size], clipped."""
    implementation = kernel_or_twin(segment_attention_triton, segment_attention_torch, qkv)
    return implementation(qkv, segments, scale, bounds)


def segment_attention_torch(
    qkv: Tensor, segments: Segments, scale: float | None = None, bounds: Tensor | None = None
) -> Tensor:
    attended, start = [], 0
    for length, equal in groupby(segments.lengths):
        end = start + length * len(list(equal))
        q, k, v = qkv[start:end].unflatten(0, (-1, length)).permute(2, 0, 3, 1, 4)
        heads = scaled_dot_product_attention(q, k, v, scale=scale)
        attended.append(heads.transpose(1, 2).flatten(0, 1))
        start = end
    return clip_torch(torch.cat(attended).flatten(1), bounds)


def segment_attention_triton(
    qkv: Tensor, segments: Segments, scale: float | None = None, bounds: Tensor | None = None
) -> Tensor:
    tokens, _, heads, head_size = qkv.shape
    out = qkv.new_empty(tokens, heads * head_size)
    limits = device_limits(qkv.device)
    shapes = _shapes(head_size, qkv.itemsize, limits.shared_memory)
    if qkv.dtype == torch.bfloat16 and limits.is_like_hopper and head_size in _FREEZING:
        shapes = _FREEZING[head_size], *shapes
    launch = partial(launch_segments, qkv, segments.tiles, out, scale or head_size**-0.5, bounds)
    launch_first("tower attention", shapes, launch, qkv.device)
    return out


def launch_segments(
    qkv: Tensor,
    tiles: Tensor,
    out: Tensor,
    scale: float,
    bounds: Tensor | None,
    shape: SegmentShape,
) -> Any:
    _, _, heads, head_size = qkv.shape
    front, back = _split_head(head_size)
    return _segment_kernel[len(tiles) * (QUERY_TILE // shape.queries), heads](
        qkv,
        tiles,
        out,
        scale * LOG2_E,
        bounds,
        HEADS=heads,
        HEAD_SIZE=head_size,
        FRONT=front,
        BACK=back,
        BLOCKS_PER_TILE=QUERY_TILE // shape.queries,
        BLOCK_QUERIES=shape.queries,
        BLOCK_KEYS=shape.keys,
        FREEZES=shape.freezes,
        num_warps=shape.warps,
        num_stages=shape.stages,
        maxnreg=shape.registers,
    )


def _split_head(head_size: int) -> tuple[int, int]:
    """Blocks are powers of two. Heads of 72 or 80 take 64 + 16, where 128 would waste a third."""
    front = max(block_size(head_size + 1) // 2, SMALLEST_DOT)
    return front, max(block_size(head_size - front), SMALLEST_DOT) if head_size > front else 0


def _shapes(head_size: int, itemsize: int, shared_memory: int) -> tuple[SegmentShape, ...]:
    smallest = SegmentShape(SMALLEST_DOT, SMALLEST_DOT, 4, 1)
    if itemsize == 4:  # IEEE dots run without tensor cores, and hold their operands in registers
        return SegmentShape(32, 32, 4, 2), smallest
    # With 128 registers two programs share a multiprocessor: 390 TFLOP/s on an H100, not 290.
    # Blocks of 128 keys are no faster, and Triton 3.6 compiles them to wrong results there.
    best, row_bytes = SegmentShape(128, 64, 8, 3, 128), sum(_split_head(head_size)) * itemsize
    fits = (best.queries + 2 * best.stages * best.keys) * row_bytes <= shared_memory
    return (best, smallest) if fits else (smallest,)


@triton.jit(do_not_specialize_on_alignment=["tiles"])
def _segment_kernel(
    qkv: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    log2_scale: tl.tensor,
    bounds: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    BLOCKS_PER_TILE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    FREEZES: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = HEADS * HEAD_SIZE
    STRIDE: tl.constexpr = 3 * WIDTH
    tile = tiles + tl.program_id(0) // BLOCKS_PER_TILE * 3
    first = tl.load(tile) + tl.program_id(0) % BLOCKS_PER_TILE * BLOCK_QUERIES
    start, end = tl.load(tile + 1), tl.load(tile + 2)
    if first < end:
        head = tl.program_id(1) * HEAD_SIZE
        rows = tl.arange(0, BLOCK_QUERIES)[:, None]
        has_row = rows < end - first
        queries = qkv + first.to(tl.int64) * STRIDE + head + rows * STRIDE
        # Without a back part, the front stands in for it and is never used.
        front = tl.arange(0, FRONT)[None, :]
        back = FRONT + tl.arange(0, BACK if BACK else FRONT)[None, :]
        q = (
            tl.load(queries + front, has_row & (front < HEAD_SIZE), 0.0),
            tl.load(queries + back, has_row & (back < HEAD_SIZE), 0.0),
        )
        k = qkv + start.to(tl.int64) * STRIDE + WIDTH + head
        run = q, k, end - start, front, back, log2_scale
        softmax = _attend_run(run, WIDTH, HEAD_SIZE, BACK, BLOCK_KEYS, FREEZES)
        if FREEZES:  # noqa: SIM102 (this one is decided when compiling)
            if has_overflowed(softmax[3]):
                softmax = _attend_run(run, WIDTH, HEAD_SIZE, BACK, BLOCK_KEYS, False)

        sum_front, sum_back, _peak, total = softmax
        results = out + first.to(tl.int64) * WIDTH + head + rows * WIDTH
        share = (1 / total)[:, None]
        tl.store(results + front, clip(sum_front * share, bounds, 0), has_row & (front < HEAD_SIZE))
        if BACK:
            tl.store(
                results + back, clip(sum_back * share, bounds, 0), has_row & (back < HEAD_SIZE)
            )


@triton.jit
def _attend_run(
    run: tl.tuple,
    WIDTH: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BACK: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    FREEZES: tl.constexpr,
) -> tl.tuple:
    """The first block is the one that may be short, and it sets the peak that may be frozen."""
    q, k, length, front, back, log2_scale = run
    softmax = (
        tl.zeros(q[0].shape, tl.float32),
        tl.zeros(q[1].shape, tl.float32),
        tl.full([q[0].shape[0]], -1e30, tl.float32),
        tl.zeros([q[0].shape[0]], tl.float32),
    )
    offsets, count = tl.arange(0, BLOCK_KEYS)[:, None] * (3 * WIDTH), (length - 1) % BLOCK_KEYS + 1
    softmax = _attend(
        softmax, q, k + offsets, front, back, count, log2_scale, WIDTH, HEAD_SIZE, BACK, False
    )
    k += count * (3 * WIDTH)
    for _ in range(0, (length - 1) // BLOCK_KEYS):
        softmax = _attend(
            softmax, q, k + offsets, front, back, None, log2_scale, WIDTH, HEAD_SIZE, BACK, FREEZES
        )
        k += BLOCK_KEYS * 3 * WIDTH
    return softmax


@triton.jit
def _attend(
    softmax: tl.tuple,
    q: tl.tuple,
    k: tl.tensor,
    front: tl.tensor,
    back: tl.tensor,
    count: tl.tensor,
    log2_scale: tl.tensor,
    WIDTH: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BACK: tl.constexpr,
    FROZEN: tl.constexpr,
) -> tl.tuple:
    """Fold in one block of keys, or only the first `count` of them."""
    sum_front, sum_back, peak, total = softmax
    in_front, in_back = front < HEAD_SIZE, back < HEAD_SIZE
    if count is not None:
        exists = tl.arange(0, k.shape[0]) < count
        in_front, in_back = in_front & exists[:, None], in_back & exists[:, None]
    scores = tl.dot(q[0], tl.trans(tl.load(k + front, in_front, 0.0)), input_precision="ieee")
    if BACK:
        k_back = tl.load(k + back, in_back, 0.0)
        scores = tl.dot(q[1], tl.trans(k_back), scores, input_precision="ieee")
    if count is not None:
        scores = tl.where(exists[None, :], scores, float("-inf"))

    if not FROZEN:
        peak, decay = raise_peak(peak, scores, log2_scale)
        sum_front, sum_back, total = (
            sum_front * decay[:, None],
            sum_back * decay[:, None],
            total * decay,
        )
    weights = tl.exp2(scores * log2_scale - peak[:, None])
    total += tl.sum(weights, 1)

    weights = weights.to(q[0].dtype)
    v_front = tl.load(k + WIDTH + front, in_front, 0.0)
    sum_front = tl.dot(weights, v_front, sum_front, input_precision="ieee")
    if BACK:
        v_back = tl.load(k + WIDTH + back, in_back, 0.0)
        sum_back = tl.dot(weights, v_back, sum_back, input_precision="ieee")
    return sum_front, sum_back, peak, total
