"""A tower at native resolution, which keeps an image's patches square by square."""

from collections.abc import Iterable
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from mmserve_kernels.attention.segments import Segments
from mmserve_kernels.matmul.lora import Adapters
from mmserve_kernels.patchify import padded_patch_length, patchify
from mmserve_vision.families.native import NativeFamily
from mmserve_vision.families.whole import Grid
from mmserve_vision.towers.layers import Linear, Linears, parameter, views_of, views_of_linears
from mmserve_vision.towers.native_layers import SLICE_PATCHES, Block, BlockNames
from mmserve_vision.towers.whole import KNOWN_PACKINGS, Packing, WholeTower

_KNOWN_PATCHES = 10240  # a page at 150 dpi, or a 1080p screen


class NativeTower(WholeTower):
    """A family adds its projector, and the names of the tensors before the first block."""

    aligns_corners = False
    """Of the table of positions with those of the image."""

    def __init__(self, family: NativeFamily, names: BlockNames, patch_bias: bool = True) -> None:
        shape = family.encoder
        super().__init__(
            shape.depth, shape.width, shape.heads, shape.merge, shape.rope_theta, (0, 1)
        )
        self.family = family
        patch_values = shape.patch_frames * padded_patch_length(shape.patch_size)
        self.projection = Linear(patch_values, shape.width, patch_bias)
        side = shape.position_side
        self.positions = parameter(side * side, shape.width) if side else None
        self.blocks = [Block(shape, names, index) for index in range(shape.depth)]
        self.registered = nn.ModuleList(self.blocks)
        # Screenshots and pages come in runs of one size.
        self._last_stretched = lru_cache(1)(self._stretched)

    def embed(self, frames: Tensor, grid: Grid, adapters: Adapters | None = None) -> Tensor:
        shape, by = self.family.encoder, self.family.normalization
        squares, dtype = self._squares(frames, grid), self.projection.weight.dtype
        rows = patchify(squares.flatten(0, 1), shape.patch_size, by.scale, by.mean, by.std, dtype)
        # A still image fills every frame of a patch.
        rows = rows.unflatten(0, (len(squares), -1)).expand(-1, shape.patch_frames, -1, -1)
        stream = self.projection(rows.transpose(1, 2).flatten(2).flatten(0, 1))
        if self.positions is not None:
            self._add_positions(stream, grid)
        return stream

    def advance(
        self, stream: Tensor, packing: Packing, layers: range, adapters: Adapters | None = None
    ) -> dict[int, Tensor]:
        update = None
        for layer in layers:
            segments = self._segments(layer, packing)
            update = self.blocks[layer](stream, update, packing.cos_sin, segments, adapters)
        if update is not None:
            stream += update
        return {0: self._project(stream, adapters)} if layers.stop == self.depth else {}

    def layers(self) -> Iterable[nn.Module]:
        return self.blocks

    def linears(self) -> Linears:
        in_blocks = {
            each: names for block in self.blocks for each, names in block.linears().items()
        }
        return in_blocks | self.projector_linears()

    def checkpoint_views(self) -> dict[str, Tensor]:
        views = views_of_linears(self.linears()) | self._own_views()
        for block in self.blocks:
            views |= block.norm_views()
        for norm, name in self.projector_norms().items():
            views |= views_of(name, norm)
        return views

    def pass_rows(self, tiles: int) -> int:
        return self.family.pass_rows * self.square_patches

    def scratch_bytes(self, tiles: int, itemsize: int) -> int:
        shape, patches = self.family.encoder, self.pass_rows(tiles)
        mlp = 3 * shape.width + (1 + 2 * shape.is_gated) * shape.mlp_width
        levels = self.family.feature_levels * self.family.text_width // shape.merge**2
        # The stream lives beside one of these. Its state before the pass counts as staged.
        attention = patches * (4 + 2 * shape.has_qk_norm) * shape.width
        slices = patches * shape.width + min(patches, SLICE_PATCHES) * mlp
        projector = self.family.pass_rows * self._projector_scratch()
        cos_sin = (KNOWN_PACKINGS + 2) * 4 * shape.width // shape.heads
        held = patches * ((shape.width + levels) * itemsize + cos_sin)
        return held + max(attention, slices, projector) * itemsize

    def kept_bytes(self, itemsize: int) -> int:
        return 0 if self.positions is None else _KNOWN_PATCHES * self.width * itemsize

    def _project(self, stream: Tensor, adapters: Adapters | None) -> Tensor:
        """From the last block's output to the feature rows."""
        raise NotImplementedError

    def _projector_scratch(self) -> int:
        """The most elements that `_project` holds at once, for each feature row."""
        return 3 * self.square_patches * self.width

    def _own_views(self) -> dict[str, Tensor]:
        """Of the tensors that belong to no block, and that no adapter changes."""
        raise NotImplementedError

    def _patch_views(self, name: str) -> dict[str, Tensor]:
        """Of the convolution that embeds patches, as [width, 3, frames, side, side]."""
        shape = self.family.encoder
        side = shape.patch_size
        by_frame = self.projection.weight.unflatten(1, (shape.patch_frames, -1))
        filters = by_frame[..., : 3 * side * side].unflatten(2, (side, side, 3))
        return views_of(name, self.projection) | {f"{name}.weight": filters.permute(0, 4, 1, 2, 3)}

    def _squares(self, frames: Tensor, grid: Grid) -> Tensor:
        """[squares, frames, side, side, 3], in the order in which the stream has them."""
        side = self.family.square_side
        squares = frames.view(grid.frames, -1, grid.rows, side, grid.columns, side, 3)
        return squares.permute(0, 2, 4, 1, 3, 5, 6).flatten(0, 2)

    def _segments(self, layer: int, packing: Packing) -> Segments:
        return packing.frames

    def _add_positions(self, stream: Tensor, grid: Grid) -> None:
        is_small = grid.rows * grid.columns * self.square_patches <= _KNOWN_PATCHES
        stretched = (self._last_stretched if is_small else self._stretched)(grid.rows, grid.columns)
        stream.view(grid.frames, *stretched.shape).add_(stretched)

    def _stretched(self, rows: int, columns: int) -> Tensor:
        """The table of positions for a frame of so many squares: [rows, columns, y, x, width]."""
        merge, side = self.family.encoder.merge, self.family.encoder.position_side
        assert self.positions is not None
        square = self.positions.float().view(1, side, side, -1).permute(0, 3, 1, 2)
        size = rows * merge, columns * merge
        stretched = interpolate(square, size, mode="bilinear", align_corners=self.aligns_corners)[0]
        by_square = stretched.unflatten(2, (-1, merge)).unflatten(1, (-1, merge))
        in_order = by_square.permute(1, 3, 2, 4, 0)
        return in_order.to(self.positions.dtype, copy=True, memory_format=torch.contiguous_format)
