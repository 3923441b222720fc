"""From untrusted bytes to upright 8-bit RGB, or to a refusal that says why.

This runs in small decoder processes, one image at a time. It never imports torch, and it imports
a codec only when a file has that codec's signature.
"""

import ctypes
import logging
import os
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from io import BytesIO
from typing import NamedTuple

from PIL import ExifTags, Image
from PIL.ImageFile import ImageFile

from mmserve_vision.colour import has_unsigned_samples, to_srgb

MAX_SIDE = 65535
"""JPEG's and GIF's own limit. A resize's tables and loops grow with the side, not the area."""


class BadImage(ValueError):
    """An image that cannot be used. The message is for its sender, and quotes nothing from it."""


class _Format(NamedTuple):
    name: str
    signature: bytes  # A regular expression for the start of the file.
    module: str
    reader: str


# Nothing else is ever opened: some of Pillow's other formats are decoded by running a program.
_FORMATS = (
    _Format("JPEG", rb"\xff\xd8\xff", "PIL.JpegImagePlugin", "JpegImageFile"),
    _Format("PNG", rb"\x89PNG\r\n\x1a\n", "PIL.PngImagePlugin", "PngImageFile"),
    _Format("WebP", rb"RIFF.{4}WEBP", "PIL.WebPImagePlugin", "WebPImageFile"),
    _Format("AVIF", rb".{4}ftyp(.{4}){0,8}avi[fs]", "PIL.AvifImagePlugin", "AvifImageFile"),
    _Format("HEIC", rb".{4}ftyp(he[iv][cxms]|m[is]f1)", "pillow_heif", "HeifImageFile"),
    _Format("GIF", rb"GIF8[79]a", "PIL.GifImagePlugin", "GifImageFile"),
    _Format("TIFF", rb"II[*+]\0|MM\0[*+]", "PIL.TiffImagePlugin", "TiffImageFile"),
    _Format("BMP", rb"BM", "PIL.BmpImagePlugin", "BmpImageFile"),
)

_COMMON_MISTAKES = {
    rb"(?i).*<(!doctype html|html)": "this is an HTML page; send the image itself",
    rb"(?i).*<svg": "SVG is not supported; render it to PNG first",
    rb"%PDF": "PDF is not supported; render its pages to PNG first",
    rb".{4}ftyp": "this looks like a video; send it as one, or its frames as images",
}

_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def prepare_process() -> None:
    """Call once in a process that exists to decode images."""
    # Keep up to 8 freed blocks of 16 MB, room for a 12-megapixel photo and its upright copy.
    # Faulting in fresh pages measured a fifth of such a photo's decoding time.
    Image.core.set_blocks_max(8)
    Image.preinit()


def decode(data: bytes, max_pixels: int) -> Image.Image:
    """The first frame, loaded: upright, in sRGB, on white, in mode RGB. Not thread-safe."""
    kind = _identify(data)
    failure = f"the {kind.name} image is damaged, or is a variant that is not supported"
    try:
        with _guarded_pillow(max_pixels):
            image = _open(kind, data, max_pixels)
            failure = f"the {kind.name} image is truncated or corrupt"
            image.load()
            turn = _turn_to_upright(image)
            rgb = to_srgb(image, data)
            return rgb if turn is None else rgb.transpose(turn)
    except BadImage:
        raise
    except Image.DecompressionBombError as error:
        count = re.search(r"\d+ pixels", str(error))
        raise _too_large(count[0] if count else "too many pixels", max_pixels) from error
    except MemoryError as error:
        raise BadImage(f"the {kind.name} image needs too much memory to decode") from error
    except Exception as error:  # Codecs raise anything, and their messages may quote the file.
        raise BadImage(failure) from error


def write_pixels(image: Image.Image, fd: int) -> None:
    """Write an RGB image's packed rows, height x width x 3 bytes, at the start of a file."""
    # The encoder behind tobytes(), streamed through a buffer that stays in the CPU's cache. For
    # 12 megapixels it measured 30 ms, against 44 ms for cropped strips and 80 ms for tobytes().
    encoder = Image._getencoder("RGB", "raw", "RGB")
    encoder.setimage(image.im, (0, 0, *image.size))
    os.lseek(fd, 0, os.SEEK_SET)
    encoder.encode_to_file(fd, max(1 << 18, 4 * image.width))
    if os.lseek(fd, 0, os.SEEK_CUR) != image.height * image.width * 3:
        raise OSError("the image's pixels were only partly written")


def _identify(data: bytes) -> _Format:
    if not data:
        raise BadImage("the image is empty")
    start = data[:1024]
    for kind in _FORMATS:
        if re.match(kind.signature, start, re.DOTALL):
            return kind
    for signature, advice in _COMMON_MISTAKES.items():
        if re.match(signature, start, re.DOTALL):
            raise BadImage(advice)
    names = ", ".join(kind.name for kind in _FORMATS)
    raise BadImage(f"the data is not an image in a supported format ({names})")


def _open(kind: _Format, data: bytes, max_pixels: int) -> ImageFile:
    """Read the header and judge it. No pixel is decoded yet."""
    try:
        reader = getattr(import_module(kind.module), kind.reader)
    except ImportError as error:
        raise BadImage(f"this server cannot read {kind.name}: it lacks {kind.module}") from error
    if kind.name == "PNG":  # Pillow allocates an animation's canvas as it opens the file.
        for size in _png_sizes(data):
            _check_size(size, max_pixels)
    elif kind.name == "TIFF":
        _silence_tiff_errors()

    image: ImageFile = reader(BytesIO(data))
    _check_size(image.size, max_pixels)
    if not has_unsigned_samples(image):
        raise BadImage(
            f"the {kind.name} image has signed, 32-bit or floating-point samples, which define "
            "no black and white; convert it to 8 or 16 bits first"
        )
    return image


def _png_sizes(data: bytes) -> Iterator[tuple[int, int]]:
    """The size in each header chunk. There should be one, but Pillow believes the last."""
    offset = 8
    while (name := data[offset + 4 : offset + 8]) not in (b"IDAT", b""):
        if name == b"IHDR":
            yield struct.unpack_from(">II", data, offset + 8)
        offset += 12 + int.from_bytes(data[offset : offset + 4])


def _check_size(size: tuple[int, int], max_pixels: int) -> None:
    width, height = size
    if width * height > max_pixels:
        raise _too_large(f"{width}x{height} = {width * height} pixels", max_pixels)
    if max(size) > MAX_SIDE:
        raise BadImage(f"the image is {width}x{height}; a side may have at most {MAX_SIDE} pixels")


def _too_large(size: str, max_pixels: int) -> BadImage:
    return BadImage(f"the image has {size}; the limit is {max_pixels} (--max-image-pixels)")


def _turn_to_upright(image: Image.Image) -> Image.Transpose | None:
    """Ask after loading: by then TIFF and HEIC have turned themselves and cleared the tag."""
    with suppress(Exception):  # Unreadable EXIF is no reason to refuse good pixels.
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


@contextmanager
def _guarded_pillow(max_pixels: int) -> Iterator[None]:
    """No warnings, and our limit for the readers (GIF, WebP) that allocate as they open."""
    default, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, max_pixels
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = default


@cache
def _silence_tiff_errors() -> None:
    """Pillow and libtiff each describe a bad TIFF on stderr, besides failing."""
    logging.getLogger("PIL.TiffImagePlugin").addHandler(logging.NullHandler())
    with suppress(AttributeError):  # A statically linked libtiff hides its symbols.
        ctypes.CDLL(Image.core.__file__).TIFFSetErrorHandler(None)
