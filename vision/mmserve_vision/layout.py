"""What a model does with an image of a given size: the one record that prompt and tower follow."""

from typing import Literal, NamedTuple

from msgspec import Struct

Detail = Literal["low", "auto"]
Size = tuple[int, int]  # width, height
Box = tuple[int, int, int, int]  # left, top, right, bottom

NEWLINE = -1
"""In a list of feature rows: the family's learnt end-of-row vector instead of a tile's row."""


class Sizing(Struct, frozen=True):
    """A request's own bounds on an image's area, for a family that keeps an image's resolution."""

    min_pixels: int | None = None
    max_pixels: int | None = None


class View(Struct, frozen=True, array_like=True):
    """The image after a chain of resizes, and the square tiles that are cut from it."""

    resizes: tuple[Size, ...]
    corners: tuple[tuple[int, int], ...]
    """Each tile's left and top. What a tile holds beyond the picture is black.

    There are none for a tower that takes the view whole.
    """


class Layout(Struct, frozen=True, array_like=True):
    size: Size
    views: tuple[View, ...]
    pieces: tuple[str | int, ...]
    """What replaces the image's marker in a prompt: text, and runs of so many feature rows."""

    @property
    def tiles(self) -> int:
        return sum(len(view.corners) for view in self.views)

    @property
    def tokens(self) -> int:
        """The number of feature rows in the prompt; the text between them is not counted."""
        return sum(piece for piece in self.pieces if isinstance(piece, int))


def tile_regions(layout: Layout, tile_size: int) -> list[list[Box]]:
    def box(x: int, y: int, resized: Size) -> Box:
        left, right = _span(x, tile_size, resized[0], layout.size[0])
        top, bottom = _span(y, tile_size, resized[1], layout.size[1])
        return left, top, right, bottom

    return [[box(x, y, view.resizes[-1]) for x, y in view.corners] for view in layout.views]


def _span(start: int, length: int, resized: int, original: int) -> list[int]:
    return [round(min(max(at / resized, 0), 1) * original) for at in (start, start + length)]


class Work(NamedTuple):
    """What it takes to encode one layout."""

    slots: int
    """Of the feature cache."""
    stages: tuple[int, ...]
    """The operations of each part after which the tower can pause: a tile, or a layer."""
    staged_bytes: int
    """Held from the pixels' arrival until the last stage."""
