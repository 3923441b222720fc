import torch

from mmserve_kernels.rotary import Rotary, rotate_torch, rotate_triton, rotations
from tests.kernels.precision import (
    assert_identical,
    assert_within_roundings,
    every_dtype,
    int32,
    normal,
)


def test_each_pair_turns_with_its_own_axis():
    cos_sin = rotations(Rotary((1.0, 0.5, 0.25), (2, 0, 2), 2.0), int32([[1, 9, 4], [6, 9, 0]]))
    angles = cos_sin.new_tensor([[4, 0.5, 1], [0, 3, 0]])
    torch.testing.assert_close(cos_sin, 2 * torch.cat([angles.cos(), angles.sin()], dim=1))


@every_dtype
def test_queries_and_keys_turn_and_values_stay(dtype):
    qkv, angles = normal(3, 3, 17, 72, dtype=dtype), normal(3, 36, dtype=torch.float32)
    turned = torch.complex(*qkv[:, :2].float().chunk(2, -1)) * torch.exp(1j * angles[:, None, None])
    for rotate in rotate_triton, rotate_torch:
        rotate(actual := qkv.clone(), torch.cat([angles.cos(), angles.sin()], dim=1))
        assert_within_roundings(actual[:, :2], torch.cat([turned.real, turned.imag], -1).to(dtype))
        assert_identical(actual[:, 2], qkv[:, 2])
