"""Completes a step's inputs with what the host could not know while the step before was running.

That is how far each stream has come, and so which part of the host's guess is still to come.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve_kernels.drafts import stream
from mmserve_kernels.drafts.stream import MAX_GUESS, MAX_WIDTH, STREAM_WORDS, Streams
from mmserve_kernels.fallback import kernel_or_twin
from mmserve_kernels.sampling.row import OUTPUT_INDEX_WORD, ROW_WORDS


class StepInputs(NamedTuple):
    """Contiguous int32 tensors."""

    sources: Tensor  # [tokens], as `embed` takes them
    positions: Tensor  # [tokens, axes]
    slots: tuple[Tensor, ...]  # [tokens] for each pool of pages
    decodes: tuple[Tensor, ...]  # as in the `AttentionBatch` of each pool
    sampling: Tensor  # [draws, ROW_WORDS]
    heap: Tensor  # pages and guesses


def place(streams: Streams, inputs: StepInputs, page_size: int, decode_queries: int) -> None:
    """Move each stream on by the drafts that it last accepted, and give it its new ones.

    They are what follows its newest token in its guess. Of several occurrences, that is the nearest
    to where the token should be, or the later of two; with none, it is that very place. A guess
    that runs out repeats its end.
    """
    implementation = kernel_or_twin(place_triton, place_torch, inputs.heap)
    implementation(streams, inputs, page_size, decode_queries)


def place_torch(streams: Streams, inputs: StepInputs, page_size: int, decode_queries: int) -> None:
    for own in streams.live():
        shift = int(streams.accepted[own.row]) if own.follows_drafts else 0
        tokens = slice(own.token, own.token + own.width)
        offsets = torch.arange(own.width, device=inputs.heap.device)
        if shift:
            inputs.positions[tokens] += shift
            inputs.sampling[own.draw : own.draw + own.width, OUTPUT_INDEX_WORD] += shift
            for slots, decodes in zip(inputs.slots, inputs.decodes, strict=True):
                entries = decodes[own.attention_entry :][: -(-own.width // decode_queries)]
                entries[:, 2] += shift
                _, queries, kv_len, page_start = entries[0].tolist()
                positions = kv_len - queries + offsets
                pages = inputs.heap[page_start + positions // page_size]
                slots[tokens] = pages * page_size + positions % page_size
        if own.width > 1:
            guess, at = inputs.heap[own.guess_start :][: own.guess_length], 0
            if inputs.sources[own.token] < 0:
                found = (guess == streams.last_tokens[own.row]).nonzero().flatten().tolist()
                at = min(reversed(found), key=lambda at: abs(at - shift - 1), default=shift + 1)
            inputs.sources[tokens][1:] = guess[(at + offsets[1:]).clamp(max=len(guess) - 1)]


def place_triton(streams: Streams, inputs: StepInputs, page_size: int, decode_queries: int) -> None:
    _place_kernel[(len(streams.entries),)](
        *streams,
        *inputs,
        AXES=inputs.positions.shape[1],
        PAGE_SIZE=page_size,
        DECODE_QUERIES=decode_queries,
        STREAM_WORDS=STREAM_WORDS,
        ROW_WORDS=ROW_WORDS,
        OUTPUT_INDEX=OUTPUT_INDEX_WORD,
        MAX_WIDTH=MAX_WIDTH,
        MAX_GUESS=MAX_GUESS,
        num_warps=1,
    )


@triton.jit
def _place_kernel(
    entries: tl.tensor,
    count: tl.tensor,
    last_tokens: tl.tensor,
    accepted: tl.tensor,
    sources: tl.tensor,
    positions: tl.tensor,
    slots: tl.tuple,
    decodes: tl.tuple,
    sampling: tl.tensor,
    heap: tl.tensor,
    AXES: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    DECODE_QUERIES: tl.constexpr,
    STREAM_WORDS: tl.constexpr,
    ROW_WORDS: tl.constexpr,
    OUTPUT_INDEX: tl.constexpr,
    MAX_WIDTH: tl.constexpr,
    MAX_GUESS: tl.constexpr,
) -> None:
    if tl.program_id(0) >= tl.load(count):
        return
    own = entries + tl.program_id(0) * STREAM_WORDS
    token, width = tl.load(own + stream.TOKEN), tl.load(own + stream.WIDTH)
    row, offsets = tl.load(own + stream.ROW), tl.arange(0, MAX_WIDTH)
    shift = tl.load(accepted + row, tl.load(own + stream.FOLLOWS_DRAFTS) != 0, other=0)
    exists = offsets < width

    for axis in tl.static_range(AXES):
        _add(positions + (token + offsets) * AXES + axis, shift, exists)
    draws = tl.load(own + stream.DRAW) + offsets
    _add(sampling + draws * ROW_WORDS + OUTPUT_INDEX, shift, exists)
    for pool in tl.static_range(len(slots)):
        entry = decodes[pool] + tl.load(own + stream.ATTENTION_ENTRY) * 4
        at = tl.load(entry + 2) - tl.load(entry + 1) + shift + offsets
        pages = tl.load(heap + tl.load(entry + 3) + at // PAGE_SIZE, exists)
        tl.store(slots[pool] + token + offsets, pages * PAGE_SIZE + at % PAGE_SIZE, exists)
        tl.debug_barrier()  # the first entry's length was read above
        _add(entry + offsets * 4 + 2, shift, offsets * DECODE_QUERIES < width)

    guess, length = heap + tl.load(own + stream.GUESS_START), tl.load(own + stream.GUESS_LENGTH)
    places, expected = tl.arange(0, MAX_GUESS), shift + 1
    is_newest = tl.load(guess + places, places < length, other=-1) == tl.load(last_tokens + row)
    ranks = 2 * tl.abs(places - expected) + (places < expected).to(tl.int32)
    best = tl.min(tl.where(is_newest, ranks, 2 * MAX_GUESS))
    found = expected + tl.where(best % 2 == 0, best // 2, -(best // 2))
    start = tl.where(best < 2 * MAX_GUESS, found, expected)
    start = tl.where(tl.load(sources + token) < 0, start, 0)
    is_draft = exists & (offsets > 0)
    drafts = tl.load(guess + tl.minimum(start + offsets, length - 1), is_draft)
    tl.store(sources + token + offsets, drafts, is_draft)


@triton.jit
def _add(words: tl.tensor, amount: tl.tensor, mask: tl.tensor) -> None:
    # Threads that share a lane would race to load and store it.
    tl.atomic_add(words, amount, mask, sem="relaxed")
