import pytest
import torch

from mmserve_kernels.layer_norm import layer_norm_torch, layer_norm_triton
from tests.kernels.precision import DEVICE, every_dtype


def draw(width, dtype):
    generator = torch.Generator().manual_seed(width)
    shapes = [(2, 3, width), (2, 3, width), (width,), (width,)]
    return [torch.randn(shape, generator=generator).to(DEVICE, dtype) for shape in shapes]


@every_dtype
@pytest.mark.parametrize("width", [48, 768, 1024, 1152])
@pytest.mark.parametrize("adds", [True, False])
def test_kernel_matches_its_twin(adds, width, dtype):
    stream, update, weight, bias = draw(width, dtype)
    twins_stream = stream.clone()
    rest = (update if adds else None, weight, bias, 1e-5)
    expected = layer_norm_torch(twins_stream, *rest)
    torch.testing.assert_close(layer_norm_triton(stream, *rest), expected)
    assert torch.equal(stream, twins_stream)


def test_values_whose_squares_overflow_half_precision():
    stream, update, weight, bias = draw(768, torch.float16)
    stream[..., 7] = 3e4
    expected = layer_norm_torch(stream.clone(), update, weight, bias, 1e-5)
    torch.testing.assert_close(layer_norm_triton(stream, update, weight, bias, 1e-5), expected)
