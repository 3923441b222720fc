"""From pixels to rows of the feature pool. Tiles of different requests share a tower batch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mmserve.engine.plan import Encode
from mmserve.runner.buckets import Buckets
from mmserve.runner.graphs import Graphs
from mmserve.runner.store import Store
from mmserve.runner.transfer import to_device
from mmserve_vision.families import Family
from mmserve_vision.layout import Layout
from mmserve_vision.tiles import cut_tiles


@dataclass(slots=True)
class Picture:
    """An image that awaits the tower: whole at first, and in tiles once a step has needed it."""

    data: Tensor
    is_cut: bool = False


def grey_picture(family: Family) -> tuple[Picture, Layout]:
    """A built-in image, of a size that has to be resized both ways."""
    width, height = 61, 47
    pixels = torch.full((height, width, 3), 128, dtype=torch.uint8)
    return Picture(pixels), family.layout((width, height), "low")


class Encoder:
    def __init__(self, store: Store, buckets: Buckets, graphs: Graphs) -> None:
        assert store.spec.vision and store.model.tower
        self._family, self._tower = store.spec.vision, store.model.tower
        self._buckets, self._graphs, self._device = buckets, graphs, store.device
        self._pool = store.features[:-1].unflatten(0, (-1, self._family.rows_per_tile))
        self._newline = store.features[-1]
        batch, side = buckets.tiles[-1], self._family.tile_size
        self._tiles = torch.zeros(batch, side, side, 3, dtype=torch.uint8, device=store.device)
        self._encoded = self._pool.new_empty(batch, *self._pool.shape[1:])

    def warm_up(self) -> None:
        self._cut(*grey_picture(self._family))
        self._graphs.run(self.tower_stage, len(self._tiles))

    def take_over(self) -> None:
        if self._tower.newline is not None:
            self._newline.copy_(self._tower.newline)

    def encode(self, encodes: list[Encode]) -> None:
        tiles = torch.cat([self._cut(f.pixels, f.layout)[start:end] for f, start, end in encodes])
        slots = [slot for features, start, end in encodes for slot in features.slots[start:end]]
        places = to_device(torch.tensor(slots), self._device)
        sizes = self._buckets.split_tiles(len(slots))
        for batch, batch_places in zip(tiles.split(sizes), places.split(sizes), strict=True):
            self._tiles[: len(batch)] = batch
            self._graphs.run(self.tower_stage, len(batch))
            self._pool.index_copy_(0, batch_places, self._encoded[: len(batch)])

    def tower_stage(self, tiles: int) -> None:
        self._encoded[:tiles] = self._tower(self._tiles[:tiles])

    def _cut(self, picture: Picture, layout: Layout) -> Tensor:
        # Resizing is part of the step, so that a fault in it has a suspect.
        if not picture.is_cut:
            pixels, family = picture.data.to(self._device), self._family
            picture.data = cut_tiles(pixels, layout, family.tile_size, family.resample)
            picture.is_cut = True
        return picture.data
