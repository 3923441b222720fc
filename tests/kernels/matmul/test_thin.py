from unittest.mock import patch

import pytest
import torch

from mmserve_kernels import fallback
from mmserve_kernels.matmul import thin
from mmserve_kernels.matmul.linear import linear
from tests.kernels.ahead_of_time import GPUS
from tests.kernels.precision import DEVICE, assert_product_is_close, normal

DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float16


@pytest.fixture(autouse=True)
def interpreted_as_on_hopper(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(thin, "device_limits", lambda _: GPUS[90])


@pytest.mark.parametrize("rows", [1, 8, 9, 33, 64])
@pytest.mark.parametrize(("inputs", "outputs"), [(16, 1), (656, 70)])
def test_the_product_is_right_at_every_edge(rows, inputs, outputs):
    x = normal(rows, inputs + 16, dtype=DTYPE)[:, :inputs]
    weight, bias = (
        normal(outputs, inputs, dtype=DTYPE, seed=1),
        normal(outputs, dtype=DTYPE, seed=2),
    )
    expected = x.double() @ weight.double().T + bias
    assert thin.thin_shape(x, weight) or DEVICE == "cuda"
    assert_product_is_close(linear(x, weight, bias), expected.to(DTYPE))


def test_a_weight_with_gaps_between_its_rows_is_read_as_it_lies():
    x, weight = normal(2, 64, dtype=DTYPE), normal(32, 128, dtype=DTYPE, seed=1)[:, :64]
    assert_product_is_close(linear(x, weight), (x.double() @ weight.double().T).to(DTYPE))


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
