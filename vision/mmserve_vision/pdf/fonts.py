"""Fonts that a PDF names but does not embed. pdfium leaves out, in silence, letters that it lacks.

Its own fonts have little more than the letters of Western Europe. Of the system's, it takes only
one of the very name that the file gives, or else one for Chinese, Japanese or Korean.
"""

import ctypes
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import pypdfium2 as pdfium
import pypdfium2.raw as c

from mmserve_vision.formats import BadImage

_LAST_LATIN_1 = 0xFF
_MEANINGFUL = "L", "N", "Sc", "Sm"  # Unicode's letters, numbers, currencies and signs; no ornaments
# What every release of Liberation has of those. For others it may draw a box.
_IN_LIBERATION = re.compile(
    "[\u0100-\u017f\u0218-\u021b\u0386-\u03ce\u0400-\u045f\u0490\u0491"
    "\u2190-\u2194\u221a\u221e\u2248\u2260\u2264\u2265]+"
)


class MissingLetters(BadImage):
    def __init__(self, letters: str) -> None:
        self.have_stand_ins = bool(_IN_LIBERATION.fullmatch(letters))
        wanted = "the Liberation fonts" if self.have_stand_ins else "one for its script"
        super().__init__(
            "the page has text in a font that neither the PDF nor the server has; "
            f"embed its fonts, or install {wanted} on the server"
        )


class _SystemFonts(pdfium.PdfSysfontBase):  # type: ignore[misc]
    offers_stand_ins = False

    def MapFont(self, _: Any, *wanted: Any) -> Any:
        weight, is_italic, charset, pitch, _name, is_exact = wanted
        found = super().MapFont(_, *wanted)
        if found or not self.offers_stand_ins or charset == c.FXFONT_SYMBOL_CHARSET:
            return found
        kind = b"Serif" if pitch & c.FXFONT_FF_ROMAN else b"Sans"
        name = ctypes.create_string_buffer(b"Liberation " + kind)
        return super().MapFont(_, weight, is_italic, charset, pitch, name, is_exact)


_system_fonts = _SystemFonts()
_system_fonts.setup()


@contextmanager
def stand_ins() -> Iterator[None]:
    """Only for a page that needs them, so that all others look the same on every machine."""
    _system_fonts.offers_stand_ins = True
    try:
        yield
    finally:
        _system_fonts.offers_stand_ins = False


def text_of(page: pdfium.PdfPage) -> str:
    """Without its spaces, which depend on the letters' widths."""
    with closing(page.get_textpage()) as text:
        return "".join(text.get_text_range().split())


def checked_text(page: pdfium.PdfPage, runs: Iterable[Any]) -> str:
    """The page's text, unless some of it has no font."""
    for run in runs:
        _give_a_width(run)
    with closing(page.get_textpage()) as text:
        if not any(map(_needs_a_font, written := text.get_text_range())):
            return str(written)
        seen, missing = set(), ""
        for index in range(text.count_chars()):
            code = c.FPDFText_GetUnicode(text, index)
            if code > 0xFFFF or not _needs_a_font(chr(code)):
                continue
            if not is_visible(run := c.FPDFText_GetTextObject(text, index)):
                continue
            font = c.FPDFTextObj_GetFont(run)
            if (glyph := (ctypes.cast(font, ctypes.c_void_p).value, code)) not in seen:
                seen.add(glyph)
                missing += chr(code) * _lacks(font, code)
    if missing:
        raise MissingLetters(missing)
    return str(written)


def is_visible(page_object: Any) -> bool:
    """OCR software lays invisible text over a scan."""
    return bool(c.FPDFTextObj_GetTextRenderMode(page_object) != c.FPDF_TEXTRENDERMODE_INVISIBLE)


def _give_a_width(run: Any) -> None:
    """pdfium lists no text of a run that draws nothing, be it a space or a missing letter."""
    left, bottom, right, top = (ctypes.c_float() for _ in range(4))
    c.FPDFPageObj_GetBounds(run, left, bottom, right, top)
    if left.value == right.value:
        mode = c.FPDFTextObj_GetTextRenderMode(run)
        c.FPDFTextObj_SetTextRenderMode(run, c.FPDF_TEXTRENDERMODE_STROKE)
        c.FPDFPageObj_SetStrokeWidth(run, 1)
        c.FPDFPageObj_Transform(run, 1, 0, 0, 1, 0, 0)  # which measures it again
        c.FPDFTextObj_SetTextRenderMode(run, mode)


def _needs_a_font(character: str) -> bool:
    is_beyond = ord(character) > _LAST_LATIN_1
    return is_beyond and unicodedata.category(character).startswith(_MEANINGFUL)


def _lacks(font: Any, code: int) -> bool:
    c.FPDFFont_GetFontData(font, None, 0, length := ctypes.c_size_t())  # Type 3 has none
    is_substitute = length.value and not c.FPDFFont_GetIsEmbedded(font)
    return bool(is_substitute) and not c.FPDFFont_GetGlyphPath(font, code, 12)
