"""From pixels to rows of the text decoder's width: an encoder, then a projector."""

from mmserve_vision.families import Family, Gemma3, Idefics3, Qwen
from mmserve_vision.towers.base import Tower
from mmserve_vision.towers.gemma3 import Gemma3Tower
from mmserve_vision.towers.idefics3 import Idefics3Tower
from mmserve_vision.towers.llava import LlavaTower
from mmserve_vision.towers.qwen import QwenTower

__all__ = ["Tower", "build_tower"]


def build_tower(family: Family) -> Tower:
    """The parameters are left uninitialised, and they are the tower's only tensors."""
    if isinstance(family, Qwen):
        return QwenTower(family)
    if isinstance(family, Gemma3):
        return Gemma3Tower(family)
    return Idefics3Tower(family) if isinstance(family, Idefics3) else LlavaTower(family)
