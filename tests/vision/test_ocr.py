"""GLM-OCR's and PaddleOCR-VL's layouts and tensors at their published sizes, and their memory."""

import math
import shutil
from itertools import accumulate

import pytest
import torch
import transformers
from torch.profiler import ProfilerActivity, profile

from mmserve.models.model import Model
from mmserve_vision.families.registry import build_tower
from mmserve_vision.families.whole import Grid
from tests.checkpoints import pillow_processor, published
from tests.checkpoints.published_ocr import PUBLISHED, save_published
from tests.vision.test_qwen import sizes, spec_of

each_model = pytest.mark.parametrize("name", PUBLISHED)


@pytest.mark.parametrize(
    ("name", "kind", "tokens"), [("glm-ocr", "Glm46V", 6030), ("paddleocr-vl", "PaddleOCRVL", 1230)]
)
def test_layouts_are_those_of_transformers_and_fit_the_plan(tmp_path, name, kind, tokens):
    family = spec_of(save_published(name, tmp_path)).vision
    processor = pillow_processor(kind).from_pretrained(tmp_path)
    for width, height in sizes(1000):
        layout = family.layout((width, height), "auto")
        assert 4 * layout.tokens == processor.get_number_of_image_patches(height, width, {})
        assert layout.tokens <= family.max_rows
        assert family.work(layout, 2).slots <= family.max_tiles
    assert family.layout((4000, 3000), "auto").tokens == tokens
    with pytest.raises(ValueError, match=r"a 201x1 image .* at most 200 times"):
        family.layout((201, 1), "auto")


def assert_has_the_tensors_of_transformers(folder):
    model = Model(spec_of(folder, disable_speculation=True))  # transformers leaves the MTP head out
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        theirs = transformers.AutoModelForImageTextToText.from_config(config)
    views = model.decoder.checkpoint_views() | model.tower.checkpoint_views()
    assert {name: view.shape for name, view in views.items()} == {
        model.canonical_name(name): tensor.shape for name, tensor in theirs.named_parameters()
    }
    assert [model.spec.decoder.attention[0].rope.axes.count(n) for n in range(3)] == [16, 24, 24]


@each_model
def test_the_published_models_have_the_tensors_of_transformers(tmp_path, name):
    assert_has_the_tensors_of_transformers(save_published(name, tmp_path))


@published.needed
def test_so_has_glm_ocrs_own_config(tmp_path):
    save_published("glm-ocr", tmp_path)
    shutil.copyfile(published.FOLDER / "zai-org--GLM-OCR" / "config.json", tmp_path / "config.json")
    assert_has_the_tensors_of_transformers(tmp_path)


@each_model
@pytest.mark.parametrize("slice_patches", [16384, 256])
def test_scratch_bytes_bounds_the_peak(checkpoint, monkeypatch, name, slice_patches):
    for module in "native", "native_layers":
        monkeypatch.setattr(f"mmserve_vision.towers.{module}.SLICE_PATCHES", slice_patches)
    family = spec_of(checkpoint(name), max_pixels=500 * 14**2).vision
    tower, side = build_tower(family), math.isqrt(family.pass_rows)
    grid = Grid(1, side, side)
    before = tower.embed(torch.zeros(1, 14 * side, 14 * side, 3, dtype=torch.uint8), grid)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        tower.advance(before.clone(), tower.pack((grid,)), range(tower.depth))
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = max(accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))
    assert peak <= tower.scratch_bytes(1, 4) <= 2 * peak


def test_remembered_positions_change_nothing_and_fit_the_plan(checkpoint, monkeypatch):
    monkeypatch.setattr("mmserve_vision.towers.native._KNOWN_PATCHES", 64)
    tower = build_tower(spec_of(checkpoint("paddleocr-vl")).vision)
    torch.manual_seed(0)
    for weight in tower.parameters():
        weight.data.normal_()

    def embed(rows, columns):
        side = tower.family.square_side
        pixels = torch.zeros(1, side * rows, side * columns, 3, dtype=torch.uint8)
        return tower.embed(pixels, Grid(1, rows, columns))

    sizes = [(2, 8), (2, 8), (8, 2), (3, 8), (8, 2)]
    found = [embed(*size) for size in sizes]
    assert tower._last_stretched.cache_info().hits == 2
    assert tower._last_stretched(8, 2).nbytes == tower.kept_bytes(4)
    monkeypatch.setattr("mmserve_vision.towers.native._KNOWN_PATCHES", 0)
    assert all(torch.equal(own, embed(*size)) for own, size in zip(found, sizes, strict=True))
