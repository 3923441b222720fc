import numpy as np
import pytest
import torch
from PIL import Image

from mmserve_kernels.resize import resize
from mmserve_vision.layout import Layout, View
from mmserve_vision.tiles import cut_tiles
from tests.kernels.precision import DEVICE

SIDE = 8
BICUBIC = Image.Resampling.BICUBIC
PIXELS = np.random.default_rng(0).integers(1, 256, (21, 30, 3), dtype=np.uint8)

LAYOUTS = {
    "centre crop": [View(((11, 8),), ((1, 0),))],
    "no resize": [View((), ((22, 13),))],
    "letterbox": [View(((16, 11),), ((0, -2), (8, -2), (0, 6), (8, 6)))],
    "overhang on every side": [View(((3, 2),), ((-2, -3),))],
    "wholly outside": [View(((8, 8),), ((-20, 0), (0, 0), (9, 30)))],
    "grid and overview": [
        View(((20, 14), (16, 16)), ((0, 0), (8, 0), (0, 8), (8, 8))),
        View(((20, 14), (16, 16), (8, 8)), ((0, 0),)),
        View(((8, 8),), ((0, 0),)),
    ],
}


def cut(views):
    layout = Layout((30, 21), tuple(views), ())
    return cut_tiles(torch.from_numpy(PIXELS).to(DEVICE), layout, SIDE, BICUBIC)


@pytest.mark.parametrize("views", LAYOUTS.values(), ids=LAYOUTS)
def test_equals_resizing_and_cropping_with_pillow(views):
    expected = []
    for view in views:
        image = Image.fromarray(PIXELS)
        for size in view.resizes:
            image = image.resize(size, BICUBIC)
        expected += [image.crop((x, y, x + SIDE, y + SIDE)) for x, y in view.corners]

    tiles = cut(views)
    assert tiles.device.type == DEVICE and tiles.is_contiguous()
    np.testing.assert_array_equal(tiles.cpu().numpy(), np.stack(expected), strict=True)


@pytest.mark.parametrize("resample", range(6))
@pytest.mark.parametrize("size", [(30, 21), (4, 21), (21, 21), (1, 2), (900, 1)], ids=str)
def test_padding_in_strips_equals_padding_with_pillow(monkeypatch, size, resample):
    monkeypatch.setattr("mmserve_vision.tiles._STRIP_PIXELS", 100)
    image, side, colour = Image.fromarray(PIXELS).resize(size), max(size), (255, 116, 0)
    square = Image.new("RGB", (side, side), colour)
    square.paste(image, ((side - size[0]) // 2, (side - size[1]) // 2))

    layout = Layout(size, (View(((SIDE, SIDE),), ((0, 0),), colour),), ())
    (tile,) = cut_tiles(torch.tensor(np.asarray(image), device=DEVICE), layout, SIDE, resample)
    np.testing.assert_array_equal(tile.cpu().numpy(), square.resize((SIDE, SIDE), resample))


def test_resizes_that_views_share_are_done_once(monkeypatch):
    sizes = []

    def recording_resize(pixels, size, resample):
        sizes.append(size)
        return resize(pixels, size, resample)

    monkeypatch.setattr("mmserve_vision.tiles.resize", recording_resize)
    cut(LAYOUTS["grid and overview"])
    assert sizes == [(20, 14), (16, 16), (8, 8), (8, 8)]
