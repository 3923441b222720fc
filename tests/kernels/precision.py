"""The device and dtypes on which kernels are compared with their twins."""

import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# The interpreter's bf16 arithmetic is wrong.
every_dtype = pytest.mark.parametrize(
    "dtype",
    [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)],
    ids=["fp32", "fp16", "bf16"],
)
# For cases that are costly to compile: the dtype in which this device serves.
SERVING_DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32


def normal(*shape, dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).to(DEVICE, dtype)


def int32(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_within_roundings(actual, expected):
    """For a result rounded twice, where either rounding may fall the other way."""
    rtol = max(2 * torch.finfo(actual.dtype).eps, 1e-5)
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=1e-5, equal_nan=True)


def assert_product_is_close(actual, expected, least=1e-5):
    """A sum's error goes with the size of its terms, however small the sum is."""
    tolerance = max(2 * torch.finfo(actual.dtype).eps, least)
    atol = tolerance * expected.float().square().mean().sqrt().item()
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=atol)
