"""A decoder and a tower, with all their weights in one block of memory."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from mmserve.models.decoder import Decoder
from mmserve.models.quantization.layers import quantize
from mmserve.models.spec import ModelSpec
from mmserve_vision.towers import build_tower

_ALIGNMENT = 256


class Model(nn.Module):
    """Has only shapes until it is bound to memory, which another process may own."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        with torch.device("meta"):
            self.decoder = Decoder(spec.decoder)
            if spec.quantization:
                quantize(self.decoder, spec.quantization)
            self.tower = build_tower(spec.vision) if spec.vision else None
        self.requires_grad_(False)

    def layers(self) -> list[nn.Module]:
        """A module of each layer, in the tower and the decoder, that every pass calls."""
        tower_layers = self.tower.encoder.layers if self.tower else ()
        return [*tower_layers, *(layer.qkv for layer in self.decoder.layers)]

    def weight_bytes(self, dtype: torch.dtype) -> int:
        return sum(size for *_, size in self._blocks(dtype))

    def bind(self, memory: Tensor, dtype: torch.dtype) -> None:
        weights, offset = {}, 0
        for name, shape, kind, size in self._blocks(dtype):
            weights[name] = memory[offset : offset + size].view(kind)[: shape.numel()].view(shape)
            offset += size
        self.load_state_dict(weights, assign=True)

    def _blocks(self, dtype: torch.dtype) -> Iterator[tuple[str, torch.Size, torch.dtype, int]]:
        for name, weight in self.state_dict(keep_vars=True).items():
            kind = dtype if isinstance(weight, nn.Parameter) else weight.dtype
            size = weight.numel() * kind.itemsize
            yield name, weight.shape, kind, size + -size % _ALIGNMENT
