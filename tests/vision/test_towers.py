"""Each tower's features against transformers', from the same checkpoint and picture."""

from functools import cache
from itertools import accumulate

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.profiler import ProfilerActivity, profile

from mmserve_vision.families.registry import build_tower, read_family
from mmserve_vision.resampling import bilinear_taps, blend
from mmserve_vision.tiles import cut_tiles
from mmserve_vision.towers.base import Tower
from tests import checkpoints
from tests.kernels.precision import DEVICE

TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}

every_model = pytest.mark.parametrize("name", checkpoints.TILED_MODELS)


class Checkpoint:
    def __init__(self, folder):
        self.settings = checkpoints.saved_settings(folder)
        self.family = read_family(*self.settings)
        self.tensors = load_file(folder / "model.safetensors")
        self.oracle = checkpoints.Oracle(folder)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda name: Checkpoint(checkpoints.build(name, tmp_path_factory.mktemp(name))))


def load_tower(family, tensors, dtype=torch.float32, device=DEVICE):
    """As the engine does it: built without memory, given zeros, then filled through views."""
    with torch.device("meta"):
        tower = build_tower(family)
    zeros = {
        name: torch.zeros(parameter.shape, dtype=dtype, device=device)
        for name, parameter in tower.named_parameters()
    }
    tower.load_state_dict(zeros, assign=True)
    views = tower.checkpoint_views()
    for name, tensor in tensors.items():
        canonical = tower.canonical_name(name)
        if canonical in views:
            assert views[canonical].shape == tensor.shape and not tower.is_unused(canonical)
            views.pop(canonical).copy_(tensor)
        elif not any(part in name for part in ("language_model", "text_model", "lm_head")):
            assert tower.is_unused(canonical), name
    assert not views
    return tower


def our_features(tower, family, image):
    layout = family.layout(image.size, "auto")
    pixels = torch.tensor(np.asarray(image), device=DEVICE)
    rows = tower(cut_tiles(pixels, layout, family.tile_size, family.resample)).flatten(0, 1)
    if layout.resampling:
        taps = bilinear_taps(family.grids_to_resample(layout), layout.resampling.size)
        rows = torch.cat([rows, blend(rows, *(torch.from_numpy(t).to(DEVICE) for t in taps))])
    if tower.newline is not None:
        rows = torch.cat([rows, tower.newline[None]])  # NEWLINE is -1.
    return rows.float().cpu()[family.feature_rows(layout)]


@torch.inference_mode()
def their_features(model, processor, image):
    inputs = processor.image_processor([image], return_tensors="pt").to(model.device)
    inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)
    features = model.get_image_features(**inputs).pooler_output
    return torch.cat(list(features)).float().cpu()


def random_tiles(family, count, device=DEVICE):
    shape = (count, family.tile_size, family.tile_size, 3)
    generator = torch.Generator().manual_seed(count)
    return torch.randint(256, shape, generator=generator, dtype=torch.uint8).to(device)


@every_model
@pytest.mark.parametrize("size", [(70, 84), (200, 61), (22, 3)], ids=str)
def test_features_match_transformers(checkpoint, name, size):
    saved, image = checkpoint(name), checkpoints.picture(*size)
    ours = our_features(load_tower(saved.family, saved.tensors), saved.family, image)
    theirs = their_features(saved.oracle.model, saved.oracle.processor, image)
    torch.testing.assert_close(ours, theirs, **TOLERANCE)


@pytest.mark.parametrize(
    "changes",
    [
        {"vision_feature_layer": [0, -1, 2], "projector_hidden_act": "silu"},
        {"vision_feature_layer": [0], "projector_hidden_act": "relu"},
        {"vision_feature_select_strategy": "full", "projector_hidden_act": "gelu_new"},
        {"multimodal_projector_bias": False, "projector_hidden_act": "gelu_pytorch_tanh"},
    ],
    ids=str,
)
def test_llava_options(checkpoint, changes):
    saved, image = checkpoint("llava"), checkpoints.picture(70, 84)
    config, *others = saved.settings
    family = read_family(config | changes, *others)
    model = transformers.LlavaForConditionalGeneration(transformers.LlavaConfig(**config | changes))
    checkpoints.randomize(model.eval(), seed=0)
    ours = our_features(load_tower(family, model.state_dict()), family, image)
    theirs = their_features(model, saved.oracle.processor, image)
    torch.testing.assert_close(ours, theirs, **TOLERANCE)


