"""The short cut gives exactly what `decode` gives, or leaves the file to it."""

import os
import random
from contextlib import closing

import pytest
from PIL import Image

from mmserve.intake.media.pixel_file import PixelFile
from mmserve_vision.decode import Postponed, decode
from mmserve_vision.plain_jpeg import decode_plain_jpeg
from tests.vision.test_damage import END, JPEGS
from tests.vision.test_decode import IMAGES, LIMIT, SRGB, SWAPPED, encode, exif, noise
from tests.vision.test_decode_fuzz import MAX_PIXELS, mutate


def is_taken(data, max_pixels=LIMIT, likely=(0, 0), admit=lambda pixels: None):
    with closing(PixelFile(likely)) as file:
        if size := decode_plain_jpeg(data, max_pixels, admit, file.room_for):
            expected = decode(data, max_pixels)
            assert size == expected.size
            assert os.pread(file.descriptor, 1 << 30, 0) == expected.tobytes()
        return bool(size)


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(
    "options",
    [
        *JPEGS,
        {"subsampling": 1},
        {"keep_rgb": True, "subsampling": 0},
        {"icc_profile": SRGB},
        {"exif": exif(1)},
    ],
)
def test_ordinary_files_take_it(mode, options):
    for size in (1, 1), (3, 17), (48, 32), (333, 101):
        assert is_taken(encode(noise(*size).convert(mode), "JPEG", **options))


@pytest.mark.parametrize("likely", [(5, 5), (48, 32), (600, 400)], ids=str)
def test_the_file_holds_just_the_image_whatever_size_was_expected(likely):
    assert is_taken(encode(noise(48, 32), "JPEG"), likely=likely)


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(encode(noise(), "JPEG", exif=exif(6)), id="turned"),
        pytest.param(encode(noise(), "JPEG", xmp=b'<a tiff:Orientation="3"/>'), id="turned-by-xmp"),
        pytest.param(encode(noise(), "JPEG", icc_profile=SWAPPED), id="profile"),
        pytest.param(encode(noise().convert("CMYK"), "JPEG"), id="cmyk"),
        pytest.param(encode(Image.new("L", (172, 114)), "JPEG", dpi=(204, 98)), id="fax"),
        pytest.param(encode(noise(), "JPEG")[:-200] + END, id="cut"),
        pytest.param(encode(noise(), "PNG") + END, id="png"),
    ],
)
def test_what_needs_more_than_decoding_is_left(data):
    assert not is_taken(data)


def test_the_limits_hold():
    def postpone(pixels):
        raise Postponed(pixels)

    data = encode(noise(48, 32), "JPEG")
    assert is_taken(data, 48 * 32) and not is_taken(data, 48 * 32 - 1)
    with pytest.raises(Postponed, match=str(48 * 32)):
        is_taken(data, admit=postpone)


@pytest.mark.parametrize("options", JPEGS)
def test_damage_never_makes_the_two_differ(options, capfd, recwarn):
    rng, original = random.Random(str(options)), encode(noise(), "JPEG", exif=exif(1), **options)
    taken = sum(is_taken(mutate(original, rng), MAX_PIXELS) for _ in range(400))
    assert 0 < taken < 400
    assert not recwarn.list
    assert capfd.readouterr() == ("", "")


@pytest.mark.skipif(not IMAGES.is_dir(), reason="MMSERVE_TEST_IMAGES names no folder")
def test_public_files():
    taken = {path.name for path in IMAGES.glob("*/*.jpg") if is_taken(path.read_bytes())}
    assert {"Landscape_1.jpg", "baseline_32x32x8_restarts.jpg"} <= taken
