import numpy as np
import pytest
import torch
from PIL.Image import Resampling

from mmserve_kernels.resize import _resize_axis_kernel, resize, resize_pillow, resize_triton
from tests.kernels.precision import DEVICE

MODEL_FILTERS = [Resampling.BILINEAR, Resampling.BICUBIC, Resampling.LANCZOS]
FILTERS = [*MODEL_FILTERS, Resampling.NEAREST, Resampling.BOX, Resampling.HAMMING]


def noise(width, height):
    """Much of it black or white, so that the filters' overshoot has to be clipped."""
    levels = np.random.default_rng(0).integers(-128, 384, (height, width, 3), dtype=np.int16)
    return torch.from_numpy(levels.clip(0, 255).astype(np.uint8))


def assert_equals_pillow(old, new, resample):
    pixels = noise(*old)
    resized = resize_triton(pixels.to(DEVICE), new, resample).cpu()
    assert torch.equal(resized, resize_pillow(pixels, new, resample))


@pytest.mark.parametrize("resample", FILTERS, ids=lambda resample: resample.name)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ((37, 23), (16, 11)),
        ((7, 5), (19, 12)),
        ((24, 9), (9, 14)),
        ((20, 12), (20, 5)),
        ((20, 12), (6, 12)),
        ((9, 9), (9, 9)),
        ((1, 1), (5, 4)),
        ((13, 11), (1, 1)),
    ],
    ids=str,
)
def test_equals_pillow(old, new, resample):
    assert_equals_pillow(old, new, resample)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ((12, 16), (8, 8)),
        ((12, 17), (8, 8)),
        ((4, 8), (12, 9)),
        ((2, 200), (3, 40)),
        ((2, 201), (3, 40)),
        ((2, 201), (3, 210)),
        ((201, 2), (40, 3)),
    ],
    ids=str,
)
def test_passes_run_in_pillows_order_on_each_side_of_its_thresholds(old, new):
    assert_equals_pillow(old, new, Resampling.BICUBIC)


def test_strided_input():
    pixels = noise(9, 14).transpose(0, 1)
    resized = resize_triton(pixels.to(DEVICE), (6, 5), Resampling.BICUBIC).cpu()
    assert torch.equal(resized, resize_pillow(pixels, (6, 5), Resampling.BICUBIC))


@pytest.mark.parametrize(("size", "resample"), [((4, 4), 99), ((0, 4), Resampling.BICUBIC)])
def test_refuses_an_unknown_filter_or_an_empty_size(size, resample):
    with pytest.raises(ValueError, match=r"filter 99|0x4"):
        resize(noise(3, 3).to(DEVICE), size, resample)


@pytest.mark.gpu
@pytest.mark.parametrize("resample", MODEL_FILTERS, ids=lambda resample: resample.name)
@pytest.mark.parametrize("new", [(448, 336), (2048, 1536), (512, 512)], ids=str)
@pytest.mark.parametrize("old", [(1024, 768), (4032, 3024), (3024, 4032), (1, 65535)], ids=str)
def test_equals_pillow_on_photos(old, new, resample):
    assert_equals_pillow(old, new, resample)


@pytest.mark.gpu
def test_one_compiled_kernel_serves_every_size_and_alignment():
    buffer = torch.zeros(64 * 64 * 3 + 1, dtype=torch.uint8, device="cuda")
    for pixels in (buffer[:-1].view(64, 64, 3), buffer[1:].view(64, 64, 3)):
        for size in [(1, 1), (16, 16), (33, 7)]:
            for resample in (Resampling.NEAREST, Resampling.LANCZOS):
                resize(pixels, size, resample)
    compiled, *_ = _resize_axis_kernel.device_caches[torch.cuda.current_device()]
    assert len(compiled) == 1
