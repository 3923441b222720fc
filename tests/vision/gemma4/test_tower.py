"""Gemma 4's features against transformers', through the encoder that the runner uses."""

from itertools import accumulate, pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.profiler import ProfilerActivity, profile

from mmserve.engine.cache.features import Features
from mmserve.engine.plan import Encode
from mmserve.runner.encoders.staged_image import StagedImage
from mmserve.runner.encoders.whole import WholeEncoder
from mmserve.runner.graphs import Graphs
from mmserve_vision.families.registry import build_tower, read_family, read_video
from mmserve_vision.layout import Footage
from mmserve_vision.video.base import Pace, VideoLimits
from tests.checkpoints import Oracle, picture, saved_settings
from tests.kernels.precision import DEVICE

TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}
IMAGES = [picture(*size) for size in ((100, 70), (31, 300), (900, 2), (120, 84))]


class Encoding:
    def __init__(self, folder, dtype=torch.float32, device=DEVICE):
        settings = saved_settings(folder)
        self.family, self.video = read_video(
            read_family(*settings), settings[0], {"patch_size": 4}, VideoLimits(64, 4096)
        )
        self.tower, self.graphs = build_tower(self.family).to(device, dtype), Graphs()
        views = self.tower.checkpoint_views()
        for name, tensor in load_file(folder / "model.safetensors").items():
            name = self.tower.canonical_name(name)
            if "language_model" not in name and "audio" not in name:
                views[name].copy_(tensor)
        self.pool = torch.zeros(1, 32 * self.family.rows_per_tile, 64, dtype=dtype, device=device)
        store = SimpleNamespace(features=self.pool, device=torch.device(device))
        store.spec, store.plan = SimpleNamespace(context_length=8192), SimpleNamespace(pages=512)
        self.encoder = WholeEncoder(self.family, self.tower, store, self.graphs, None)

    def of_images(self, images, **options):
        laid_out = [(self.family.layout(each.size, "auto"), np.array(each)) for each in images]
        return self.features(laid_out, **options)

    def of_frames(self, frames, **options):
        """They have the size that they would be given."""
        layout = self.video.layout(Footage(frames[0].size, len(frames), 1), Pace(takes_all=True))
        return self.features([(layout, np.concatenate(frames))], **options)

    def features(self, laid_out, steps=((0, 3),)):
        images, first = [], 0
        for layout, pixels in laid_out:
            slots, stages, _ = self.family.work(layout, 4)
            own, staged = list(range(first, first + slots)), StagedImage(torch.from_numpy(pixels))
            images.append(Features(b"", layout, own, stages, pixels=staged))
            first += slots
        for start, end in steps:
            self.encoder.encode([Encode(image, start, end) for image in images])
        starts = (image.slots[0] * self.family.rows_per_tile for image in images)
        rows = (self.pool[0, at:][: e.layout.tokens] for at, e in zip(starts, images, strict=True))
        return torch.cat(list(rows)).float().cpu()


@torch.inference_mode()
def their_features(oracle, images, **options):
    inputs = oracle.processor.image_processor(images, return_tensors="pt", **options)
    inputs = inputs.to(device=oracle.device, dtype=oracle.dtype)
    output = oracle.model.get_image_features(inputs["pixel_values"], inputs["image_position_ids"])
    return torch.cat([each.view(-1, 64) for each in output.pooler_output]).float().cpu()


@pytest.fixture(params=["gemma4-e", "gemma4-moe", "gemma4"])
def folder(request, checkpoint):
    return checkpoint(request.param)


def test_images_that_share_a_pass_match_transformers(folder):
    expected = their_features(Oracle(folder), IMAGES)
    torch.testing.assert_close(Encoding(folder).of_images(IMAGES), expected, **TOLERANCE)


def test_a_long_video_is_cut_into_passes_which_pause_and_can_be_run_again(checkpoint):
    encoding = Encoding(checkpoint("gemma4-e"))
    frames = [picture(120, 84, seed) for seed in range(18)]
    expected = their_features(Oracle(checkpoint("gemma4-e")), frames)
    assert len(expected) > encoding.family.pass_rows
    actual = encoding.of_frames(frames, steps=[(0, 1), (1, 2), (1, 2), (2, 3)])
    torch.testing.assert_close(actual, expected, **TOLERANCE)


def test_scratch_bytes_bounds_the_peak_of_a_long_video(checkpoint):
    encoding = Encoding(checkpoint("gemma4-moe"), device="cpu")
    frames = [picture(120, 84)] * 33
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        encoding.of_frames(frames)
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = max(accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))
    assert peak <= encoding.tower.scratch_bytes(1, 4) <= 2 * peak


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_about_as_close_as_transformers_own(folder, dtype):
    exact = their_features(Oracle(folder), IMAGES)
    halved = their_features(Oracle(folder, dtype, "cuda"), IMAGES)
    assert (Encoding(folder, dtype).of_images(IMAGES) - exact).norm() <= 2 * (halved - exact).norm()


@pytest.mark.gpu
def test_a_graph_replays_on_new_images(folder):
    encoding = Encoding(folder)
    expected = [encoding.of_images(pair) for pair in pairwise(IMAGES)]
    encoding.graphs.pending.extend(encoding.encoder.graph_stages())
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        while encoding.graphs.pending:
            encoding.graphs.capture_next()
        for pair, features in zip(pairwise(IMAGES), expected, strict=True):
            torch.testing.assert_close(encoding.of_images(pair), features, **TOLERANCE)
