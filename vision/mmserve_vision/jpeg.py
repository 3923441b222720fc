"""Telling a JPEG's harmless damage from the loss of its pixels.

libjpeg fills in whatever a scan lacks, with a warning that Pillow does not pass on.
"""

import re
from collections.abc import Iterator
from io import BytesIO
from itertools import islice
from typing import NamedTuple

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

END = b"\xff\xd9"

_EOI, _SOS = 0xD9, 0xDA
_ARITHMETIC_FRAMES = (0xC9, 0xCA, 0xCB)
_APPLICATIONS = range(0xE0, 0xF0)
# What bears on the colours or the orientation, with the least length at which it can be read.
_HEEDED = {b"JFIF\0": 14, b"Adobe": 12, b"Exif\0\0": 14, b"ICC_PROFILE\0": 14}
_MARKER = re.compile(rb"\xff([\xc0-\xcf\xd9-\xfe])")  # The others have no length, or are data.
_MOST_SEGMENTS = 1 << 16
_COEFFICIENTS = 64
_MID_GREY = {127, 128}
_FEW_ZEROS = 8
_RESTARTS = [bytes([0xFF, marker]) for marker in range(0xD0, 0xD8)]
# Several, since a few bits may by chance end a block as zeros do.
_NOISES = [bytes([first, *range(0x35, 0xFF, 7)]) for first in (0x53, 0xAC, 0xF9)]


class _Segment(NamedTuple):
    marker: int
    start: int
    end: int


def mend(data: bytes) -> bytes:
    """With an end marker, and without the metadata that only a strict reader trips over."""
    kept, at = [], 0
    for marker, start, end in islice(_segments(data), _MOST_SEGMENTS):
        if marker in _APPLICATIONS and not _is_heeded(data[start + 4 : end]):
            kept.append(data[at:start])
            at = end
    return b"".join([*kept, data[at:], END])


def is_whole(image: Image.Image, data: bytes) -> bool:
    """Whether the file holds all that was loaded from it, or from its mended form."""
    last_row = image.crop((0, image.height - 1, *image.size)).tobytes()
    looks_filled_in = set(last_row) <= _MID_GREY
    if data.endswith(END) and not looks_filled_in:
        return True
    segments = list(islice(_segments(data), _MOST_SEGMENTS))
    if segments[-1].marker == _EOI:
        # An arithmetic coder is meant to read zeros beyond its data.
        if not looks_filled_in or any(each.marker in _ARITHMETIC_FRAMES for each in segments):
            return True
        return _is_enough(data[: segments[-1].start], image)
    if not _has_every_scan(image, data, segments):
        return False
    written = len(data.rstrip(b"\0"))
    if len(data) - written <= _FEW_ZEROS:
        return _is_enough(data, image)
    # Zeros may be the unwritten part of a download, which decodes to something too. Or they are a
    # blank margin's code, and then the picture ends just where they do.
    return _is_enough(data[: written + 1], image) or (
        _is_enough(data, image) and not _is_enough(data[:-_FEW_ZEROS], image)
    )


def _is_enough(scans: bytes, image: Image.Image) -> bool:
    """What follows the last scan changes the pixels only if that scan is short."""
    scans, pixels = scans.rstrip(b"\xff"), image.tobytes()
    # A scan that is cut just before a restart marker skips all up to that marker.
    last_scan = scans[scans.rindex(bytes([0xFF, _SOS])) :]
    restart = _RESTARTS[sum(map(last_scan.count, _RESTARTS)) % len(_RESTARTS)]
    padded = (JpegImageFile(BytesIO(mend(scans + noise + restart + noise))) for noise in _NOISES)
    return all(each.tobytes() == pixels for each in padded)


def _segments(data: bytes) -> Iterator[_Segment]:
    """Those of the file's first picture. A scan's data lies between two of them."""
    end = 0
    while found := _MARKER.search(data, end):
        marker, end = found[1][0], found.end()
        if marker == _EOI:
            yield _Segment(marker, found.start(), end)
            return
        end += max(2, int.from_bytes(data[end : end + 2]))
        yield _Segment(marker, found.start(), end)


def _is_heeded(content: bytes) -> bool:
    return any(content.startswith(name) and len(content) >= n for name, n in _HEEDED.items())


def _has_every_scan(image: Image.Image, data: bytes, segments: list[_Segment]) -> bool:
    """Whether each coefficient of each component is given down to its last bit."""
    finished: set[tuple[int, int]] = set()
    for marker, start, end in segments:
        if marker == _SOS:
            *components, first, last, bits = data[start + 5 : end]
            if not image.info.get("progressive"):
                first, last, bits = 0, _COEFFICIENTS - 1, 0
            if not bits & 0x0F:
                finished |= {(each, n) for each in components[::2] for n in range(first, last + 1)}
    return len(finished) == _COEFFICIENTS * len(image.getbands())
