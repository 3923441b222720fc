"""Opens a PDF, which pdfium then reads through us, an object at a time."""

import ctypes
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import pypdfium2 as pdfium
import pypdfium2.raw as c
from pypdfium2.internal import set_callback

from mmserve_vision.formats import BadImage

DAMAGED = "the PDF is truncated or damaged"
_WHY_UNOPENED = {
    c.FPDF_ERR_PASSWORD: "the PDF is encrypted, and needs a password; remove it first",
    c.FPDF_ERR_SECURITY: "the PDF is encrypted with a certificate or DRM; remove it first",
}
_XFA = (
    "the PDF is a dynamic XFA form, whose pages only Adobe Reader can draw; "
    "print it to an ordinary PDF first"
)
_PORTFOLIO = "the PDF is a portfolio, whose pages are only a cover; send the files that it holds"
_TAIL_BYTES = 1 << 16

_unsupported: set[int] = set()
"""What pdfium has met and cannot show, since the last file was opened."""
_listener = pdfium.PdfUnspHandler()
_listener.handlers["mmserve"] = _unsupported.add
_listener.setup(add_default=False)


class PdfFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._allowance = file, math.inf
        file.seek(0, os.SEEK_END)
        self._access = c.FPDF_FILEACCESS(m_FileLen=file.tell())
        set_callback(self._access, "m_GetBlock", self._read)
        self.was_denied = False
        """Whether the last `reading_at_most` asked for more."""

    def open(self) -> pdfium.PdfDocument:
        _unsupported.clear()
        if not (handle := c.FPDF_LoadCustomDocument(self._access, None)):
            raise BadImage(_WHY_UNOPENED.get(c.FPDF_GetLastError(), DAMAGED))
        document = pdfium.PdfDocument(handle)
        if fault := self._fault(document):
            document.close()
            raise BadImage(fault)
        # With this, loading a page gives an appearance to each field that has none. `init_forms`
        # would warn of a static XFA form, and in a build with a script engine it would start that.
        settings = c.FPDF_FORMFILLINFO(version=2, xfa_disabled=True)
        environment = c.FPDFDOC_InitFormFillEnvironment(document, settings)
        document.formenv = pdfium.PdfFormEnv(environment, settings)
        return document

    @contextmanager
    def reading_at_most(self, size: int) -> Iterator[None]:
        """Beyond it, an object that pdfium has not read before seems to be missing."""
        self._allowance, self.was_denied = size, False
        try:
            yield
        finally:
            self._allowance = math.inf

    def _fault(self, document: pdfium.PdfDocument) -> str | None:
        # pdfium mends a wrong index, as viewers do. But of a file that is cut short it would show
        # blank pages, or a form as it was before it was filled in.
        self._file.seek(max(0, self._access.m_FileLen - _TAIL_BYTES))
        _, end, rest = self._file.read().rpartition(b"%%EOF")
        is_mended = not c.FPDF_DocumentHasValidCrossReferenceTable(document)
        if b" obj" in rest if end else is_mended:
            return DAMAGED
        if c.FPDF_UNSP_DOC_PORTABLECOLLECTION in _unsupported:
            return _PORTFOLIO
        if not len(document):
            return "the PDF has no pages"
        return _XFA if document.get_formtype() == c.FORMTYPE_XFA_FULL else None

    def _read(self, _: None, offset: int, buffer: Any, size: int) -> bool:
        self._allowance -= size
        if self._allowance < 0:
            self.was_denied = True
            return False
        self._file.seek(offset)
        data = self._file.read(size)
        ctypes.memmove(buffer, data, len(data))
        return len(data) == size
