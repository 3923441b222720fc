"""A PDF's pages: counted, drawn, or cut out. Use it in a child process, and on one thread.

pdfium can crash or hang on a file, and is not thread-safe. No script runs: its wheels are built
without a JavaScript engine, and a build that has one needs a platform, which it is not given.
"""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from io import BytesIO
from typing import BinaryIO, Self

import pypdfium2 as pdfium
from PIL import Image

from mmserve_vision.formats import BadImage
from mmserve_vision.layout import Size
from mmserve_vision.paging import Drawing, Inches
from mmserve_vision.pdf.file import DAMAGED, PdfFile
from mmserve_vision.pdf.fonts import MissingLetters, stand_ins, text_of
from mmserve_vision.pdf.page import draw, render, stamp_fields

_POINTS_AN_INCH = 72
_PAGES_AN_OPENING = 16  # pdfium keeps all that it has read until the document is closed
_SPARE_BYTES = 1 << 18  # of a page's copy, for what loading the page has not read
_PROOF_SIZE = 256, 256
# What differs between two savings of the same page, and would defeat every cache.
_DATE_OR_ID = re.compile(rb"(?<=<</CreationDate\(D:)\d+|(?<=/ID\[)<\w+><\w+>(?=\]>>\s+startxref)")


class Pdf:
    """Pages are numbered from 0. Raises BadImage, with a message for the file's sender."""

    def __init__(self, source: bytes | BinaryIO) -> None:
        """It is read only as far as its pages are used."""
        self._file = PdfFile(BytesIO(source) if isinstance(source, bytes) else source)
        self._document, self._uses = self._file.open(), 0

    def __len__(self) -> int:
        return len(self._document)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._document.close()

    def inches(self, number: int) -> Inches:
        """Of its crop box, upright. Nothing that is on the page is read."""
        with _blaming_the_file():
            width, height = self._document.get_page_size(number)
        if not 0 < width * height < math.inf:
            raise BadImage(DAMAGED)
        return width / _POINTS_AN_INCH, height / _POINTS_AN_INCH

    def render(
        self, number: int, drawing: Drawing, admit: Callable[[Size], None] = lambda size: None
    ) -> Image.Image:
        with self._page(number) as page:
            try:
                return render(page, drawing, admit)
            except MissingLetters as error:
                if not error.have_stand_ins:
                    raise
                text = text_of(page)
        self._reopen()  # a document keeps the fonts that it was given
        with stand_ins(), self._page(number) as page:
            image = render(page, drawing, admit)  # first, since it may reveal more of the text
            if text_of(page) != text:  # an ill-described font's codes now mean other letters
                raise MissingLetters("")
            return image

    def extract(self, number: int) -> bytes:
        """A PDF of this page alone, which is drawn the same and has the same text."""
        with self._page(number), self._file.reading_at_most(_SPARE_BYTES):
            copy = self._copy(number)
        if self._file.was_denied:
            copy = self._copy_what_is_drawn(number)
        if b"/OCG" in copy:
            with Pdf(copy) as alone:
                if alone._proof(0) != self._proof(number):
                    copy = self._without_other_pages(number)  # only the catalogue hides layers
        return copy

    def _proof(self, number: int) -> Image.Image:
        with self._page(number) as page:
            return draw(page, _PROOF_SIZE)

    def _copy(self, number: int) -> bytes:
        with pdfium.PdfDocument.new() as copy:
            copy.import_pages(self._document, [number])
            return _DATE_OR_ID.sub(lambda found: re.sub(rb"\w", b"1", found[0]), _saved(copy))

    def _copy_what_is_drawn(self, number: int) -> bytes:
        """Many programs list all of a document's pictures among each page's resources."""
        self._reopen()
        with self._page(number) as page:
            draw(page, _PROOF_SIZE)
            page.get_textpage()
            with self._file.reading_at_most(0):
                return self._copy(number)

    def _without_other_pages(self, number: int) -> bytes:
        with self._file.open() as document:
            for other in reversed(range(len(document))):
                if other != number:
                    del document[other]
            return _saved(document)

    def _reopen(self) -> None:
        self._document.close()
        self._document, self._uses = self._file.open(), 0

    @contextmanager
    def _page(self, number: int) -> Iterator[pdfium.PdfPage]:
        if self._uses == _PAGES_AN_OPENING:
            self._reopen()
        self._uses += 1
        with _blaming_the_file(), closing(self._document[number]) as page:
            stamp_fields(page)
            yield page


@contextmanager
def _blaming_the_file() -> Iterator[None]:
    try:
        yield
    except pdfium.PdfiumError:
        raise BadImage(DAMAGED) from None


def _saved(document: pdfium.PdfDocument) -> bytes:
    document.save(file := BytesIO())
    return file.getvalue()
