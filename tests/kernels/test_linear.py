import pytest
import torch

from mmserve_kernels.linear import linear
from tests.kernels.precision import normal


@pytest.mark.parametrize("rows", [1, 3, 4, 9, 32, 33])
@pytest.mark.parametrize("has_bias", [False, True])
def test_every_route_gives_the_same_product(rows, has_bias):
    x, weight = normal(rows, 70, dtype=torch.float32), normal(45, 70, dtype=torch.float32, seed=1)
    bias = normal(45, dtype=torch.float32, seed=2) if has_bias else None
    expected = x.double() @ weight.double().T + (bias if has_bias else 0)
    product = linear(x, weight, bias)
    assert product.is_contiguous()
    torch.testing.assert_close(product, expected.float(), rtol=1e-5, atol=1e-5)
