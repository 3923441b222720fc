"""Draws one page of a PDF, and refuses one of which pdfium would leave something out."""

import ctypes
import math
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import pypdfium2 as pdfium
import pypdfium2.raw as c
from PIL import Image

from mmserve_vision.formats import BadImage
from mmserve_vision.layout import Size
from mmserve_vision.paging import Drawing
from mmserve_vision.pdf.fonts import checked_text, is_visible
from mmserve_vision.pdf.text import as_read

_STAMP = (ctypes.c_ushort * 6)(*b"Stamp")  # in UTF-16


class _Picture(NamedTuple):
    handle: Any
    size: Size
    density: float
    """Pixels a point."""


def stamp_fields(page: pdfium.PdfPage) -> None:
    """pdfium draws a field only as part of its form, which merged files and our copies lack."""
    for index in range(c.FPDFPage_GetAnnotCount(page)):
        annotation = c.FPDFPage_GetAnnot(page, index)
        if c.FPDFAnnot_GetSubtype(annotation) == c.FPDF_ANNOT_WIDGET:
            c.FPDFAnnot_SetStringValue(annotation, b"Subtype", _STAMP)
        c.FPDFPage_CloseAnnot(annotation)


def render(page: pdfium.PdfPage, drawing: Drawing, admit: Callable[[Size], None]) -> Image.Image:
    """`admit` is told the size of the largest picture, or of the result, before any is decoded.

    The result's `info["text"]` is the page's text layer.
    """
    size, (pictures, runs, is_scan) = drawing.size, _survey(page)
    if is_scan and not drawing.enlarges_scans:
        density = max(picture.density for picture in pictures)
        width, height = (max(1, round(side * density)) for side in page.get_size())
        size = min(size, (width, height), key=math.prod)
    admit(max([size, *(picture.size for picture in pictures)], key=math.prod))
    text = checked_text(page, runs)
    image = draw(page, size)
    image.info["text"] = as_read(text)
    if is_scan and image.getextrema() == ((255, 255),) * 3:
        _check_pictures(pictures)
    return image


def draw(page: pdfium.PdfPage, size: Size) -> Image.Image:
    """Its crop box, upright, on white, with its annotations and fields."""
    with closing(pdfium.PdfBitmap.new_native(*size, c.FPDFBitmap_BGR)) as bitmap:
        bitmap.fill_rect((255, 255, 255, 255), 0, 0, *size)
        c.FPDF_RenderPageBitmap(bitmap, page, 0, 0, *size, 0, c.FPDF_ANNOT)
        return bitmap.to_pil()


def _check_pictures(pictures: list[_Picture]) -> None:
    for picture in pictures:
        if not (bitmap := c.FPDFImageObj_GetBitmap(picture.handle)):
            raise BadImage("the scan on the page is damaged")
        c.FPDFBitmap_Destroy(bitmap)


def _survey(page: pdfium.PdfPage) -> tuple[list[_Picture], list[Any], bool]:
    """Its pictures, its visible runs of text, and whether it shows only pictures."""
    pictures, runs, shows_more = [], [], c.FPDFPage_GetAnnotCount(page) > 0
    objects = (c.FPDFPage_GetObject(page, index) for index in range(c.FPDFPage_CountObjects(page)))
    for each, kind, outer in _leaves(objects, pdfium.PdfMatrix()):
        if kind == c.FPDF_PAGEOBJ_IMAGE:
            width, height, place = ctypes.c_uint(), ctypes.c_uint(), _place(each, outer)
            c.FPDFImageObj_GetImagePixelSize(each, width, height)
            across, down = math.hypot(place.a, place.b), math.hypot(place.c, place.d)
            if 0 < across * down < math.inf:
                density = max(width.value / across, height.value / down)
                pictures.append(_Picture(each, (width.value, height.value), density))
        elif kind != c.FPDF_PAGEOBJ_TEXT:
            shows_more = True
        elif is_visible(each):
            runs.append(each)
    return pictures, runs, bool(pictures) and not (runs or shows_more)


def _leaves(objects: Iterator[Any], outer: pdfium.PdfMatrix) -> Iterator[tuple[Any, int, Any]]:
    for each in objects:
        if (kind := c.FPDFPageObj_GetType(each)) == c.FPDF_PAGEOBJ_FORM:
            indices = range(c.FPDFFormObj_CountObjects(each))
            inner = (c.FPDFFormObj_GetObject(each, index) for index in indices)
            yield from _leaves(inner, _place(each, outer))
        else:
            yield each, kind, outer


def _place(page_object: Any, outer: pdfium.PdfMatrix) -> pdfium.PdfMatrix:
    c.FPDFPageObj_GetMatrix(page_object, matrix := c.FS_MATRIX())
    return pdfium.PdfMatrix.from_raw(matrix).multiply(outer)
