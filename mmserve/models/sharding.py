"""How tensor parallelism divides a decoder: each rank gets some heads, and a part of each MLP."""

from typing import NamedTuple

from msgspec.structs import replace

from mmserve.errors import StartupError
from mmserve.models.spec import DecoderSpec, ModelSpec, Shard


class Share(NamedTuple):
    """The part of one of the checkpoint's linear layers that a rank holds."""

    whole: tuple[int, int]
    """Its outputs and inputs."""
    outputs: range
    inputs: range

    @property
    def rows(self) -> slice:
        return slice(self.outputs.start, self.outputs.stop)

    @property
    def columns(self) -> slice:
        return slice(self.inputs.start, self.inputs.stop)

    @property
    def is_partial_sum(self) -> bool:
        """Then the layer's output is the sum over all ranks."""
        return len(self.inputs) < self.whole[1]


def split_model(spec: ModelSpec, ranks: int) -> list[ModelSpec]:
    """Each rank's model, whose decoder is described as the narrower one that it runs."""
    if ranks == 1:
        return [spec]
    whole = spec.decoder
    if not _divides(whole, ranks):
        sizes = [str(size) for size in range(1, whole.heads + 1) if _divides(whole, size)]
        raise StartupError(
            f"--tp-size {ranks} cannot divide this model's {whole.heads} heads, {whole.kv_heads} "
            f"KV heads and MLP of {whole.mlp_size} evenly. These sizes can: {', '.join(sizes)}"
        )
    own = replace(
        whole,
        heads=whole.heads // ranks,
        kv_heads=max(1, whole.kv_heads // ranks),
        mlp_size=whole.mlp_size // ranks,
    )
    shards = (Shard(rank, ranks, whole.kv_heads) for rank in range(ranks))
    return [replace(spec, decoder=own, shard=shard) for shard in shards]


def _divides(spec: DecoderSpec, ranks: int) -> bool:
    """With fewer KV heads than ranks, several ranks hold a copy of each."""
    fits_kv = spec.kv_heads % ranks == 0 or ranks % spec.kv_heads == 0
    return fits_kv and spec.heads % ranks == 0 and spec.mlp_size % ranks == 0
