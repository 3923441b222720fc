"""A PDF page's own text, spelt as a model that reads the page would write it."""

MAX_PAGE_CHARACTERS = 1 << 15
"""A newspaper's page has about as many."""

_LINE_END_HYPHEN = "\ufffe"  # pdfium's, with the line's end already taken out
_QUOTES_AND_DASHES = "\u2018\u2019\u201c\u201d\u2010\u2013\u2014\u2212"
_RESPELT = str.maketrans(_QUOTES_AND_DASHES, "''\"\"----", _LINE_END_HYPHEN)


def as_read(text: str) -> str:
    """From pdfium's text of a page. Lines are joined, since models write paragraphs."""
    return " ".join(text[:MAX_PAGE_CHARACTERS].translate(_RESPELT).split())
