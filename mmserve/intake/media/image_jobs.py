"""What an image decoder is asked, and what it answers."""

from msgspec import Struct

from mmserve_vision.layout import Rgb, Size
from mmserve_vision.paging import Drawing, Inches, Spans


class Shrinking(Struct, frozen=True, array_like=True):
    original: Size
    resizes: tuple[tuple[Rgb | None, Size], ...]
    resample: int


class Need(Struct, array_like=True):
    pixels: int
    seconds: float


class Page(Struct, frozen=True, array_like=True):
    """What makes up the pixels of an image's file."""

    number: int = 0
    drawing: Drawing | None = None
    """For a PDF."""
    shrinking: Shrinking | None = None
    """For a huge image."""


FIRST_PAGE = Page()


class Count(Struct, frozen=True, array_like=True):
    """Asks for a file's `Contents`."""

    spans: Spans
    most: int
    """If more pages than this are chosen, none is measured."""


class Contents(Struct, frozen=True, array_like=True):
    pages: int = 1
    inches: dict[int, Inches] = {}
    """For each chosen page of a PDF."""


class Job(Struct, array_like=True):
    """Comes with a memfd that holds the file."""

    max_pixels: int
    max_whole_pixels: int
    """A larger image is checked and measured, but its pixels are sent only if they are shrunk."""
    faults: tuple[str, ...]
    page: Page | None = None
    count: Count | None = None
    allowance: Need | None = None
    """An image that needs more is not decoded, and the result says what it does need."""


class Result(Struct, array_like=True):
    """Comes with a memfd of packed RGB rows, if `has_pixels`. The greeting at start is empty."""

    size: Size = (0, 0)
    refusal: str | None = None
    contents: Contents = Contents()
    need: Need | None = None
    has_pixels: bool = False
    text: str = ""
    """The text layer of a PDF's page."""
