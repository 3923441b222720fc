"""From untrusted bytes to upright 8-bit RGB, or to a refusal that says why.

This runs in small decoder processes, one image at a time. It never imports torch, and it imports
a large codec only when a file has that codec's signature.
"""

import ctypes
import logging
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from importlib import import_module
from io import BytesIO
from typing import NamedTuple

from PIL import ExifTags, Image, PngImagePlugin
from PIL.ImageFile import ImageFile

from mmserve_vision import jpeg, jpeg2000, png, tiff, webp
from mmserve_vision.colour import has_unsigned_samples, to_srgb
from mmserve_vision.formats import FORMATS, BadImage, recognise, why_not_served
from mmserve_vision.layout import MAX_SIDE
from mmserve_vision.paging import Drawing
from mmserve_vision.pixel_shape import true_size, uneven_resolution


class Postponed(Exception):
    """Raised by `decode`'s `admit`, and passed on to its caller."""


Admit = Callable[[int], None]


class _Unopenable(Exception):
    pass


class _Loaded(NamedTuple):
    image: ImageFile
    data: bytes
    resolution: tuple[float, float] | None


_VERDICTS = (BadImage, Postponed, Image.DecompressionBombError, MemoryError)

_MENDERS = {"JPEG": jpeg.mend, "PNG": png.mend, "WebP": webp.mend, "JPEG 2000": jpeg2000.mend}
"""Pillow refuses some damage that a browser overlooks. These undo it, for a second try."""

_IS_WHOLE = {"JPEG": jpeg.is_whole, "PNG": png.is_whole, "JPEG 2000": jpeg2000.is_whole}
"""The other codecs fail by themselves if pixels are missing."""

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
    # numpy would reserve memory for a thread on each core, which counts against a decoder's limit.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"


def decode(
    data: bytes,
    max_pixels: int,
    page: int = 0,
    admit: Admit = lambda pixels: None,
    drawing: Drawing | None = None,
) -> Image.Image:
    """Loaded: upright, with square pixels, in sRGB, on white, in mode RGB. Not thread-safe.

    `page` is below `formats.count_pages`. Of an animation, this is the first frame. `admit` is
    told the number of pixels before they are decoded. A PDF needs a `drawing`.
    """
    kind = recognise(data)
    if kind is None:
        raise BadImage(why_not_served(data))
    if kind == "PDF":
        if not drawing:
            raise BadImage("a PDF is not a single picture; send it as an image")
        return _draw(data, page, drawing, max_pixels, admit)
    try:
        with guarded_pillow(max_pixels):
            kind, data = _select(kind, data, page)
            loaded = _load_or_mend(kind, data, max_pixels, admit)
            if kind in _IS_WHOLE and not _IS_WHOLE[kind](loaded.image, data):
                raise BadImage(f"the {kind} image is truncated: some of its pixels are missing")
            return _as_seen(loaded, max_pixels, admit)
    except (BadImage, Postponed):
        raise
    except Image.DecompressionBombError as error:
        count = re.search(r"\d+ pixels", str(error))
        raise _too_large(count[0] if count else "too many pixels", max_pixels) from error
    except MemoryError as error:
        raise BadImage(f"the {kind} image needs too much memory to decode") from error
    except _Unopenable as error:
        failure = f"the {kind} image is damaged, or is a variant that is not supported"
        raise BadImage(failure) from error
    except Exception as error:  # Codecs raise anything, and their messages may quote the file.
        raise BadImage(f"the {kind} image is truncated or corrupt") from error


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


def _draw(data: bytes, page: int, drawing: Drawing, max_pixels: int, admit: Admit) -> Image.Image:
    from mmserve_vision.pdf import Pdf

    try:
        with Pdf(data) as document:
            return document.render(page, drawing, lambda size: _check_size(size, max_pixels, admit))
    except MemoryError as error:
        raise BadImage("the page needs too much memory to draw") from error


