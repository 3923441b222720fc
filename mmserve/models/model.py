"""A decoder and a tower, with all their weights in one block of memory."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mmserve.models.decoder import Decoder
from mmserve.models.layers.projection import Projection
from mmserve.models.loading.mtp import decoder_name
from mmserve.models.quantization.layers import quantize
from mmserve.models.sharded_decoder import ShardedDecoder
from mmserve.models.sharding import Share
from mmserve.models.spec import ModelSpec
from mmserve_kernels.matmul.lora import Sites
from mmserve_vision.families.registry import build_tower
from mmserve_vision.towers.layers import Linear, Norm

_ALIGNMENT = 256


class Site(NamedTuple):
    """One of the checkpoint's linear layers, as a place where an adapter may act."""

    row: int
    inputs: int
    outputs: int
    has_bias: bool
    is_replaceable: bool
    is_norm: bool = False
    """Then it has one input, and can only be replaced."""


class Model(nn.Module):
    """Has only shapes until it is bound to memory, which another process may own."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.progress = nn.Identity()
        """Long work that is no pass calls this, to be seen as `layers` are."""
        with torch.device("meta"):
            self.decoder = (
                ShardedDecoder(spec.decoder, spec.shard) if spec.shard else Decoder(spec.decoder)
            )
            if spec.quantization:
                quantize(self.decoder, spec.quantization)
            self.tower = build_tower(spec.vision) if spec.vision else None
        self.requires_grad_(False)
        self.sites: dict[str, Site] = {}
        """By canonical name, in the order of their rows in the adapters' table."""
        for projection, parts in self.decoder.linears().items():
            self._add_sites(projection, parts)
            projection.needs_plain_input = bool(spec.adapter_slots)
        self.first_tower_site = len(self.sites)
        if self.tower:
            for linear, names in self.tower.linears().items():
                parts = dict.fromkeys(names, len(linear.weight) // len(names))
                self._add_sites(linear, parts, linear in self.tower.projector_linears())
            for norm, name in self.tower.projector_norms().items():
                self._add_norm_site(norm, name)

    def canonical_name(self, saved: str) -> str:
        """One name for a tensor or layer, whichever release of transformers saved it."""
        name = self.tower.canonical_name(saved) if self.tower else saved
        return decoder_name(name, self.spec.decoder)

    def layers(self) -> list[nn.Module]:
        """A module of each layer, in the tower and the decoder, that every pass calls."""
        tower_layers = self.tower.layers() if self.tower else ()
        return [*tower_layers, *(layer.mixer.input for layer in self.decoder.layers), self.progress]

    def linears(self) -> list[Projection | Linear]:
        """Those that have sites, in the order of their rows."""
        return [*self.decoder.linears(), *(self.tower.linears() if self.tower else ())]

    def shares(self) -> list[Share]:
        """Of the decoder's sites, in the order of their rows."""
        return [share for each in self.decoder.linears() for share in each.shares.values()]

    def weight_bytes(self, dtype: torch.dtype) -> int:
        return sum(size for *_, size in self._blocks(dtype))

    def bind(self, memory: Tensor, dtype: torch.dtype) -> None:
        weights, offset = {}, 0
        for name, shape, kind, size in self._blocks(dtype):
            weights[name] = memory[offset : offset + size].view(kind)[: shape.numel()].view(shape)
            offset += size
        self.load_state_dict(weights, assign=True)

    def _add_sites(
        self, layer: Projection | Linear, parts: dict[str, int], is_replaceable: bool = False
    ) -> None:
        assert len(parts) == 1 or not is_replaceable, "an adapter replaces a layer as a whole"
        layer.sites = Sites(len(self.sites), tuple(parts.values()))
        for name, outputs in parts.items():
            has_bias = layer.bias is not None
            self.sites[name] = Site(
                len(self.sites), layer.inputs, outputs, has_bias, is_replaceable
            )

    def _add_norm_site(self, norm: Norm, name: str) -> None:
        row, width = len(self.sites), len(norm.weight)
        norm.sites = Sites(row, (width,))
        self.sites[name] = Site(row, 1, width, norm.bias is not None, True, is_norm=True)

    def _blocks(self, dtype: torch.dtype) -> Iterator[tuple[str, torch.Size, torch.dtype, int]]:
        for name, weight in self.state_dict(keep_vars=True).items():
            kind = dtype if isinstance(weight, nn.Parameter) else weight.dtype
            size = weight.numel() * kind.itemsize
            yield name, weight.shape, kind, size + -size % _ALIGNMENT
