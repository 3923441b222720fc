"""Reading PDFs with pdfium, which importing this loads. `paging.py` has what needs no codec."""

from mmserve_vision.pdf.document import Pdf

__all__ = ["Pdf"]
