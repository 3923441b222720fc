"""Grouped-query attention over the paged KV cache."""

from torch import Tensor, nn

from mmserve.models.decoder_spec import AttentionSpec, DecoderSpec
from mmserve.models.layers.block import Block
from mmserve.models.layers.forward_batch import Cache, ForwardBatch
from mmserve.models.layers.projection import Input, Projection, empty_weight
from mmserve.models.spec import Shard
from mmserve_kernels.attention.paged import AttentionBatch, paged_attention
from mmserve_kernels.norm import Update
from mmserve_kernels.rope import Heads, Places, QkNorm, rope_and_store


class Attention(Block):
    def __init__(self, spec: AttentionSpec, decoder: DecoderSpec) -> None:
        super().__init__(decoder)
        self.spec, hidden = spec, decoder.hidden_size
        parts = {f"self_attn.{name}": width for name, width in spec.input_parts.items()}
        self.input = Projection(hidden, parts, spec.qkv_bias)
        self.qk_norm = empty_weight(2, spec.head_size) if spec.has_qk_norm else None
        self.output = Projection(spec.output_size, {"self_attn.o_proj": hidden}, spec.output_bias)
        self._heads = Heads(spec.heads, spec.has_gate, spec.kv_source is None, spec.values_are_keys)
        self._pair_halves()

    def normalise(self, x: Tensor | Update, gain: Tensor, residual: Tensor | None) -> Input:
        return self.input.normalise(x, gain, self.decoder, residual)

    def forward(self, x: Input, batch: ForwardBatch, cache: Cache, out: Tensor) -> None:
        """Stores keys and values, and fills `out`, which `output` has yet to project."""
        self.attend(self.input(x, batch.rows.adapters), *batch.pages[self.spec.group], cache, out)

    def attend(
        self, projected: Tensor, places: Places, entries: AttentionBatch, cache: Cache, out: Tensor
    ) -> None:
        spec = self.spec
        key_scale, value_scale = spec.cache_scales
        queries = self.store(projected, places, cache)
        out = out.view(queries.shape)
        paged_attention(queries, *cache, entries, spec.scale * key_scale, spec.window, out)
        if value_scale != 1:
            out.mul_(value_scale)
        if spec.has_gate:
            out.mul_(self._heads.gates(projected, spec.head_size).sigmoid())

    def store(self, projected: Tensor, places: Places, cache: Cache) -> Tensor:
        """Returns the queries."""
        spec, decoder, norm = self.spec, self.decoder, None
        if self.qk_norm is not None:
            norm = QkNorm(
                self.qk_norm, decoder.norm_eps, decoder.norms_add_one, spec.has_value_norm
            )
        return rope_and_store(projected, self._heads, places, *cache, norm, spec.cache_scales)

    def own_views(self) -> dict[str, Tensor]:
        if self.qk_norm is None:
            return {}
        views = {"self_attn.q_norm.weight": self.qk_norm[0]}
        if self.spec.kv_source is None:
            views["self_attn.k_norm.weight"] = self.qk_norm[1]
        return views

    def divide(self, shard: Shard) -> None:
        queries, *keys_and_values = self.input.parts
        self.input.divide_outputs(shard, queries)
        self.input.divide_outputs(shard, *keys_and_values, copies=self.spec.kv_copies)
        self.output.divide_inputs(shard)
        self._pair_halves()

    def partial_sums(self) -> list[nn.Module]:
        return [self.output]

    def scratch_bytes(self, tokens: int, itemsize: int) -> int:
        return tokens * (sum(self.input.parts.values()) + 2 * self.spec.output_size) * itemsize

    def _pair_halves(self) -> None:
        """As the kernel does. Reordering a head's queries and keys alike changes no score."""
        if self.spec.pairs_neighbours:
            for part in "self_attn.q_proj", "self_attn.k_proj":
                self.input.shares[part] = self.input.shares[part].evens_first(self.spec.head_size)
