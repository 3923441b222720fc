from unittest.mock import Mock, patch

import pytest
import torch

from mmserve_kernels import chain, fallback
from mmserve_kernels.matmul import thin, tiles
from mmserve_kernels.matmul.linear import linear
from tests.kernels.ahead_of_time import GPUS
from tests.kernels.precision import DEVICE, assert_product_is_close, normal

DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float16


@pytest.fixture(autouse=True)
def interpreted_as_on_hopper(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(thin, "device_limits", lambda _: GPUS[90])


@pytest.mark.parametrize("rows", [1, 8, 9, 33, 64])
@pytest.mark.parametrize(("inputs", "outputs"), [(16, 1), (656, 70), (48, 4230)])
def test_the_product_is_right_at_every_edge(rows, inputs, outputs):
    x = normal(rows, inputs + 16, dtype=DTYPE)[:, :inputs]
    weight, bias = (
        normal(outputs, inputs, dtype=DTYPE, seed=1),
        normal(outputs, dtype=DTYPE, seed=2),
    )
    expected = x.double() @ weight.double().T + bias
    assert thin.thin_shape(x, weight) or DEVICE == "cuda"
    assert_product_is_close(linear(x, weight, bias), expected.to(DTYPE))


@pytest.mark.parametrize(
    "layout",
    [
        lambda x, weight, bias: (x[:, :64], weight[:32, :64], None),
        lambda x, weight, bias: (x, weight.T, None),
        lambda x, weight, bias: (x[:, ::2], weight.view(-1, 64)[:32], None),
        lambda x, weight, bias: (x[:, 3:67], weight.view(-1, 64)[:32], bias[1:33]),
        lambda x, weight, bias: (x[:1].expand(2, -1), weight[:32], None),
        lambda x, weight, bias: (x, weight[:32], bias[:64:2]),
        lambda x, weight, bias: (x, weight[:32], bias[:1]),
    ],
    ids=["gaps", "transposed", "stepped", "unaligned", "one row", "stepped bias", "one bias"],
)
def test_operands_are_read_as_they_lie(layout):
    shapes = (2, 128), (128, 128), (128,)
    x, weight, bias = layout(*(normal(*s, dtype=DTYPE, seed=n) for n, s in enumerate(shapes)))
    expected = x.double() @ weight.double().T + (0 if bias is None else bias)
    assert_product_is_close(linear(x, weight, bias), expected.to(DTYPE))


@pytest.mark.skipif(DEVICE == "cuda", reason="only the interpreter shows the addresses")
@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize(("inputs", "outputs"), [(48, 1), (576, 70), (1360, 130), (80, 4230)])
def test_the_prefetch_is_aligned_and_stays_in_the_weight(monkeypatch, rows, inputs, outputs):
    """On a GPU anything else may fault, and end the worker."""
    fetched = []

    def prefetch(starts, size):
        fetched.extend((int(start), size.handle.data.item()) for start in starts.handle.data)

    monkeypatch.setattr(thin, "_prefetch", prefetch)
    monkeypatch.setattr(chain, "cuda", Mock())
    for module in chain, tiles:
        monkeypatch.setattr(module, "device_limits", lambda _: GPUS[90])
    x, weight = normal(rows, inputs, dtype=DTYPE), normal(outputs, inputs, dtype=DTYPE, seed=1)
    assert_product_is_close(linear(x, weight), (x.double() @ weight.double().T).to(DTYPE))
    assert fetched
    for start, size in fetched:
        assert start % 16 == size % 16 == 0
        assert weight.data_ptr() <= start < start + size <= weight.data_ptr() + weight.nbytes


@pytest.mark.parametrize(("outputs", "tile"), [(4096, 32), (4230, 16), (12288, 16), (24576, 32)])
def test_tiles_are_narrow_for_a_matrix_of_two_or_three_waves(monkeypatch, outputs, tile):
    monkeypatch.setattr(thin, "device_limits", lambda _: GPUS[90])
    shape = thin.thin_shape(normal(1, 16, dtype=DTYPE), normal(outputs, 16, dtype=DTYPE))
    assert shape.outputs == tile


def test_a_weight_that_the_prefetch_would_fault_on_is_left_to_the_library():
    x, weight = normal(2, 64, dtype=DTYPE), normal(33 * 64, dtype=DTYPE)[4:-60].view(32, 64)
    assert thin.thin_shape(x, weight) is None


@pytest.mark.parametrize(("inputs", "dtype"), [(128, DTYPE), (64, torch.float32)])
def test_operands_that_do_not_match_are_an_error(inputs, dtype):
    with pytest.raises(RuntimeError):
        linear(normal(2, 64, dtype=DTYPE), normal(32, inputs, dtype=dtype))


def test_a_twin_does_not_fall_back_on_another_kernel(monkeypatch):
    """It would be compiled in a request, where a failure is not forgiven."""
    monkeypatch.setattr(fallback, "_failed_kernels", {"any"})
    x = normal(1, 64, dtype=DTYPE)
    assert thin.thin_shape(x, x) is None


@pytest.mark.parametrize("capability", [80, 86, 89])
def test_other_gpus_keep_the_library(capability):
    x = normal(1, 64, dtype=DTYPE)
    with patch.object(thin, "device_limits", lambda _: GPUS[capability]):
        assert thin.thin_shape(x, x) is None
