import numpy as np
import pytest
import torch
from torch.nn.functional import conv2d
from transformers.image_transforms import normalize, rescale

from mmserve_kernels.patchify import padded_patch_length, patchify_torch, patchify_triton
from tests.kernels.precision import DEVICE, every_dtype

CLIP = (1 / 255, (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))


def random_tiles(count, side):
    generator = torch.Generator().manual_seed(side)
    return torch.randint(256, (count, side, side, 3), generator=generator, dtype=torch.uint8)


@every_dtype
@pytest.mark.parametrize(
    ("count", "side", "patch"),
    [(2, 28, 14), (1, 45, 14), (3, 32, 16), pytest.param(17, 336, 14, marks=pytest.mark.gpu)],
)
def test_kernel_equals_its_twin(count, side, patch, dtype):
    tiles = random_tiles(count, side)
    rows = patchify_triton(tiles.to(DEVICE), patch, *CLIP, dtype)
    assert torch.equal(rows.cpu(), patchify_torch(tiles, patch, *CLIP, dtype))


def test_every_byte_gets_the_value_that_transformers_gives_it():
    tile = np.arange(256, dtype=np.uint8).repeat(3).reshape(16, 16, 3)
    expected = normalize(rescale(tile, CLIP[0]), *CLIP[1:])
    rows = patchify_triton(torch.tensor(tile[None], device=DEVICE), 16, *CLIP, torch.float32)
    assert np.array_equal(rows.cpu().numpy().ravel(), expected.ravel())


def test_rows_are_a_convolutions_windows_then_zeros():
    tiles = random_tiles(2, 45)
    filters = random_tiles(5, 14).double()
    rows = patchify_torch(tiles, 14, 1.0, (0.0,) * 3, (1.0,) * 3, torch.float64)
    expected = conv2d(tiles.double().permute(0, 3, 1, 2), filters.permute(0, 3, 1, 2), stride=14)
    assert torch.equal(rows[..., :588] @ filters.flatten(1).T, expected.flatten(2).mT)
    assert rows.shape[-1] == padded_patch_length(14) == 592
    assert not rows[..., 588:].any()
