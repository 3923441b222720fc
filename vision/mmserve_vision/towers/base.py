"""What the engine asks of every tower."""

import re
from collections.abc import Iterable

from torch import Tensor, nn

from mmserve_vision.towers.layers import Linears, Norm

_ENCODER_PREFIX = re.compile(r"^(model\.)?(vision_tower\.(vision_model\.)?|vision_model\.)")
_MODEL_PREFIX = re.compile(
    r"^model\.(?=multi_modal_projector\.|connector\.|visual\.|embed_vision\.|image_newline$)"
)


class Tower(nn.Module):
    """An encoder and its projector. No pass waits for the device, or mixes two images."""

    def layers(self) -> Iterable[nn.Module]:
        raise NotImplementedError

    def linears(self) -> Linears:
        """All that adapters may act on, the projector's included."""
        raise NotImplementedError

    def projector_linears(self) -> Linears:
        raise NotImplementedError

    def projector_norms(self) -> dict[Norm, str]:
        """By name. An adapter that brings a whole projector brings these too."""
        return {}

    def checkpoint_views(self) -> dict[str, Tensor]:
        """Where to copy each tensor, by canonical name. What no view covers must be zero."""
        raise NotImplementedError

    @staticmethod
    def canonical_name(name: str) -> str:
        """One name for a tensor, whichever transformers saved it. The decoder's are unchanged."""
        return _MODEL_PREFIX.sub("", _ENCODER_PREFIX.sub("vision_tower.", name))

    def as_layer(self, name: str, tensor: Tensor) -> tuple[str, Tensor]:
        """An adapter's tensor as one of `linears` would save it, if the model has it otherwise."""
        return name, tensor

    def is_unused(self, canonical: str) -> bool:
        """Whether a checkpoint may hold this tensor although no feature depends on it."""
        return False

    def pass_rows(self, tiles: int) -> int:
        """The most patches in one pass, of so many tiles if the tower takes tiles."""
        raise NotImplementedError

    def scratch_bytes(self, tiles: int, itemsize: int) -> int:
        """A bound on that pass's tensors, given an attention that never stores its scores."""
        raise NotImplementedError

    def kept_bytes(self, itemsize: int) -> int:
        """A bound on what it remembers from one pass to the next."""
        return 0
