"""Gated DeltaNet: linear attention, whose memory of a sequence is one matrix for each head."""

import torch
from torch import Tensor, nn

from mmserve.models.decoder_spec import DecoderSpec, DeltaNetSpec
from mmserve.models.layers.block import Block
from mmserve.models.layers.forward_batch import Cache, ForwardBatch
from mmserve.models.layers.projection import Projection, empty_weight
from mmserve.models.sharding import Share, share_of_outputs
from mmserve.models.spec import Shard
from mmserve_kernels.deltanet import rule
from mmserve_kernels.deltanet.batch import BLOCK_TOKENS, StateBatch


class DeltaNet(Block):
    def __init__(self, spec: DeltaNetSpec, decoder: DecoderSpec) -> None:
        super().__init__(decoder)
        self.spec, hidden, heads = spec, decoder.hidden_size, spec.value_heads
        parts = {f"linear_attn.{name}": width for name, width in spec.input_parts.items()}
        self.input = Projection(hidden, parts)
        # A product of their own, since quantised checkpoints leave them as they are.
        gates = {"linear_attn.in_proj_b": heads, "linear_attn.in_proj_a": heads}
        self.gates = Projection(hidden, gates, keeps_precision=True)
        self.conv = empty_weight(spec.channels, 1, spec.conv_size)
        self.a_log = nn.Buffer(torch.empty(heads, dtype=torch.float32))
        self.dt_bias = nn.Buffer(torch.empty(heads, dtype=torch.float32))
        self.norm = empty_weight(spec.value_size)
        self.output = Projection(spec.output_size, {"linear_attn.out_proj": hidden})

    def forward(self, x: Tensor, batch: ForwardBatch, cache: Cache, out: Tensor) -> None:
        """Advances the states, and fills `out`, which `output` has yet to project."""
        assert batch.states
        qkvz, gates = self.input(x, batch.rows.adapters), self.gates(x, batch.rows.adapters)
        rule.gated_delta_rule(qkvz, gates, self._weights, rule.States(*cache), batch.states, out)
        if batch.states.has_drafts:
            torch.cat([qkvz[:, : self.spec.channels], gates], 1, out=batch.held[self][: len(out)])

    def absorb(self, held: Tensor, batch: StateBatch, cache: Cache) -> None:
        """Advances the states that a pass with drafts left, by the tokens that were accepted."""
        qkv, gates = held.tensor_split([self.spec.channels], 1)
        rule.absorb(qkv, gates, self._weights, rule.States(*cache), batch)

    @property
    def _weights(self) -> rule.DeltaWeights:
        eps = self.decoder.norm_eps
        return rule.DeltaWeights(self.conv, self.a_log, self.dt_bias, self.norm, eps)

    def own_views(self) -> dict[str, Tensor]:
        return {
            "linear_attn.conv1d.weight": self.conv,
            "linear_attn.A_log": self.a_log,
            "linear_attn.dt_bias": self.dt_bias,
            "linear_attn.norm.weight": self.norm,
        }

    def divide(self, shard: Shard) -> None:
        (qkv, z), keys = self.input.parts, self.spec.key_heads * self.spec.key_size
        widths = keys, keys, self.spec.output_size
        self.input.shares[qkv] = share_of_outputs(shard, widths, self.input.inputs)
        self.input.divide_outputs(shard, z)
        self.gates.divide_outputs(shard, *self.gates.parts)
        self.output.divide_inputs(shard)

    def own_shares(self) -> dict[str, Share]:
        channels = self.input.shares["linear_attn.in_proj_qkv"]
        heads = self.gates.shares["linear_attn.in_proj_a"]
        return {
            "linear_attn.conv1d.weight": channels.with_inputs(1),
            "linear_attn.A_log": heads,
            "linear_attn.dt_bias": heads,
        }

    def partial_sums(self) -> list[nn.Module]:
        return [self.output]

    def scratch_bytes(self, tokens: int, itemsize: int) -> int:
        spec = self.spec
        heads = spec.key_heads, spec.value_heads, spec.key_size, spec.value_size
        projected = tokens * (spec.channels + 2 * spec.output_size) * itemsize
        return projected + rule.scratch_bytes(tokens, 2 * tokens // BLOCK_TOKENS, *heads, itemsize)
