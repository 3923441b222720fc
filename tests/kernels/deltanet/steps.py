"""Steps to run, and what transformers makes of them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from mmserve_kernels.deltanet.batch import NO_STATE, StateBatch
from mmserve_kernels.deltanet.operands import DeltaWeights, Sizes, States
from tests.kernels.precision import DEVICE, int32, normal

GARBAGE = [2**30] * 4
UNWRITTEN = 7.0


@dataclass
class Entry:
    """A run with blocks of these lengths, or without any a decode."""

    source: int
    target: int
    blocks: tuple[int, ...] = ()
    snapshots: dict[int, int] = field(default_factory=dict)  # the slot after a block, by its index
    drafts: int = 0

    @property
    def tokens(self):
        return sum(self.blocks) or 1 + self.drafts


class Step(NamedTuple):
    """The arguments of `gated_delta_rule`."""

    qkvz: torch.Tensor
    ba: torch.Tensor
    weights: DeltaWeights
    states: States
    batch: StateBatch
    out: torch.Tensor


def first_tokens(entries):
    """A row of padding lies before each entry, and after the last."""
    firsts = [1]
    for entry in entries:
        firsts.append(firsts[-1] + entry.tokens + 1)
    return firsts


def make_batch(entries, spare=2):
    decodes, runs, blocks = [], [], []
    for entry, token in zip(entries, first_tokens(entries), strict=False):
        if not entry.blocks:
            decodes.append([token, entry.source, entry.target, entry.tokens])
            continue
        runs.append([len(blocks), len(entry.blocks), entry.source, entry.target])
        for index, length in enumerate(entry.blocks):
            blocks.append([token, length, entry.snapshots.get(index, NO_STATE), len(runs) - 1])
            token += length
    lists = decodes, runs, blocks
    padded = (int32(live + [GARBAGE] * spare).view(-1, 4) for live in lists)
    return StateBatch(*padded, int32([len(live) for live in lists]), any(e.drafts for e in entries))


def make_step(entries, sizes, dtype, spare=2):
    """Whatever no entry may read is NaN. The inputs are columns of one wider tensor."""
    heads, values = sizes.value_heads, sizes.value_heads * sizes.value_size
    *firsts, tokens = first_tokens(entries)
    width = sizes.channels + values
    projected = normal(tokens, width + 16 * heads, dtype=dtype)
    projected[[first - 1 for first in (*firsts, tokens)]] = torch.nan

    weights = DeltaWeights(
        conv=normal(sizes.channels, 1, sizes.conv_size, dtype=dtype, seed=1) / 2,
        a_log=torch.linspace(-6, 2, heads, device=DEVICE),  # memories of all lengths
        dt_bias=normal(heads, dtype=torch.float32, seed=2),
        gain=1 + normal(sizes.value_size, dtype=dtype, seed=3) / 4,
        eps=1e-6,
    )
    named = [slot for e in entries for slot in (e.source, e.target, *e.snapshots.values())]
    slots = max(named) + 2
    states = States(
        normal(slots, sizes.conv_size - 1, sizes.channels, dtype=dtype, seed=4),
        normal(slots, heads, sizes.key_size, sizes.value_size, dtype=torch.float32, seed=5) / 4,
    )
    for pool in states:
        pool[sorted(set(range(slots)) - {entry.source for entry in entries})] = torch.nan
    qkvz, ba = projected[:, :width], projected[:, width : width + 2 * heads]
    out = torch.full((tokens, values), UNWRITTEN, dtype=dtype, device=DEVICE)
    return Step(qkvz, ba, weights, states, make_batch(entries, spare), out)


def expected_of(entries, step, kept=None):
    """The output and the states after the step, in fp32, if entries keep so many tokens."""
    out = step.out.to(torch.float32, copy=True)
    after = States(*(pool.to(torch.float32, copy=True) for pool in step.states))
    kept = kept or [entry.tokens for entry in entries]
    for entry, first, tokens in zip(entries, first_tokens(entries), kept, strict=False):
        ends = {slot: sum(entry.blocks[: index + 1]) for index, slot in entry.snapshots.items()}
        for slot, length in (ends | {entry.target: tokens}).items():
            rows = slice(first, first + length)
            out[rows], after.conv[slot], after.recurrent[slot] = _oracle(step, rows, entry.source)
    return out, after


@torch.no_grad()
def _oracle(step, rows, source):
    """Qwen3_5GatedDeltaNet between its projections, a token at a time."""
    sizes, weights = Sizes.of(step.states), step.weights
    history, state = (
        torch.zeros_like(pool[:1]).float() if source == NO_STATE else pool[[source]].float()
        for pool in step.states
    )
    qkv, z = step.qkvz[None, rows].float().tensor_split([sizes.channels], -1)
    b, a = step.ba[None, rows].float().chunk(2, -1)
    taps = weights.conv[:, 0].float()
    with torch.backends.cudnn.flags(allow_tf32=False):
        mixed = qwen.causal_conv1d_update(qkv.mT, history.mT, taps, None, "silu").mT

    keys = sizes.key_heads * sizes.key_size
    q, k, v = mixed.tensor_split([keys, 2 * keys], -1)
    group = sizes.value_heads // sizes.key_heads
    read, state = qwen.torch_recurrent_gated_delta_rule(
        *(x.unflatten(-1, (sizes.key_heads, -1)).repeat_interleave(group, 2) for x in (q, k)),
        v.unflatten(-1, (sizes.value_heads, -1)),
        g=-weights.a_log.exp() * F.softplus(a + weights.dt_bias),
        beta=b.sigmoid(),
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    norm = qwen.Qwen3_5RMSNormGated(sizes.value_size, weights.eps).to(DEVICE)
    norm.weight.copy_(weights.gain)
    return norm(read, z.view_as(read))[0].flatten(1), history[0], state[0]