def _select(kind: str, data: bytes, page: int) -> tuple[str, bytes]:
    """A file whose first image is the one to decode, and its format."""
    if kind == "TIFF":
        directory = tiff.find_pages(data)[page]
        if directory is None:
            raise BadImage("the TIFF file is truncated or damaged, and may have had more pages")
        return kind, tiff.starting_at(data, directory)
    if kind == "ICO":  # Pillow would decode a PNG inside it unchecked, and lose its transparency.
        from PIL.IcoImagePlugin import IcoFile

        largest = data[IcoFile(BytesIO(data)).entry[0].offset :]
        if recognise(largest) == "PNG":
            return "PNG", largest
    return kind, data


def _load_or_mend(kind: str, data: bytes, max_pixels: int, admit: Admit) -> _Loaded:
    try:
        return _load(kind, data, max_pixels, admit)
    except Exception as error:
        if isinstance(error, _VERDICTS) or kind not in _MENDERS:
            raise
    return _load(kind, _MENDERS[kind](data), max_pixels, admit)


def _load(kind: str, data: bytes, max_pixels: int, admit: Admit) -> _Loaded:
    try:
        image = _open(kind, data, max_pixels, admit)
    except _VERDICTS:
        raise
    except Exception as error:
        raise _Unopenable from error
    resolution = uneven_resolution(image)  # Loading clears a TIFF's orientation.
    with jpeg2000.bounded_memory(image, data) if kind == "JPEG 2000" else nullcontext():
        image.load()
    return _Loaded(image, data, resolution)


def _open(kind: str, data: bytes, max_pixels: int, admit: Admit) -> ImageFile:
    """Read the header and judge it. No pixel is decoded yet, except an icon's."""
    _, module, name = FORMATS[kind]
    try:
        reader = getattr(import_module(module), name)
    except ImportError as error:
        raise BadImage(f"this server cannot read {kind}: it lacks {module}") from error
    if kind == "PNG":  # Pillow allocates an animation's canvas as it opens the file.
        for size in png.stated_sizes(data):
            _check_size(size, max_pixels, admit)
    elif kind == "TIFF":
        _silence_tiff_errors()

    image: ImageFile = reader(BytesIO(data))
    _check_size(image.size, max_pixels, admit)
    if not has_unsigned_samples(image):
        raise BadImage(
            f"the {kind} image has signed, 32-bit or floating-point samples, which define "
            "no black and white; convert it to 8 or 16 bits first"
        )
    return image


def _as_seen(loaded: _Loaded, max_pixels: int, admit: Admit) -> Image.Image:
    image, data, resolution = loaded
    turn = turn_to_upright(image)
    rgb = to_srgb(image, data)
    if resolution:
        size = true_size(rgb.size, resolution, max_pixels, MAX_SIDE)
        admit(size[0] * size[1])
        rgb = rgb.resize(size, Image.Resampling.BICUBIC)
    return rgb if turn is None else rgb.transpose(turn)


def _check_size(size: tuple[int, int], max_pixels: int, admit: Admit) -> None:
    width, height = size
    if width * height > max_pixels:
        raise _too_large(f"{width}x{height} = {width * height} pixels", max_pixels)
    if max(size) > MAX_SIDE:
        raise BadImage(f"the image is {width}x{height}; a side may have at most {MAX_SIDE} pixels")
    admit(width * height)


def _too_large(size: str, max_pixels: int) -> BadImage:
    return BadImage(f"the image has {size}; the limit is {max_pixels} (--max-image-pixels)")


def turn_to_upright(image: Image.Image) -> Image.Transpose | None:
    """Of a TIFF or a HEIC, ask after loading: by then it has turned itself and cleared the tag."""
    with suppress(Exception):  # Unreadable EXIF is no reason to refuse good pixels.
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


@contextmanager
def guarded_pillow(max_pixels: int) -> Iterator[None]:
    """No warnings, and our limit for the readers (GIF, WebP, ICO) that allocate as they open."""
    defaults = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
    Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = max_pixels, png.MAX_PROFILE_BYTES
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = defaults


@cache
def _silence_tiff_errors() -> None:
    """Pillow and libtiff each describe a bad TIFF on stderr, besides failing."""
    logging.getLogger("PIL.TiffImagePlugin").addHandler(logging.NullHandler())
    with suppress(AttributeError):  # A statically linked libtiff hides its symbols.
        ctypes.CDLL(Image.core.__file__).TIFFSetErrorHandler(None)
