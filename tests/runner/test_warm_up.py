"""Start-up launches each product of few rows in every variant that a request can reach."""

import pytest
import torch

from mmserve.models import decoder
from mmserve.models.layers.projection import Projection
from mmserve.runner.runner import ModelRunner
from mmserve_kernels.matmul.linear import linear
from mmserve_kernels.matmul.thin import THIN_SHAPES
from tests.checkpoints.mtp import with_head
from tests.runner.graphs_on_cpu import use_graphs
from tests.runner.in_process import load


@pytest.mark.parametrize(
    ("streams", "chunk", "drafts"),
    [(1, 16, False), (3, 40, True), (8, 256, True), (40, 16, False), (70, 64, True)],
)
def test_no_variant_is_left_for_later(checkpoint, tmp_path, monkeypatch, streams, chunk, drafts):
    launched, warmed = set(), set()
    warm_up, multiply = ModelRunner._launch_every_variant, Projection.multiply

    def note(x, *names):
        if sizes := [most for most in THIN_SHAPES if len(x) <= most]:
            launched.add((min(sizes), *names))
        return x

    def noting_warm_up(runner):
        warm_up(runner)
        warmed.update(launched)

    use_graphs(monkeypatch)
    monkeypatch.setattr(ModelRunner, "_launch_every_variant", noting_warm_up)
    monkeypatch.setattr(
        Projection, "multiply", lambda self, x: multiply(self, note(x, *self.parts))
    )
    monkeypatch.setattr(decoder, "linear", lambda x, weight: linear(note(x, "head"), weight))
    with_head(checkpoint("glm-ocr"), tmp_path)
    sizes = {"max_running_requests": streams, "chunked_prefill_size": chunk}
    with load(tmp_path, max_total_tokens=2048, disable_speculation=not drafts, **sizes) as loaded:
        store, runner = loaded
        for rows in range(1, len(runner._sampler.logits) + 1):  # as when a prompt is scored
            runner._sampler.logits_of(torch.zeros(rows, dtype=torch.int64, device=store.device))
    assert warmed and launched == warmed
