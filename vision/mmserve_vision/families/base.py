"""What every family states about itself."""

from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from mmserve_vision.layout import Detail, Layout, Size, View

Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "relu", "silu"]
Colour = tuple[float, float, float]

MAX_RESIZED_PIXELS = 2**25


class Normalization(Struct, frozen=True):
    """A byte of a tile becomes `(byte * scale - mean) / std`."""

    scale: float
    mean: Colour
    std: Colour


class Encoder(Struct, frozen=True):
    """The shape of a vision transformer over square tiles."""

    style: Literal["clip", "siglip"]
    tile_size: int
    patch_size: int
    width: int
    mlp_width: int
    heads: int
    depth: int
    activation: Activation
    eps: float
    taps: tuple[int, ...]
    """The features are the hidden states after so many layers, side by side."""

    @property
    def grid(self) -> int:
        """Patches along a side. Pixels past the last whole patch are not seen."""
        return self.tile_size // self.patch_size

    @property
    def positions(self) -> int:
        """One for each patch, after CLIP's class token."""
        return self.grid**2 + (self.style == "clip")


class BaseFamily(Struct, frozen=True, tag_field="family"):
    marker: str
    marker_id: int
    resample: int
    normalization: Normalization
    encoder: Encoder
    text_width: int

    @property
    def tile_size(self) -> int:
        return self.encoder.tile_size

    @property
    def tile_flops(self) -> int:
        """Roughly what a tile costs: the encoder's matrix products."""
        encoder = self.encoder
        per_position = 4 * encoder.width * (2 * encoder.width + encoder.mlp_width)
        attention = 4 * encoder.width * encoder.positions
        return max(*encoder.taps, 1) * encoder.positions * (per_position + attention)

    @property
    def rows_per_tile(self) -> int:
        raise NotImplementedError

    @property
    def max_tiles(self) -> int:
        """The most tiles that one image can have."""
        raise NotImplementedError

    def layout(self, size: Size, detail: Detail) -> Layout:
        """Raises ValueError for a shape that cannot be resized in bounded memory."""
        if min(size) < 1:
            raise ValueError(f"a {size[0]}x{size[1]} image has no pixels")
        layout = self._arrange(size, detail)
        for view in layout.views:
            _check_resizes(size, view)
        return layout

    def feature_rows(self, layout: Layout) -> NDArray[np.int32]:
        """For each of the layout's prompt rows: `tile * rows_per_tile + row`, or NEWLINE."""
        return np.arange(layout.tokens, dtype=np.int32)

    def _arrange(self, size: Size, detail: Detail) -> Layout:
        raise NotImplementedError

    def _squeezed(self, *first: Size) -> View:
        """The whole image in one tile, whatever its shape."""
        return View((*first, (self.tile_size, self.tile_size)), ((0, 0),))

    def _corners(self, canvas: Size, left: int = 0, top: int = 0) -> tuple[tuple[int, int], ...]:
        """The tiles that cover a canvas, in reading order."""
        return tuple(
            (left + x, top + y)
            for y in range(0, canvas[1], self.tile_size)
            for x in range(0, canvas[0], self.tile_size)
        )


def _check_resizes(size: Size, view: View) -> None:
    limit = max(MAX_RESIZED_PIXELS, size[0] * size[1])
    previous_height = size[1]
    for width, height in view.resizes:
        # Between the horizontal and the vertical pass, a picture has its old height.
        tallest = max(height, previous_height)
        if width * tallest > limit:
            raise ValueError(
                f"a {size[0]}x{size[1]} image is too long and thin: resizing it for this model "
                f"would take {width}x{tallest} pixels, and the limit is {limit}"
            )
        previous_height = height
