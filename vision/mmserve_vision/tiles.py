"""From an image's pixels to the square tiles that its layout asks for."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from mmserve_kernels.resize import resize
from mmserve_vision.layout import Layout, Size


def cut_tiles(pixels: Tensor, layout: Layout, tile_size: int, resample: int) -> Tensor:
    """Turn uint8 [H, W, 3] into uint8 [layout.tiles, tile_size, tile_size, 3], on its device."""
    after: dict[tuple[Size, ...], Tensor] = {(): pixels}  # Views often share their first resizes.
    tiles = []
    for view in layout.views:
        for done, size in enumerate(view.resizes):
            if (chain := view.resizes[: done + 1]) not in after:
                after[chain] = resize(after[chain[:-1]], size, resample)
        tiles += _slice_tiles(after[view.resizes], view.corners, tile_size)
    return torch.stack(tiles)


def _slice_tiles(picture: Tensor, corners: tuple[tuple[int, int], ...], side: int) -> list[Tensor]:
    """Slices of the picture, which gets a black border where a tile overhangs it."""
    height, width, _ = picture.shape
    left, right = _overhang([x for x, _ in corners], side, width)
    top, bottom = _overhang([y for _, y in corners], side, height)
    if left or right or top or bottom:
        picture = pad(picture, (0, 0, left, right, top, bottom))
    return [picture[top + y : top + y + side, left + x : left + x + side] for x, y in corners]


def _overhang(starts: list[int], side: int, length: int) -> tuple[int, int]:
    return max(0, -min(starts)), max(0, max(starts) + side - length)
