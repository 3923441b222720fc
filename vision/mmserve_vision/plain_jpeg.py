"""Decodes a JPEG that needs no conversion straight into its destination.

Pillow decodes to four bytes a pixel, which then have to be packed. Going without measured 30%
sooner. Both use libjpeg-turbo, and give the same pixels.
"""

from collections.abc import Callable
from io import BytesIO
from mmap import mmap

from PIL.JpegImagePlugin import JpegImageFile

from mmserve_vision import jpeg
from mmserve_vision.colour import changes_colours
from mmserve_vision.decode import Admit, guarded_pillow, turn_to_upright
from mmserve_vision.formats import recognise
from mmserve_vision.layout import Size
from mmserve_vision.pixel_shape import uneven_resolution


def decode_plain_jpeg(
    data: bytes, max_pixels: int, admit: Admit, room_for: Callable[[Size], mmap]
) -> Size | None:
    """Writes the packed rows of what `decode` would give. None leaves the file to `decode`."""
    from simplejpeg import decode_jpeg  # it brings numpy, which must follow `prepare_process`

    size = _plain_size(data, max_pixels)
    if not size or size[0] * size[1] > max_pixels:
        return None
    admit(size[0] * size[1])
    room = room_for(size)
    try:
        # Strictly, since libjpeg would fill in what is missing with only a warning.
        height, width, _ = decode_jpeg(data, buffer=room, strict=True).shape
    except (ValueError, MemoryError):
        return None
    return size if size == (width, height) else None


def _plain_size(data: bytes, max_pixels: int) -> Size | None:
    """If it is upright, with square pixels, in sRGB or grey."""
    if recognise(data) != "JPEG" or not data.endswith(jpeg.END):
        return None
    with guarded_pillow(max_pixels):
        try:
            header = JpegImageFile(BytesIO(data))
            is_plain = header.mode in ("RGB", "L") and not changes_colours(header)
        except Exception:  # `decode` words the refusal
            return None
        is_plain &= turn_to_upright(header) is None and not uneven_resolution(header)
    return header.size if is_plain else None
