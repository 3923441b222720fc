"""The sampler in Triton, as two launches.

The first cuts each row into chunks, so that even one row spreads over the device, and reads every
logit once. The second merges a row's chunk summaries, which settles a greedy or unfiltered row;
a filtered one goes on to `filter.py`. All parameters are read and branched on by the device,
so one compiled variant, and one CUDA graph, serves any mix of requests.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve_kernels.sampling.filter import GROUP, surviving_winner, to_rank, winner
from mmserve_kernels.sampling.noise import gumbel_triton
from mmserve_kernels.sampling.row import ROW_WORDS

_CHUNK = tl.constexpr(4096)
_MAX_CHUNKS = tl.constexpr(128)
_BIAS_TILE = tl.constexpr(512)
_FLOAT_MAX = tl.constexpr(torch.finfo(torch.float32).max)

# The words of a packed row, in the order of `SamplingRow`.
_ROW_WORDS = tl.constexpr(ROW_WORDS)
_ROW, _OUTPUT_INDEX, _SEED_LOW, _SEED_HIGH, _BIAS_START, _BIAS_COUNT = map(tl.constexpr, range(6))
_TOP_K, _TOP_P, _MIN_P, _TEMPERATURE = map(tl.constexpr, range(6, 10))
_REPETITION, _FREQUENCY, _PRESENCE = map(tl.constexpr, range(10, 13))
_MASK_START, _DEPTH = map(tl.constexpr, range(13, 15))

# A chunk's summary. Sums and keys are relative to the chunk's own maximum, so none overflows.
_SUMMARY_WORDS = tl.constexpr(6)
_RAW_MAX, _RAW_SUM, _BEST, _MASS, _KEY, _TOKEN = map(tl.constexpr, range(6))


def sample_triton(
    logits: Tensor,
    rows: Tensor,
    heap: Tensor,
    history: Tensor,
    has_token: Tensor,
    drafts: Tensor,
    last_tokens: Tensor,
    out: Tensor,
) -> None:
    """See `sampler.sample`. Scratch is 4.26 bytes a logit, with V rounded up to whole chunks."""
    batch, vocab = logits.shape
    chunks = triton.cdiv(vocab, _CHUNK.value)
    if chunks > _MAX_CHUNKS.value:
        raise ValueError(f"a vocabulary of {vocab} is over {_MAX_CHUNKS.value * _CHUNK.value}")
    ranks = rows.new_empty(batch, chunks * _CHUNK.value)
    maxima = rows.new_empty(batch, chunks * _CHUNK.value // GROUP.value)
    shortlists = torch.empty_like(maxima)
    summaries = rows.new_empty(batch, chunks, _SUMMARY_WORDS.value, dtype=torch.float32)
    shared = (logits, logits.stride(0), vocab, rows, history, history.stride(0))
    scratch = (ranks, maxima, summaries)
    # 80 registers fit three programs on a multiprocessor, and compile for sm_90 with no spill.
    _summarise_chunks[chunks, batch](
        *shared, *scratch, heap, has_token, drafts, num_warps=8, maxnreg=80
    )
    _choose_tokens[batch,](*shared, *scratch, shortlists, last_tokens, out, num_warps=16)


@triton.jit(do_not_specialize=["rows", "heap", "drafts"])
def _summarise_chunks(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    vocab: tl.tensor,
    rows: tl.tensor,
    history: tl.tensor,
    history_stride: tl.tensor,
    ranks: tl.tensor,
    maxima: tl.tensor,
    summaries: tl.tensor,
    heap: tl.tensor,
    has_token: tl.tensor,
    drafts: tl.tensor,
) -> None:
    chunk, index = tl.program_id(0), tl.program_id(1).to(tl.int64)
    params = rows + index * _ROW_WORDS
    slot = index * tl.num_programs(0) + chunk
    summary = summaries + slot * _SUMMARY_WORDS
    ranks += slot * _CHUNK
    tokens = chunk * _CHUNK + tl.arange(0, _CHUNK)
    inside = tokens < vocab

    raw = tl.load(logits + index * logits_stride + tokens, mask=inside, other=float("-inf"))
    scores = raw.to(tl.float32)
    raw_max = tl.maximum(tl.max(scores), -_FLOAT_MAX)
    tl.store(summary + _RAW_MAX, raw_max)
    tl.store(summary + _RAW_SUM, tl.sum(tl.exp(scores - raw_max)))

    if tl.load(params + _OUTPUT_INDEX) >= 0:
        if tl.load(params + _BIAS_COUNT) > 0:
            scores += _dense_bias(params, heap, chunk * _CHUNK, ranks)
        if _has_penalty(params):
            history += tl.load(params + _ROW).to(tl.int64) * history_stride
            seen = tl.load(history + tokens, mask=inside, other=0)
            for back in range(tl.load(params + _DEPTH)):
                seen += tl.where(tokens == tl.load(drafts + index - back), 2, 0)
            scores = _penalise(params, scores, seen)
        drawable = tl.load(has_token + tokens, mask=inside, other=0)
        mask_start = tl.load(params + _MASK_START)
        if mask_start > 0:
            words = tl.load(heap + mask_start + (tokens >> 5), mask=inside, other=0)
            drawable = tl.where(
                (words >> (tokens & 31)) & 1 != 0, drawable, tl.zeros_like(drawable)
            )
        # A bias of -inf stays above ids that cannot be drawn, so there is always a real token.
        scores = tl.where(drawable, tl.clamp(scores, -_FLOAT_MAX, _FLOAT_MAX), float("-inf"))

        temperature = _load_float(params + _TEMPERATURE)
        if temperature == 0:
            best, token = winner(scores, tokens)
        else:
            best = tl.max(scores)
            log_weights = (scores - tl.maximum(best, -_FLOAT_MAX)) * (1 / temperature)
            key, token = winner(log_weights + gumbel_triton(_stream(params), tokens), tokens)
            tl.store(summary + _KEY, key)
            if _has_filter(_filters(params, vocab)):
                tl.store(summary + _MASS, tl.sum(tl.exp(log_weights)))
                rank = to_rank(scores)
                tl.store(ranks + tl.arange(0, _CHUNK), rank)
                groups = slot * (_CHUNK // GROUP) + tl.arange(0, _CHUNK // GROUP)
                tl.store(maxima + groups, tl.max(rank.reshape(_CHUNK // GROUP, GROUP), 1))
        tl.store(summary + _BEST, best)
        tl.store(summary + _TOKEN, token.to(tl.float32))  # Exact: ids are below 2**24.


@triton.jit(do_not_specialize=["rows", "last_tokens", "out"])
def _choose_tokens(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    vocab: tl.tensor,
    rows: tl.tensor,
    history: tl.tensor,
    history_stride: tl.tensor,
    ranks: tl.tensor,
    maxima: tl.tensor,
    summaries: tl.tensor,
    shortlists: tl.tensor,
    last_tokens: tl.tensor,
    out: tl.tensor,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    params = rows + index * _ROW_WORDS
    row = tl.load(params + _ROW).to(tl.int64)
    drawing = tl.load(params + _OUTPUT_INDEX) >= 0
    is_certain = tl.load(params + _DEPTH) == 0
    chunks = tl.cdiv(vocab, _CHUNK)
    summary = summaries + (index * chunks + tl.arange(0, _MAX_CHUNKS)) * _SUMMARY_WORDS
    inside = tl.arange(0, _MAX_CHUNKS) < chunks

    raw_maxima = tl.load(summary + _RAW_MAX, mask=inside, other=float("-inf"))
    raw_sums = tl.load(summary + _RAW_SUM, mask=inside, other=0.0)
    raw_max = tl.max(raw_maxima)
    raw_sum = tl.sum(raw_sums * tl.exp(raw_maxima - raw_max))
    finite = raw_sum > 0  # A NaN or +inf makes the sum NaN, and nothing but -inf makes it 0.

    token = 0
    logprob = 0.0
    if finite & drawing:
        bests = tl.load(summary + _BEST, mask=inside, other=float("-inf"))
        tokens = tl.load(summary + _TOKEN, mask=inside, other=0.0).to(tl.int32)
        best, token = winner(bests, tokens)
        temperature = _load_float(params + _TEMPERATURE)
        if (temperature > 0) & (best > float("-inf")):
            scale = 1 / temperature
            offsets = (bests - best) * scale
            _, token = winner(tl.load(summary + _KEY, mask=inside, other=0.0) + offsets, tokens)
            filters = _filters(params, vocab)
            if _has_filter(filters):
                mass = tl.sum(tl.load(summary + _MASS, mask=inside, other=0.0) * tl.exp(offsets))
                groups = chunks * (_CHUNK // GROUP)
                first = index * groups
                scratch = (ranks + first * GROUP, maxima + first, shortlists + first, groups)
                token = surviving_winner(
                    token, best, mass, scale, filters, _stream(params), scratch
                )
        raw = tl.load(logits + index * logits_stride + token).to(tl.float32)
        logprob = raw - raw_max - tl.log(raw_sum)
        if is_certain & _has_penalty(params):
            tl.atomic_add(history + row * history_stride + token, 2, sem="relaxed")

    tl.store(last_tokens + row, token, mask=drawing & is_certain)
    tl.store(out + 2 * index, tl.where(finite, token, -1))
    tl.store(out + 2 * index + 1, tl.cast(logprob, tl.int32, bitcast=True))


@triton.jit
def _dense_bias(
    params: tl.tensor, heap: tl.tensor, first_token: tl.tensor, scratch: tl.tensor
) -> tl.tensor:
    """The bias of each token in a chunk. Registers cannot be scattered to, so memory is."""
    pairs = heap + tl.load(params + _BIAS_START)
    count = tl.load(params + _BIAS_COUNT)
    tl.store(scratch + tl.arange(0, _CHUNK), 0)
    tl.debug_barrier()
    for start in range(0, count, _BIAS_TILE):
        pair = start + tl.arange(0, _BIAS_TILE)
        offset = tl.load(pairs + 2 * pair, mask=pair < count, other=-1) - first_token
        bias = tl.load(pairs + 2 * pair + 1, mask=pair < count)
        tl.store(scratch + offset, bias, mask=(offset >= 0) & (offset < _CHUNK))
    tl.debug_barrier()
    return _load_float(scratch + tl.arange(0, _CHUNK))


@triton.jit
def _has_penalty(params: tl.tensor) -> tl.tensor:
    frequency, presence = _load_float(params + _FREQUENCY), _load_float(params + _PRESENCE)
    return (_repetition(params) != 1) | (frequency != 0) | (presence != 0)


@triton.jit
def _penalise(params: tl.tensor, scores: tl.tensor, seen: tl.tensor) -> tl.tensor:
    repetition = _repetition(params)
    # Triton's `/` is approximate, which would break ties that the twin keeps.
    repeated = tl.where(scores > 0, tl.div_rn(scores, repetition), scores * repetition)
    scores = tl.where(seen == 0, scores, repeated)
    times_output = seen >> 1
    scores -= _load_float(params + _FREQUENCY) * times_output.to(tl.float32)
    return scores - tl.where(times_output > 0, _load_float(params + _PRESENCE), 0.0)


@triton.jit
def _repetition(params: tl.tensor) -> tl.tensor:
    repetition = _load_float(params + _REPETITION)
    return tl.where(repetition == 0, 1.0, repetition)  # A padding row holds 0.


@triton.jit
def _filters(params: tl.tensor, vocab: tl.tensor) -> tl.tuple:
    top_k = tl.load(params + _TOP_K)
    top_p, min_p = _load_float(params + _TOP_P), _load_float(params + _MIN_P)
    return tl.where(top_k < vocab, top_k, 0), top_p, min_p


@triton.jit
def _has_filter(filters: tl.tuple) -> tl.tensor:
    top_k, top_p, min_p = filters
    return (top_k > 0) | (top_p < 1) | (min_p > 0)


@triton.jit
def _stream(params: tl.tensor) -> tl.tuple:
    """What selects this draw's noise."""
    seed_low, seed_high = tl.load(params + _SEED_LOW), tl.load(params + _SEED_HIGH)
    return seed_low, seed_high, tl.load(params + _OUTPUT_INDEX)


@triton.jit
def _load_float(words: tl.tensor) -> tl.tensor:
    return tl.load(words).to(tl.float32, bitcast=True)
