"""The head for multi-token prediction: one more layer, which guesses the token after the next."""

from typing import cast

import torch
from torch import Tensor

from mmserve.models.decoder_spec import DecoderSpec
from mmserve.models.layers.attention import Attention
from mmserve.models.layers.block import Block
from mmserve.models.layers.forward_batch import Cache, Rows
from mmserve.models.layers.layer import Layer
from mmserve.models.layers.projection import Projection, empty_weight, normalise
from mmserve_kernels.attention.paged import AttentionBatch
from mmserve_kernels.rope import Places


class MtpHead(Block):
    """A position's input is its final hidden state, and the embedding of the token after it."""

    def __init__(self, decoder: DecoderSpec) -> None:
        super().__init__(decoder)
        hidden = decoder.hidden_size
        self.norms = empty_weight(3, hidden)
        self.join = Projection(2 * hidden, {"eh_proj": hidden}, keeps_precision=True)
        self.layer = Layer(decoder.mtp_layer, decoder)

    def forward(
        self,
        hidden: Tensor,
        embedded: Tensor,
        is_live: Tensor,
        places: Places,
        entries: AttentionBatch,
        cache: Cache,
    ) -> Tensor:
        """Gives the next position's hidden state, which can be fed back."""
        residual, attention = self._joined(hidden, embedded), self._attention
        mixed = hidden.new_zeros(len(hidden), attention.spec.output_size)
        attention.attend(self._projected(residual), places, entries, cache, mixed)
        update = self.layer.finish(Rows(residual, mixed, None, slots=is_live.int() - 1))
        return normalise(update, self.norms[2], self.decoder, residual)

    def remember(self, hidden: Tensor, embedded: Tensor, places: Places, cache: Cache) -> None:
        """Only stores keys and values, which is all that later positions need of these."""
        self._attention.store(self._projected(self._joined(hidden, embedded)), places, cache)

    @property
    def _attention(self) -> Attention:
        return cast(Attention, self.layer.mixer)

    def _projected(self, residual: Tensor) -> Tensor:
        x = self._attention.normalise(residual, self.layer.mixer_norm, None)
        return cast(Tensor, self._attention.input(x, None))

    def _joined(self, hidden: Tensor, embedded: Tensor) -> Tensor:
        pairs = (embedded, self.norms[0]), (hidden, self.norms[1])
        both = torch.cat([normalise(x, gain, self.decoder) for x, gain in pairs], dim=1)
        return cast(Tensor, self.join(both, None))

    def own_views(self) -> dict[str, Tensor]:
        names = "enorm.weight", "hnorm.weight", "shared_head.norm.weight"
        return dict(zip(names, self.norms, strict=True))

    def scratch_bytes(self, tokens: int, itemsize: int) -> int:
        joined = 5 * tokens * self.decoder.hidden_size * itemsize
        return joined + self.layer.scratch_bytes(tokens, itemsize)
