"""The text decoder that all families share."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor, nn

from mmserve.models.decoder_spec import DecoderSpec
from mmserve.models.layers.block import Block
from mmserve.models.layers.forward_batch import Cache, ForwardBatch, Rows
from mmserve.models.layers.layer import Layer
from mmserve.models.layers.mtp import MtpHead
from mmserve.models.layers.per_layer import PerLayerEmbeddings
from mmserve.models.layers.projection import Projection, empty_weight, normalise
from mmserve.models.loading.checks import check_shape
from mmserve.models.sharding import Share
from mmserve_kernels.embedding import add_features
from mmserve_kernels.experts.mixture import variant_tokens
from mmserve_kernels.matmul.linear import Narrowed, linear, narrow
from mmserve_kernels.matmul.lora_matrices import OwnMatrices, replace_products


class Decoder(nn.Module):
    """Split where the caches are complete: only rows that need logits finish the last layer.

    With a head for multi-token prediction all do, and `forward` leaves their hidden states.
    """

    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__()
        self.spec = spec
        self.embedding = empty_weight(spec.vocab_size, spec.hidden_size)
        self.per_layer = spec.per_layer and PerLayerEmbeddings(spec.per_layer, spec)
        self.layers = [Layer(layer, spec) for layer in spec.layers]
        self.registered_layers = nn.ModuleList(self.layers)
        self.norm = empty_weight(spec.hidden_size)
        self.mtp = MtpHead(spec) if spec.has_mtp else None
        self.head_tokens = range(spec.vocab_size)
        """Those whose logits this process works out."""
        self._narrowed_head: Narrowed | None = None
        self.head = (
            None if spec.tied_embeddings else empty_weight(spec.vocab_size, spec.hidden_size)
        )

    def empty_rows(self, tokens: int) -> Rows:
        """Room for what `forward` leaves to `logits`."""
        spec, like = self.spec, self.embedding
        return Rows(
            like.new_zeros(tokens, spec.hidden_size),
            like.new_zeros(tokens, spec.layers[-1].mixer.output_size),
            like.new_zeros(tokens, spec.per_layer.size) if spec.per_layer else None,
        )

    def forward(self, batch: ForwardBatch, caches: list[Cache]) -> None:
        last, update = batch.rows, None
        embeddings = self.per_layer(batch) if self.per_layer else None
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            rows = last
            if (width := layer.spec.mixer.output_size) != last.mixed.shape[1]:
                rows = last._replace(mixed=last.mixed.new_empty(len(last.mixed), width))
            if embeddings is not None:
                rows = rows._replace(embeddings=embeddings[:, index])
            layer.mix(update, batch, cache, rows.mixed)
            if layer is not self.layers[-1]:
                update = layer.finish(rows)
            if index < len(batch.deep_features):
                level = batch.deep_features[index]
                add_features(batch.sources, self.spec.vocab_size, level, rows.residual)
        if last.embeddings is not None and embeddings is not None:
            last.embeddings.copy_(embeddings[:, -1])
        if self.mtp:
            last.residual.copy_(self._finish(last))

    def hidden_states(self, rows: Rows) -> Tensor:
        return rows.residual if self.mtp else self._finish(rows)

    def _finish(self, rows: Rows) -> Tensor:
        return normalise(self.layers[-1].finish(rows), self.norm, self.spec, rows.residual)

    def logits(self, rows: Rows, out: Tensor) -> Tensor:
        x = self.hidden_states(rows)
        heads = rows.adapters.heads if rows.adapters else None
        logits, cap = self._apply_head(x, heads, out), self.spec.logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def likeliest(self, hidden: Tensor, logits: Tensor) -> Tensor:
        """The tokens for these hidden states. `logits` is scratch."""
        return self._apply_head(hidden, None, logits).argmax(1)

    def head_row(self, token: int) -> Tensor:
        """In float32."""
        return self._head_weight[token].float()

    @property
    def _head_weight(self) -> Tensor:
        return self.embedding if self.head is None else self.head

    def _apply_head(self, x: Tensor, heads: OwnMatrices | None, out: Tensor) -> Tensor:
        if x.is_cuda:
            torch.mm(x, self._head_weight.T, out=out)
        else:
            out.copy_(linear(x, self._narrowed_head or self._head_weight))
        if heads:
            replace_products(x, out, heads)
        return out

    def own_part(self, name: str, tensor: Tensor) -> Tensor:
        """What this process holds of a checkpoint's tensor."""
        if (share := self._shares.get(name)) is None:
            return tensor
        if name.endswith(".weight"):
            check_shape(name, tensor, (*share.whole, *tensor.shape[2:]))
            return tensor[share.rows, share.columns]
        check_shape(name, tensor, share.whole[:1])
        # A sum must hold the bias only once.
        return torch.zeros_like(tensor) if share.inputs.start else tensor[share.rows]

    @cached_property
    def _shares(self) -> dict[str, Share]:
        """By the tensor's name. A mixture has tens of thousands, which only its loader needs."""
        return {name: each for name, each in self._tensor_shares().items() if not each.is_as_saved}

    def _tensor_shares(self) -> dict[str, Share]:
        shares = {}
        for projection, names in self.linears().items():
            for name, share in zip(names, projection.shares.values(), strict=True):
                shares[f"{name}.weight"] = shares[f"{name}.bias"] = share
        for prefix, block in self.blocks():
            shares |= {prefix + name: share for name, share in block.own_shares().items()}
        return shares

    def narrow(self) -> None:
        """Gives each matrix a half-size copy in this process, where that loses nothing."""
        self._narrowed_head = narrow(self._head_weight)
        for projection in self.linears():
            projection.narrowed = narrow(projection.weight)

    def warm_up_experts(self) -> None:
        """Their kernels have variants, by the number of tokens."""
        for layer in self.layers:
            experts = layer.spec.experts
            for tokens in variant_tokens(experts.count, experts.active) if experts else ():
                x = self.embedding.new_zeros(tokens, self.spec.hidden_size)
                for slots in None, x.new_zeros(tokens, dtype=torch.int32):
                    layer.mlp(
                        layer.mlp.normalise(x, layer.mlp_norm, None), Rows(x, x, None, None, slots)
                    )

    def blocks(self) -> Iterator[tuple[str, Block]]:
        """All of them, however deep, each with what comes before its tensors' names."""
        if self.per_layer:
            yield "", self.per_layer
        for index, layer in enumerate([*self.layers, self.mtp] if self.mtp else self.layers):
            for module in layer.modules():
                if isinstance(module, Block):
                    yield f"layers.{index}.", module

    def linears(self) -> dict[Projection, dict[str, int]]:
        """Each projection's parts, by their full names."""
        return {
            child: {prefix + part: width for part, width in child.parts.items()}
            for prefix, block in self.blocks()
            for child in block.children()
            if isinstance(child, Projection)
        }

    def checkpoint_views(self) -> dict[str, Tensor]:
        views: dict[str, Tensor] = {"embed_tokens.weight": self.embedding, "norm.weight": self.norm}
        if self.head is not None:
            views["lm_head.weight"] = self.head
        for prefix, block in self.blocks():
            views |= {prefix + name: view for name, view in block.checkpoint_views().items()}
        return views

    def scratch_bytes(self, tokens: int, itemsize: int) -> int:
        """The most that a pass needs at once."""
        held = self.per_layer.scratch_bytes(tokens, itemsize) if self.per_layer else 0
        stages = [*self.layers, self.mtp] if self.mtp else self.layers
        return held + max(each.scratch_bytes(tokens, itemsize) for each in stages)
