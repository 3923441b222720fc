"""The sizes that steps are padded to, so that a few CUDA graphs serve them all."""

from bisect import bisect_left
from typing import NamedTuple

from mmserve_kernels.attention.paged import QUERY_TILE

MAX_GRAPH_TOKENS = 2048
"""A larger step keeps the GPU busy for longer than Python takes to launch it."""

MAX_GRAPH_SQUARES = 1024
"""The same for a tower that takes images whole, in feature rows."""

_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_LEAST_HEAD_ROWS = 32  # a prompt is scored in such slices too
_LEAST_DRAFT_TOKENS = 8
_TOKENS = (32, *range(64, 1024, 64), *range(1024, MAX_GRAPH_TOKENS + 1, 128))
# On an H100, cuBLAS picks slower 16-bit kernels for most multiples of 64 than for one row less.
_UNROUND_TOKENS = tuple(size - 1 if size > 256 and size % 256 else size for size in _TOKENS)
_TILES = (1, 2, 4, 8, 16)
_SPARE_QUERY_TILES = 16  # each prompt in a step may end in a partial one


class Shape(NamedTuple):
    """The room that one pass of the decoder has."""

    tokens: int
    decodes: int
    query_tiles: int
    has_drafts: bool = False
    """Then all its tokens are decodes, and each has a draw."""


class Buckets:
    def __init__(
        self,
        rows: int,
        step_tokens: int,
        tower_tiles: int,
        pads: bool,
        is_fp8: bool = False,
        drafts: bool = False,
    ) -> None:
        self._pads = pads
        streams = _up_to(_ROWS, rows)
        self.head_rows = max(streams[-1], _LEAST_HEAD_ROWS)
        """Logits are computed this many rows at a time, which bounds their memory."""
        self.rows = _up_to(_ROWS, self.head_rows) if drafts else streams
        self.tiles = [size for size in _TILES if size <= tower_tiles]
        self.shapes = [Shape(size, size, 0) for size in streams] + [
            Shape(size, min(size, rows), size // QUERY_TILE + _SPARE_QUERY_TILES)
            for size in _up_to(_TOKENS if is_fp8 else _UNROUND_TOKENS, step_tokens)
        ]
        self.draft_tokens = self.head_rows if drafts else 0
        sizes = (size for size in _ROWS if _LEAST_DRAFT_TOKENS <= size <= self.draft_tokens)
        self.draft_shapes = [Shape(size, size, 0, True) for size in sizes]

    @property
    def max_tokens(self) -> int:
        return max(self.draft_tokens, *(shape.tokens for shape in self.shapes))

    def fit_shape(self, needed: Shape) -> Shape:
        shapes = self.draft_shapes if needed.has_drafts else self.shapes
        for shape in shapes if self._pads else ():
            if (
                shape.tokens >= needed.tokens
                and shape.decodes >= needed.decodes
                and shape.query_tiles >= needed.query_tiles
            ):
                return shape
        return needed

    def fit_rows(self, rows: int) -> int:
        return self.rows[bisect_left(self.rows, rows)] if self._pads else rows

    def split_tiles(self, tiles: int) -> list[int]:
        """Tower batches that add up exactly: a padding tile would cost as much as a real one."""
        sizes = []
        while tiles:
            sizes.append(max(size for size in self.tiles if size <= tiles))
            tiles -= sizes[-1]
        return sizes


def _up_to(sizes: tuple[int, ...], limit: int) -> list[int]:
    """The sizes up to the first that holds the limit."""
    return list(sizes[: bisect_left(sizes, limit) + 1])