@pytest.mark.parametrize(
    ("shape", "size"), [((3, 27, 27), (14, 14)), ((1, 108, 162), (99, 66)), ((2, 1, 3), (7, 2))]
)
def test_resampling_equals_interpolate(shape, size):
    generator = torch.Generator().manual_seed(0)
    grids = torch.randperm(np.prod(shape), generator=generator).view(shape)
    features = torch.randn(grids.numel(), 5, generator=generator)
    ours = blend(features, *map(torch.from_numpy, bilinear_taps(grids.numpy(), size)))
    maps = features[grids].permute(0, 3, 1, 2)
    theirs = torch.nn.functional.interpolate(maps, size[::-1], mode="bilinear")
    torch.testing.assert_close(ours, theirs.permute(0, 2, 3, 1).flatten(0, 2), **TOLERANCE)


@pytest.mark.parametrize("prefix", ["", "model."])
def test_every_key_layout_has_one_canonical_name(prefix):
    for saved in "vision_tower.vision_model.", "vision_tower.", "vision_model.":
        name = Tower.canonical_name(f"{prefix}{saved}post_layernorm.bias")
        assert name == "vision_tower.post_layernorm.bias"
    for name in "image_newline", "multi_modal_projector.linear_1.bias", "connector.proj.weight":
        assert Tower.canonical_name(prefix + name) == name
    for name in "language_model.model.norm.weight", "text_model.norm.weight", "lm_head.weight":
        assert Tower.canonical_name(prefix + name) == prefix + name


def test_only_what_is_knowingly_skipped_is_unused(checkpoint):
    tower = build_tower(checkpoint("llava").family)
    assert len(tower.encoder.layers) == 2
    assert tower.is_unused("vision_tower.encoder.layers.2.mlp.fc1.bias")
    assert tower.is_unused("vision_tower.embeddings.position_ids")
    assert not tower.is_unused("vision_tower.encoder.layers.20.mlp.fc1.bias")
    assert not tower.is_unused("vision_tower.encoder.layers.1.layer_scale")
    assert not tower.is_unused("image_newline")


@every_model
def test_parameters_are_the_only_tensors(checkpoint, name):
    tower = build_tower(checkpoint(name).family)
    assert not list(tower.buffers())
    assert not [v for part in tower.modules() for v in vars(part).values() if torch.is_tensor(v)]


@every_model
def test_a_nan_stays_in_its_tile(checkpoint, name):
    saved = checkpoint(name)
    tower, tiles = load_tower(saved.family, saved.tensors), random_tiles(saved.family, 3)
    clean = tower(tiles)

    def poison(module, inputs, stream):
        stream[1] = torch.nan

    tower.encoder.embeddings.register_forward_hook(poison)
    poisoned = tower(tiles)
    assert poisoned[1].isnan().all()
    assert torch.equal(poisoned[::2], clean[::2])


@every_model
def test_scratch_bytes_bounds_the_peak(checkpoint, name):
    saved = checkpoint(name)
    tower = load_tower(saved.family, saved.tensors, device="cpu")
    tiles = random_tiles(saved.family, 16, "cpu")
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        tower(tiles)
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = max(accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))
    assert peak <= tower.scratch_bytes(16, 4) <= 3 * peak


@pytest.mark.gpu
@every_model
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_about_as_close_as_transformers_own(checkpoint, name, dtype):
    saved, image = checkpoint(name), checkpoints.picture(200, 161)
    processor = saved.oracle.processor
    exact = their_features(saved.oracle.model, processor, image)
    halved = checkpoints.Oracle(saved.oracle.model.name_or_path, dtype, "cuda").model
    ours = our_features(load_tower(saved.family, saved.tensors, dtype), saved.family, image)
    assert (ours - exact).norm() <= 2 * (their_features(halved, processor, image) - exact).norm()


@pytest.mark.gpu
@every_model
def test_a_graph_replays_on_new_tiles(checkpoint, name):
    saved = checkpoint(name)
    tower = load_tower(saved.family, saved.tensors, torch.bfloat16)
    tiles = random_tiles(saved.family, 3)
    expected = tower(tiles)
    slot, graph = torch.zeros_like(tiles), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        features = tower(slot)
    slot.copy_(tiles)
    graph.replay()
    torch.testing.assert_close(features, expected)
