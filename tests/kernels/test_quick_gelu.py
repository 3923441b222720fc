import pytest
import torch

from mmserve_kernels.quick_gelu import quick_gelu_torch, quick_gelu_triton
from tests.kernels.precision import DEVICE, every_dtype


@every_dtype
@pytest.mark.parametrize("width", [80, 4096, 4304])
def test_kernel_matches_its_twin_in_place(width, dtype):
    values = torch.linspace(-30, 30, 6 * width).view(2, 3, width).to(DEVICE, dtype)
    expected = quick_gelu_torch(values.to(torch.float32, copy=True)).to(dtype)
    quick_gelu_triton(values)
    torch.testing.assert_close(values, expected)
