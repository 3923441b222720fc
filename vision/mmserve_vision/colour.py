"""From whatever samples a file holds to what a person sees: 8-bit sRGB on a white page."""

from functools import lru_cache
from io import BytesIO
from itertools import product

from PIL import Image, ImageChops, ImageCms
from PIL.ExifTags import Base as Tag

_PNG_BIT_DEPTH_OFFSET = 24
_TIFF_WHITE_IS_ZERO = 0
_TIFF_UNSIGNED = 1
_MAX_CACHED_PROFILE_BYTES = 4 << 20
_SRGB_TOLERANCE = 2  # In levels: the many profiles that are called sRGB round it differently.


def has_unsigned_samples(image: Image.Image) -> bool:
    """Whether the samples are unsigned and of 16 bits at most, so that their range is known."""
    sample_formats = _tiff_tags(image).get(Tag.SampleFormat, (_TIFF_UNSIGNED,))
    return image.mode not in ("I", "F") and sample_formats[0] == _TIFF_UNSIGNED


def changes_colours(image: Image.Image) -> bool:
    """Whether the profile of an image in mode L or RGB has any effect."""
    return _transform_for(image, image.mode) is not None


def to_srgb(image: Image.Image, data: bytes) -> Image.Image:
    """Convert a loaded image, whose file is `data`. An opaque RGB one is changed in place."""
    colours, alpha = _colours_and_alpha(image, data)
    if transform := _transform_for(image, colours.mode):
        rgb = transform.apply(colours, colours if colours.mode == "RGB" else None)
    else:
        rgb = _in_mode(colours, "RGB")
    if alpha is not None:
        rgb.paste("white", mask=ImageChops.invert(alpha))
    return rgb


def _colours_and_alpha(image: Image.Image, data: bytes) -> tuple[Image.Image, Image.Image | None]:
    """Colours in mode L, RGB or CMYK, which profiles describe, and their opacity, if any."""
    key = image.info.get("transparency")
    if image.mode.startswith("I;16"):
        return _deep_grey(image, key)
    if image.format == "PNG" and key is not None:
        # Pillow scales these samples to 8 bits, but leaves their colour key as it is in the file.
        depth = data[_PNG_BIT_DEPTH_OFFSET]
        if image.mode == "RGB" and depth == 16:
            return image, _deep_colour_key_alpha(image, data, key)
        if image.mode == "L" and depth < 8:
            white = (1 << depth) - 1
            image.info["transparency"] = (key & white) * 255 // white

    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if not image.has_transparency_data:
        return _in_mode(image, mode), None
    with_alpha = _in_mode(image, mode + "A")
    return with_alpha.convert(mode), with_alpha.getchannel("A")


def _deep_grey(image: Image.Image, key: int | None) -> tuple[Image.Image, Image.Image | None]:
    """Scale 12- or 16-bit grey, which Pillow's own conversion would clip to white."""
    import numpy as np  # Slow to import, and few images need it.

    tags = _tiff_tags(image)
    white = (1 << tags.get(Tag.BitsPerSample, (16,))[0]) - 1
    levels = np.linspace(0, 255, white + 1).round().astype(np.uint8)
    if tags.get(Tag.PhotometricInterpretation) == _TIFF_WHITE_IS_ZERO:
        levels = levels[::-1]
    samples = np.asarray(image)
    alpha = None if key is None else Image.fromarray(samples != key).convert("L")
    return Image.fromarray(levels[samples]), alpha


def _deep_colour_key_alpha(image: Image.Image, data: bytes, key: tuple[int, ...]) -> Image.Image:
    """Pillow keeps each sample's high byte. Decoding with the bytes swapped gives the low one."""
    from PIL.PngImagePlugin import PngImageFile

    low_bytes = PngImageFile(BytesIO(data))
    low_bytes.tile = [tile._replace(args="RGB;16L") for tile in low_bytes.tile]
    low_bytes.load()

    def differs(half: Image.Image, shift: int) -> Image.Image:
        half.info["transparency"] = tuple(sample >> shift & 0xFF for sample in key)
        return half.convert("RGBA").getchannel("A")

    return ImageChops.lighter(differs(image, 8), differs(low_bytes, 0))


def _transform_for(image: Image.Image, mode: str) -> ImageCms.ImageCmsTransform | None:
    if not ((profile := image.info.get("icc_profile")) and isinstance(profile, bytes)):
        return None
    is_cached = len(profile) <= _MAX_CACHED_PROFILE_BYTES
    return (_transform if is_cached else _transform.__wrapped__)(profile, mode)


@lru_cache(maxsize=8)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is broken, is for another mode, or is sRGB in effect."""
    try:
        source = ImageCms.getOpenProfile(BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, ValueError):
        return None
    # Judged by what it does to a grid of colours, since a profile's name proves nothing.
    grid = list(product(range(0, 256, 51), repeat=Image.getmodebands(mode)))
    probe = Image.frombytes(mode, (len(grid), 1), b"".join(map(bytes, grid)))
    change = ImageChops.difference(transform.apply(probe), probe.convert("RGB"))
    return transform if max(change.tobytes()) > _SRGB_TOLERANCE else None


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)  # convert() always copies.


def _tiff_tags(image: Image.Image) -> dict:
    return getattr(image, "tag_v2", {})
