"""The tower of Gemma 4, which keeps an image's patches square by square, and its projector."""

import re
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from mmserve_kernels.clipped.norm import sandwich_norm
from mmserve_kernels.matmul.lora import Adapters
from mmserve_kernels.patchify import padded_patch_length, patchify
from mmserve_vision.families.gemma4.layers import Block
from mmserve_vision.families.gemma4.layout import Gemma4
from mmserve_vision.families.whole import Grid
from mmserve_vision.towers.layers import Linear, Linears, parameter, views_of_linears
from mmserve_vision.towers.whole import KNOWN_PACKINGS, Packing, WholeTower

_EMBEDDER = "vision_tower.patch_embedder"
_SHARED_BOUND = re.compile(r"^(vision_tower\..*\.)(k|v|up)(_proj\.input_m(?:in|ax))$")


class Gemma4Tower(WholeTower):
    def __init__(self, family: Gemma4) -> None:
        shape = family.encoder
        super().__init__(
            shape.depth, shape.width, shape.heads, shape.pool, shape.rope_theta, (1, 0)
        )
        self.family = family
        self.embedding = Linear(3 * shape.patch_size**2, shape.width, bias=False)
        self.positions = parameter(2, shape.positions, shape.width)
        self.blocks = [Block(shape, f"vision_tower.encoder.layers.{n}") for n in range(shape.depth)]
        self.registered = nn.ModuleList(self.blocks)
        self.mean_and_scale = parameter(2, shape.width) if shape.standardizes else None
        self.projection = Linear(shape.width, family.text_width, bias=False)

    def embed(self, frames: Tensor, grid: Grid, adapters: Adapters | None = None) -> Tensor:
        shape, by = self.family.encoder, self.family.normalization
        side, pool = shape.square_side, shape.pool
        squares = frames.view(grid.frames, grid.rows, side, grid.columns, side, 3).transpose(2, 3)
        # The model takes the processor's values on from 0..1 to -1..1.
        red, green, blue = (mean + std / 2 for mean, std in zip(by.mean, by.std, strict=True))
        std = by.std[0] / 2, by.std[1] / 2, by.std[2] / 2
        rows = patchify(
            squares.flatten(0, 2),
            shape.patch_size,
            by.scale,
            (red, green, blue),
            std,
            self.positions.dtype,
        )
        stream = self.embedding(
            rows.flatten(0, 1)[:, : self.embedding.inputs].contiguous(), adapters
        )
        across = self.positions[0, : grid.columns * pool].view(grid.columns, 1, pool, -1)
        down = self.positions[1, : grid.rows * pool].view(grid.rows, 1, pool, 1, -1)
        stream.view(*grid, pool, pool, -1).add_(across + down)
        return stream

    def advance(
        self, stream: Tensor, packing: Packing, layers: range, adapters: Adapters | None = None
    ) -> dict[int, Tensor]:
        done = None
        for layer in layers:
            done = self.blocks[layer](stream, done, packing, adapters)
        sandwich_norm(stream, done, None, self.family.encoder.eps)
        return {0: self._project(stream, adapters)} if layers.stop == self.depth else {}

    def _project(self, stream: Tensor, adapters: Adapters | None) -> Tensor:
        """In fp32 until the norm: the values exceed float16, and the mean nearly cancels them."""
        squares = stream.view(-1, self.square_patches, self.width)
        pooled = squares.mean(1, dtype=torch.float32).mul_(self.width**0.5)
        if self.mean_and_scale is not None:
            pooled.sub_(self.mean_and_scale[0]).mul_(self.mean_and_scale[1])
        normalised = torch.rms_norm(pooled, (self.width,), None, self.family.encoder.eps)
        return self.projection(normalised.to(stream.dtype), adapters)

    def layers(self) -> Iterable[nn.Module]:
        return self.blocks

    def linears(self) -> Linears:
        linears: Linears = {self.embedding: (f"{_EMBEDDER}.input_proj",)}
        for block in self.blocks:
            linears |= block.linears()
        return linears | self.projector_linears()

    def projector_linears(self) -> Linears:
        return {self.projection: ("embed_vision.embedding_projection",)}

    def checkpoint_views(self) -> dict[str, Tensor]:
        views = views_of_linears(self.linears())
        views[f"{_EMBEDDER}.position_embedding_table"] = self.positions
        for block in self.blocks:
            views |= block.other_views()
        if self.mean_and_scale is not None:
            views["vision_tower.std_bias"], views["vision_tower.std_scale"] = self.mean_and_scale
        return views

    @staticmethod
    def canonical_name(name: str) -> str:
        """Layers that share an input share its bounds, so the loader refuses two that differ."""
        name = WholeTower.canonical_name(name)
        if shared := _SHARED_BOUND.match(name):
            return shared[1] + ("gate" if shared[2] == "up" else "q") + shared[3]
        return name

    def pass_rows(self, tiles: int) -> int:
        return self.family.pass_rows * self.square_patches

    def scratch_bytes(self, tiles: int, itemsize: int) -> int:
        shape = self.family.encoder
        # Each image's stream, their joined copy and three updates live beside the attention's
        # tensors or the MLP's. Before that, a patch's pixels are copied and widened.
        layer = 5 * shape.width + max(4 * shape.width, 3 * shape.mlp_width)
        embedding = 3 * shape.width + 3 * padded_patch_length(shape.patch_size)
        cos_sin = (KNOWN_PACKINGS + 2) * 4 * self.head_size
        return self.pass_rows(tiles) * (max(layer, embedding) * itemsize + cos_sin)
