"""Gated DeltaNet in PyTorch: a block of tokens at a time, in fp32."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from mmserve_kernels.deltanet.batch import NO_STATE, StateBatch
from mmserve_kernels.deltanet.operands import L2_EPS, DeltaWeights, Sizes, States

_DECODES_AT_ONCE = 8  # their states are copied, at 2 MiB each in Qwen3.5-9B


def gated_delta_rule_torch(
    qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: States, batch: StateBatch, out: Tensor
) -> None:
    _, runs, blocks = batch.counts.tolist()
    for tokens, sources, targets in _decodes(batch):
        current = _read(states, sources)
        out[tokens] = _gate(qkvz[tokens], ba[tokens], weights, current)
        if not batch.has_drafts:
            _write(states, targets, current)

    entries = batch.blocks[:blocks].tolist()
    for first_block, block_count, source, target in batch.runs[:runs].tolist():
        current = _read(states, torch.tensor([source], device=qkvz.device))
        for first_token, length, snapshot, _ in entries[first_block : first_block + block_count]:
            rows = slice(first_token, first_token + length)
            out[rows] = _gate(qkvz[None, rows], ba[None, rows], weights, current)[0]
            if snapshot != NO_STATE:
                _write(states, [snapshot], current)
        _write(states, [target], current)


def absorb_torch(
    qkv: Tensor, ba: Tensor, weights: DeltaWeights, states: States, batch: StateBatch
) -> None:
    for tokens, sources, targets in _decodes(batch):
        current = _read(states, sources)
        _advance(qkv[tokens], ba[tokens], weights, current)
        _write(states, targets, current)


def _decodes(batch: StateBatch) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """A few of one length at a time: their [sequences, length] tokens, sources and targets."""
    live = batch.decodes[: int(batch.counts[0])].long()
    for length in live[:, 3].unique().tolist():
        for some in live[live[:, 3] == length].split(_DECODES_AT_ONCE):
            yield some[:, :1] + torch.arange(length, device=live.device), some[:, 1], some[:, 2]


def _read(states: States, slots: Tensor) -> States:
    copies = States(*(pool.index_select(0, slots.clamp(min=0)) for pool in states))
    for copy in copies:
        copy.index_fill_(0, (slots == NO_STATE).nonzero()[:, 0], 0)
    return copies


def _write(states: States, slots: Tensor | list[int], current: States) -> None:
    states.conv[slots], states.recurrent[slots] = current


def _gate(qkvz: Tensor, ba: Tensor, weights: DeltaWeights, current: States) -> Tensor:
    """The outputs for [sequences, tokens, width] inputs. `current` is updated in place."""
    qkv, z = qkvz.tensor_split([Sizes.of(current).channels], -1)
    read = _advance(qkv, ba, weights, current).transpose(1, 2)
    normed = F.rms_norm(read, read.shape[-1:], weights.gain.float(), weights.eps)
    return (normed.flatten(2) * F.silu(z.float())).to(qkvz.dtype)


def _advance(qkv: Tensor, ba: Tensor, weights: DeltaWeights, current: States) -> Tensor:
    sizes = Sizes.of(current)
    mixed = _convolve(qkv, weights.conv, current.conv)
    qk, v = mixed.tensor_split([2 * sizes.key_heads * sizes.key_size], -1)

    qk = qk.unflatten(-1, (-1, sizes.key_size)).transpose(1, 2)
    qk = qk * (qk.square().sum(-1, keepdim=True) + L2_EPS).rsqrt()
    q, k = qk.repeat_interleave(sizes.value_heads // sizes.key_heads, 1).chunk(2, 1)
    v = v.unflatten(-1, (-1, sizes.value_size)).transpose(1, 2)
    b, a = ba.float().chunk(2, -1)
    log_decay = -weights.a_log.exp() * F.softplus(a + weights.dt_bias)
    return _delta_rule(q * sizes.key_size**-0.5, k, v, b.sigmoid().mT, log_decay.mT, current)


def _convolve(x: Tensor, weight: Tensor, history: Tensor) -> Tensor:
    tokens = x.shape[1]
    window = torch.cat([history, x], 1)
    history.copy_(window[:, tokens:])
    mixed = torch.zeros_like(x, dtype=torch.float32)
    for tap, factors in enumerate(weight[:, 0].T.float().contiguous()):
        mixed.addcmul_(window[:, tap : tap + tokens], factors)
    return F.silu(mixed)


def _delta_rule(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor, current: States
) -> Tensor:
    """On [sequences, heads, tokens, ...] operands.

    Each token decays the state, and then writes under its key a part `beta` of what the state
    fails to predict of its value. That depends on the earlier tokens' writes, which makes a
    triangular system.
    """
    state, beta = current.recurrent, beta[..., None]
    totals = log_decay.cumsum(-1)[..., None]
    from_start, between = totals.exp(), (totals - totals.mT).exp().tril()
    predicted, recalled = (torch.cat([k, q], 2) @ state).chunk(2, 2)

    writes = beta * (v - from_start * predicted)
    if v.shape[2] > 1:
        system = beta * between * (k @ k.mT)
        writes = torch.linalg.solve_triangular(system, writes, upper=False, unitriangular=True)

    lasting = between[:, :, -1:] * k.mT
    state.mul_(from_start[:, :, -1:])
    state.flatten(0, 1).baddbmm_(lasting.flatten(0, 1), writes.flatten(0, 1))
    return from_start * recalled + (between * (q @ k.mT)) @ writes
