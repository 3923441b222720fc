"""The sampler in plain PyTorch: the CPU's serving path, and the kernels' reference."""

import math

import torch
from torch import Tensor

from mmserve_kernels.sampling.noise import gumbel_torch
from mmserve_kernels.sampling.row import SamplingRow, unpack_rows

_FLOAT_MAX = torch.finfo(torch.float32).max


def sample_torch(
    logits: Tensor,
    rows: Tensor,
    heap: Tensor,
    history: Tensor,
    has_token: Tensor,
    drafts: Tensor,
    last_tokens: Tensor,
    out: Tensor,
) -> None:
    """See `sampler.sample`."""
    out.zero_()
    out_logprobs = out.view(torch.float32)[:, 1]
    spare_ids = (~has_token).nonzero().flatten()
    counted = []
    for index, params in enumerate(unpack_rows(rows.cpu().numpy().tobytes())):
        raw = logits[index].float()
        token = 0
        if not raw.max().isfinite():
            out[index, 0] = -1
        elif params.output_index >= 0:
            fed = drafts[index + 1 - params.depth : index + 1]
            scores = _scores(raw, params, heap, history[params.row], fed, spare_ids)
            token = _draw(scores, params) if params.temperature else int(scores.argmax())
            out[index, 0] = token
            out_logprobs[index] = raw.log_softmax(0)[token]
            if params.has_penalty and not params.depth:
                counted.append((params.row, token))
        if params.output_index >= 0 and not params.depth:
            last_tokens[params.row] = token
    for row, token in counted:  # only now, since the draws after a draft count it for themselves
        history[row, token] += 2


def _scores(
    raw: Tensor,
    params: SamplingRow,
    heap: Tensor,
    history: Tensor,
    drafts: Tensor,
    spare_ids: Tensor,
) -> Tensor:
    scores = raw.clone()
    if params.bias_count:
        pairs = heap[params.bias_start : params.bias_start + 2 * params.bias_count]
        scores[pairs[0::2]] += pairs[1::2].view(torch.float32)
    if params.has_penalty:
        history = history.index_add(0, drafts, torch.full_like(drafts, 2))
        seen = history.nonzero().flatten()
        times_output = history[seen] >> 1
        repetition = params.repetition_penalty or 1.0
        penalised = scores[seen]
        penalised = torch.where(penalised > 0, penalised / repetition, penalised * repetition)
        penalised -= params.frequency_penalty * times_output
        penalised -= params.presence_penalty * (times_output > 0)
        scores[seen] = penalised
    # A bias of -inf stays above ids that cannot be drawn, so there is always a real token.
    scores.clamp_(-_FLOAT_MAX, _FLOAT_MAX).index_fill_(0, spare_ids, -math.inf)
    if params.mask_start:
        words = heap[params.mask_start : params.mask_start + -(-len(scores) // 32), None]
        bits = words >> torch.arange(32, dtype=words.dtype, device=words.device) & 1
        scores.masked_fill_(bits.flatten()[: len(scores)] == 0, -math.inf)
    return scores


def _draw(scores: Tensor, params: SamplingRow) -> int:
    best = scores.max()
    tokens = torch.arange(len(scores), device=scores.device)
    if 0 < params.top_k < len(scores):
        tokens = tokens[scores >= scores.topk(params.top_k, sorted=False).values.min()]
        scores = scores[tokens]
    if params.top_p < 1:
        descending = scores.sort(descending=True).values
        mass = ((descending - best) / params.temperature).exp().cumsum(0, dtype=torch.float64)
        kept = scores >= descending[torch.searchsorted(mass, params.top_p * mass[-1])]
        tokens, scores = tokens[kept], scores[kept]
    log_weights = (scores - best) / params.temperature
    if params.min_p > 0:
        kept = log_weights >= math.log(params.min_p)
        tokens, log_weights = tokens[kept], log_weights[kept]
    noise = gumbel_torch(params.seed, params.output_index, tokens)
    return int(tokens[(log_weights + noise).argmax()])
