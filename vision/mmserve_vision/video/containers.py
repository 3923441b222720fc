"""Tells a video file's container from its first bytes, so that FFmpeg never has to guess.

Some of the formats that it would guess are lists of other files or of URLs, which it then opens.
"""

import re
from collections.abc import Callable
from typing import NamedTuple


class BadVideo(ValueError):
    """A video that cannot be used. The message is for its sender, and quotes nothing from it."""


class Container(NamedTuple):
    name: str
    signature: bytes  # A regular expression for the start of the file.
    demuxer: str
    stated_length: Callable[[bytes], int]
    """Where the file says that it ends. FFmpeg would take a part of it for the whole."""


def _mp4_length(data: bytes) -> int:
    """What follows the last known box may be a camera's own, in any form."""
    end = 0
    while data[end + 4 : end + 8] in _MP4_BOXES:
        size = int.from_bytes(data[end : end + 4])
        if size == 1:
            size = int.from_bytes(data[end + 8 : end + 16])
        if size < 8:  # 0 is the rest of the file
            break
        end += size
    return end


def _matroska_length(data: bytes) -> int:
    """A header and a segment, each an id of four bytes and a size. A live recording has no size."""
    end = 0
    for _ in range(2):
        width = 9 - int.from_bytes(data[end + 4 : end + 5]).bit_length()
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(data[end + 4 : end + 4 + width]) & unknown
        end += 4 + width + (0 if size == unknown else size)
    return end


def _avi_length(data: bytes) -> int:
    size = int.from_bytes(data[4:8], "little")
    return 0 if size == 0xFFFFFFFF else 8 + size


_MP4_BOXES = frozenset(b"ftyp moov mdat moof free skip wide uuid meta styp sidx".split())
_CONTAINERS = (
    Container("MP4 or MOV", rb".{4}(ftyp|moov|mdat|wide|free)", "mov", _mp4_length),
    Container("WebM or MKV", rb"\x1a\x45\xdf\xa3", "matroska", _matroska_length),
    Container("AVI", rb"RIFF.{4}AVI ", "avi", _avi_length),
)
_COMMON_MISTAKES = {
    rb"(?i).*<(!doctype html|html)": "this is an HTML page; send the video file itself",
    rb"#EXTM3U|ffconcat|.*<MPD": "this is a playlist, whose entries are never opened",
    rb"\xff\xd8\xff|\x89PNG|GIF8": "this is an image; send it as one, or in a list of frames",
    rb"ID3|fLaC|RIFF.{4}WAVE": "this is an audio file, with no video stream",
}


def identify(data: bytes) -> Container:
    if not data:
        raise BadVideo("the video is empty")
    start = data[:1024]
    for kind in _CONTAINERS:
        if re.match(kind.signature, start, re.DOTALL):
            if kind.stated_length(data) > len(data):
                raise BadVideo(f"the {kind.name} file is truncated after {len(data)} bytes")
            return kind
    for signature, advice in _COMMON_MISTAKES.items():
        if re.match(signature, start, re.DOTALL):
            raise BadVideo(advice)
    raise BadVideo("the data is not a video in a supported format (MP4, MOV, WebM, MKV, AVI)")
