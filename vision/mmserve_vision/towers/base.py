"""What the engine asks of every tower."""

import re

from torch import Tensor, nn

from mmserve_kernels.lora import Adapters
from mmserve_vision.families.base import BaseFamily
from mmserve_vision.towers.layers import Linears, views_of_linears
from mmserve_vision.towers.vit import VisionTransformer

_ENCODER_PREFIX = re.compile(r"^(model\.)?(vision_tower\.(vision_model\.)?|vision_model\.)")
_PROJECTOR_PREFIX = re.compile(r"^model\.(?=multi_modal_projector\.|connector\.|image_newline$)")


class Tower(nn.Module):
    """An encoder and its projector.

    A forward pass never waits for the device, so a CUDA graph can hold it, and nothing in one
    tile reaches another.
    """

    newline: Tensor | None
    """The learnt row that a layout's NEWLINE stands for."""

    def __init__(self, family: BaseFamily) -> None:
        super().__init__()
        self.encoder = VisionTransformer(family.encoder, family.normalization)
        self.register_parameter("newline", None)
        self._feature_values = family.rows_per_tile * family.text_width

    def forward(self, tiles: Tensor) -> Tensor:
        """Turn uint8 [n, S, S, 3] into [n, rows_per_tile, text_width]."""
        return self.project(self.encoder(tiles))

    def project(self, hidden: Tensor, adapters: Adapters | None = None) -> Tensor:
        raise NotImplementedError

    def projector_linears(self) -> Linears:
        raise NotImplementedError

    def linears(self) -> Linears:
        return self.encoder.linears() | self.projector_linears()

    def checkpoint_views(self) -> dict[str, Tensor]:
        """Where to copy each tensor, by canonical name. What no view covers must be zero."""
        return self.encoder.other_views() | views_of_linears(self.linears())

    @staticmethod
    def canonical_name(name: str) -> str:
        """One name for a tensor, whichever transformers saved it. The decoder's are unchanged."""
        return _PROJECTOR_PREFIX.sub("", _ENCODER_PREFIX.sub("vision_tower.", name))

    def is_unused(self, canonical: str) -> bool:
        """Whether a checkpoint may hold this tensor although no feature depends on it."""
        return canonical.startswith(tuple(f"vision_tower.{part}" for part in self._unused_parts()))

    def scratch_bytes(self, tiles: int, itemsize: int) -> int:
        """A bound on a forward pass's tensors, given an attention that never stores its scores."""
        projector = 2 * self._feature_values * itemsize
        return tiles * (self.encoder.scratch_bytes_per_tile(itemsize) + projector)

    def _unused_parts(self) -> list[str]:
        skipped = range(len(self.encoder.layers), self.encoder.shape.depth)
        return ["embeddings.position_ids", *(f"encoder.layers.{index}." for index in skipped)]
