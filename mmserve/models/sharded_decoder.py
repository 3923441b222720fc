"""One rank's part of the decoder. The ranks add up after the mixer, the MLP and the head."""

import torch
from torch import Tensor, nn

from mmserve.models.decoder import Decoder
from mmserve.models.decoder_spec import DecoderSpec
from mmserve.models.layers.projection import AllReduce
from mmserve.models.sharding import Share
from mmserve.models.spec import Shard
from mmserve_kernels.matmul.linear import linear
from mmserve_kernels.matmul.lora_matrices import OwnMatrices, replace_products


class ShardedDecoder(Decoder):
    """All ranks' weights have the same shapes, so that their memory plans are the same."""

    _all_reduce: AllReduce

    def __init__(self, spec: DecoderSpec, shard: Shard) -> None:
        super().__init__(spec)
        for _, block in self.blocks():
            block.divide(shard)
        vocabulary, hidden = spec.vocab_size, spec.hidden_size
        rows = -(-vocabulary // shard.ranks)
        self._first_token = shard.rank * rows
        start = min(self._first_token, vocabulary - rows)  # the last may overlap the one before
        self.head_tokens = range(start, start + rows)
        self._head_share = Share((vocabulary, hidden), self.head_tokens, range(hidden))
        if self.head is not None:
            self.head = nn.Parameter(torch.empty(rows, hidden), requires_grad=False)

    def connect(self, all_reduce: AllReduce) -> None:
        self._all_reduce = all_reduce
        for projection in self.linears():
            projection.all_reduce = all_reduce
        for layer in [*self.layers, self.mtp.layer] if self.mtp else self.layers:
            for module in layer.partial_sums():
                module.register_forward_hook(lambda _, __, output: all_reduce(output))

    def _tensor_shares(self) -> dict[str, Share]:
        return super()._tensor_shares() | {"lm_head.weight": self._head_share}

    def head_row(self, token: int) -> Tensor:
        row = self.norm.new_zeros(len(self.norm), dtype=torch.float32)
        if self._first_token <= token < self.head_tokens.stop:
            row.copy_(self._head_weight[token - self.head_tokens.start])
        return self._all_reduce(row)

    @property
    def _head_weight(self) -> Tensor:
        return self.embedding[self._head_share.rows] if self.head is None else self.head

    def _apply_head(self, x: Tensor, heads: OwnMatrices | None, out: Tensor) -> Tensor:
        own, tokens = linear(x, self._narrowed_head or self._head_weight), self.head_tokens
        if heads:
            replace_products(x, own, heads)
        out.zero_()[:, self._first_token : tokens.stop] = own[:, self._first_token - tokens.start :]
        return self._all_reduce(out)
