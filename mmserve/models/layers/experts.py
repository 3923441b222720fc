"""The weights of a layer's routed experts."""

from collections.abc import Iterator

from torch import Tensor

from mmserve.models.decoder_spec import DecoderSpec, ExpertsSpec
from mmserve.models.layers.block import Block
from mmserve.models.layers.projection import empty_weight
from mmserve.models.sharding import Share, share_of_inputs, share_of_outputs
from mmserve.models.spec import Shard
from mmserve_kernels.experts import mixture
from mmserve_kernels.experts.routing import Routing
from mmserve_kernels.experts.weights import ExpertWeights


class Experts(Block):
    """Each is a gated MLP. The ranks divide each of them, so that all have the same work."""

    def __init__(self, spec: ExpertsSpec, decoder: DecoderSpec, name: str) -> None:
        super().__init__(decoder)
        self.spec, self.name = spec, name
        self.gate_up = empty_weight(spec.count, 2 * spec.size, decoder.hidden_size)
        self.down = empty_weight(spec.count, decoder.hidden_size, spec.size)
        self.divide(Shard(0, 1))

    def forward(
        self,
        x: Tensor,
        routing: Routing,
        shared: Tensor | None = None,
        shared_gate: Tensor | None = None,
    ) -> Tensor:
        gate_up, down = self.weights("gate_up"), self.weights("down")
        return mixture.apply_experts(
            x, routing, gate_up, down, self.decoder.activation, shared, shared_gate
        )

    def weights(self, matrix: str) -> ExpertWeights:
        return self.get_parameter(matrix)

    def parts(self) -> Iterator[tuple[str, int, str]]:
        """Each linear layer's name in a checkpoint, its expert and its key in `shares`."""
        for expert in range(self.spec.count):
            for part in self.shares:
                yield f"{self.name}.{expert}.{part}", expert, part

    def own_views(self) -> dict[str, Tensor]:
        matrices = dict(zip(self.shares, (*self.gate_up.chunk(2, dim=1), self.down), strict=True))
        return {f"{name}.weight": matrices[part][expert] for name, expert, part in self.parts()}

    def divide(self, shard: Shard) -> None:
        size, hidden = self.spec.size, self.decoder.hidden_size
        up = share_of_outputs(shard, [size], hidden)
        down = share_of_inputs(shard, hidden, size)
        self.shares = {"gate_proj": up, "up_proj": up, "down_proj": down}

    def own_shares(self) -> dict[str, Share]:
        return {f"{name}.weight": self.shares[part] for name, _, part in self.parts()}

    def scratch_bytes(self, tokens: int, itemsize: int) -> int:
        spec, hidden = self.spec, self.decoder.hidden_size
        return mixture.scratch_bytes(tokens, spec.count, spec.active, hidden, spec.size, itemsize)
