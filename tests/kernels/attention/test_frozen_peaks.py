"""The shapes that keep the peak of their first keys, with scores that stay near it or soar."""

from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from mmserve_kernels.attention import segments, shapes
from mmserve_kernels.attention.prefill import launch_prefill
from mmserve_kernels.attention.softmax import LOG2_E
from mmserve_kernels.device import device_limits
from tests.kernels.ahead_of_time import GPUS
from tests.kernels.attention.test_paged import PAGE_SIZE, make_step
from tests.kernels.precision import DEVICE, SERVING_DTYPE, normal

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # the interpreter's NumPy, on overflow
    pytest.mark.skipif(
        DEVICE == "cuda" and not device_limits(torch.device(DEVICE)).is_like_hopper,
        reason="these shapes do not fit this GPU",
    ),
]
every_spread = pytest.mark.parametrize("spread", [1, 8, 64])  # the last overflows fp32


def assert_close(actual, expected):
    tolerance = max(2 * torch.finfo(actual.dtype).eps, 1e-3)  # fp32 rounds a score of 200 by 1e-5
    torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=tolerance)


@every_spread
@pytest.mark.parametrize("head_size", segments._FREEZING)
def test_a_towers_attention(head_size, spread):
    qkv = normal(129, 3, 1, head_size, dtype=SERVING_DTYPE)
    qkv[:, 0] *= spread
    q, k, v = qkv[:, :, 0].double().unbind(1)
    out, scale = qkv.new_empty(129, head_size), head_size**-0.5
    tiles = segments.Segments.of(np.array([129]), qkv.device).tiles
    segments.launch_segments(qkv, tiles, out, scale, None, segments._FREEZING[head_size])
    assert_close(out, (q @ k.T * scale).softmax(1) @ v)


@every_spread
@pytest.mark.parametrize("head_size", shapes._FREEZING)
@pytest.mark.parametrize("window", [None, 200])
def test_a_prompts_attention(head_size, window, spread):
    step = make_step([(20, 275)], heads=(1, 1, head_size))
    step.q *= spread
    attend = partial(launch_prefill, shape=shapes._FREEZING[head_size])
    assert_close(step.run(attend, window), step.dense_reference(window))


@pytest.mark.parametrize("window", [1, 20, 100])
def test_queries_may_see_nothing_of_the_first_blocks(window):
    """A short window hides whole blocks from some queries, which leaves those with no peak."""
    step = make_step([(70, 200)], heads=(1, 1, 128))
    step.q *= 64
    attend = partial(launch_prefill, shape=shapes._FREEZING[128])
    assert_close(step.run(attend, window), step.dense_reference(window))


def test_a_nan_query_hides_no_overflow_of_its_neighbours():
    step = make_step([(20, 275)], heads=(1, 1, 128))
    step.q *= 64
    step.q[0] = torch.nan
    out = step.run(partial(launch_prefill, shape=shapes._FREEZING[128]))
    assert out[0].isnan().all()
    assert_close(out[1:], step.dense_reference()[1:])


@pytest.mark.parametrize("capability", GPUS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_only_bfloat16_on_hopper_freezes(monkeypatch, capability, dtype):
    """Weights of up to 2**64 would be infinite in float16, and nothing would notice."""
    limits, launch = GPUS[capability], Mock()
    monkeypatch.setattr(segments, "device_limits", lambda _: limits)
    monkeypatch.setattr(segments, "launch_segments", launch)
    qkv = torch.empty(1, 3, 1, 72, dtype=dtype)
    segments.segment_attention_triton(qkv, segments.Segments.of(np.array([1]), qkv.device))
    for shape in launch.call_args.args[-1], shapes.prefill_shape(128, dtype, limits):
        assert shape.freezes == (capability == 90 and dtype == torch.bfloat16)


@pytest.mark.parametrize(("middle", "edge"), [(140, 400), (127, 200)])
def test_a_higher_peak_at_a_windows_edge_hides_no_overflow(middle, edge):
    """The sums would decay to NaN, or the total to something harmless beside infinite values."""
    step = make_step([(20, 275)], heads=(1, 1, 128))
    step.q.fill_(1)
    ((_, keys, values),) = step.sequences
    keys.zero_()
    for position, log2_score in (150, middle), (80, edge):
        keys[position] = log2_score / (LOG2_E * step.scale * 128)
    values[150] = 8
    positions = torch.arange(275, device=DEVICE)
    places = step.batch.pages[positions // PAGE_SIZE], slice(None), positions % PAGE_SIZE
    step.keys[places], step.values[places] = keys, values
    attend = partial(launch_prefill, shape=shapes._FREEZING[128])
    assert_close(step.run(attend, 200), step.dense_reference(200))
