"""Keeps a stream's drafts for as long as each is the token that was drawn in its place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve_kernels.drafts import stream
from mmserve_kernels.drafts.place import StepInputs
from mmserve_kernels.drafts.stream import MAX_WIDTH, STREAM_WORDS, Streams
from mmserve_kernels.fallback import kernel_or_twin
from mmserve_kernels.sampling.row import OUTPUT_INDEX_WORD, ROW_WORDS

REJECTED = -2


def accept(
    streams: Streams, step: StepInputs, drawn: Tensor, history: Tensor, states: Tensor | None
) -> None:
    """For a step with a draw for each token, of which the sampler has noted each stream's first.

    A draft whose sampling row does not draw is rejected, whatever it is.

    drawn: int32 [tokens, 2], from `sample`. A draw that followed a wrong draft becomes REJECTED.
    history: as `sample` takes it. It gains the other draws, as does `streams.last_tokens`.
    states: the decodes of a `StateBatch`, whose lengths are cut to the tokens that hold.
    """
    kernel_or_twin(accept_triton, accept_torch, drawn)(streams, step, drawn, history, states)


def accept_torch(
    streams: Streams, step: StepInputs, drawn: Tensor, history: Tensor, states: Tensor | None
) -> None:
    for own in streams.live():
        tokens = drawn[own.token : own.token + own.width, 0]
        drafts = slice(own.token + 1, own.token + own.width)
        draws = step.sampling[drafts, OUTPUT_INDEX_WORD] >= 0
        accepted = int((draws & (tokens[:-1] == step.sources[drafts])).cumprod(0).sum())
        tokens[accepted + 1 :] = REJECTED
        kept = tokens[: accepted + 1].clamp(min=0)
        history[own.row].index_add_(0, kept[1:], torch.full_like(kept[1:], 2))
        streams.accepted[own.row], streams.last_tokens[own.row] = accepted, kept[-1]
        if states is not None:
            states[own.state_entry, 3] = accepted + 1


def accept_triton(
    streams: Streams, step: StepInputs, drawn: Tensor, history: Tensor, states: Tensor | None
) -> None:
    operands = step.sources, step.sampling, drawn, history, history.stride(0), states
    constants = STREAM_WORDS, ROW_WORDS, OUTPUT_INDEX_WORD, MAX_WIDTH, REJECTED
    _accept_kernel[(len(streams.entries),)](*streams, *operands, *constants, num_warps=1)


@triton.jit
def _accept_kernel(
    entries: tl.tensor,
    count: tl.tensor,
    last_tokens: tl.tensor,
    accepted: tl.tensor,
    sources: tl.tensor,
    sampling: tl.tensor,
    drawn: tl.tensor,
    history: tl.tensor,
    history_stride: tl.tensor,
    states: tl.tensor,
    STREAM_WORDS: tl.constexpr,
    ROW_WORDS: tl.constexpr,
    OUTPUT_INDEX: tl.constexpr,
    MAX_WIDTH: tl.constexpr,
    REJECTED: tl.constexpr,
) -> None:
    if tl.program_id(0) >= tl.load(count):
        return
    own, offsets = entries + tl.program_id(0) * STREAM_WORDS, tl.arange(0, MAX_WIDTH)
    indices, width = tl.load(own + stream.TOKEN) + offsets, tl.load(own + stream.WIDTH)
    row = tl.load(own + stream.ROW).to(tl.int64)

    tokens = tl.load(drawn + 2 * indices, offsets < width, other=0)
    has_next = offsets + 1 < width
    next_draws = tl.load(sampling + (indices + 1) * ROW_WORDS + OUTPUT_INDEX, has_next, -1) >= 0
    next_holds = next_draws & (tokens == tl.load(sources + indices + 1, has_next, 0))
    last = tl.min(tl.where(next_holds, MAX_WIDTH, offsets))
    tl.store(drawn + 2 * indices, REJECTED, (offsets > last) & (offsets < width))

    tokens = tl.maximum(tokens, 0)  # logits that were not finite drew none
    is_new = (offsets > 0) & (offsets <= last)
    tl.atomic_add(history + row * history_stride + tokens, 2, is_new, sem="relaxed")
    tl.store(last_tokens + row, tl.sum(tl.where(offsets == last, tokens, 0)))
    tl.store(accepted + row, last)
    if states is not None:
        tl.store(states + tl.load(own + stream.STATE_ENTRY) * 4 + 3, last + 1)
