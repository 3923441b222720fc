import pytest
import torch

from mmserve_kernels.checksum import Pieces, checksum_torch, checksum_triton
from tests.kernels.precision import DEVICE

UNITS = 5
# Less than a piece, two and a bit, and exactly one.
PARTS = [((3, 10), torch.bfloat16), ((2, 8200), torch.float32), ((32768,), torch.float8_e4m3fn)]


@pytest.fixture
def pool():
    sizes = [UNITS * torch.Size(shape).numel() * dtype.itemsize for shape, dtype in PARTS]
    random = torch.Generator().manual_seed(1)
    block = torch.randint(256, (sum(sizes),), dtype=torch.uint8, generator=random).to(DEVICE)
    parts = [
        own.view(dtype).view(UNITS, *shape)
        for own, (shape, dtype) in zip(block.split(sizes), PARTS, strict=True)
    ]
    return Pieces.of(block, parts), [part.view(torch.uint8).flatten(1) for part in parts]


def sums_of(pieces):
    return checksum_torch(pieces, torch.arange(UNITS, device=DEVICE)).tolist()


@pytest.mark.parametrize("units", [[3], [4, 0, 2, 2], []])
def test_kernel_matches_its_twin(pool, units):
    pieces, _ = pool
    chosen = torch.tensor(units, dtype=torch.int64, device=DEVICE)
    assert checksum_triton(pieces, chosen).tolist() == [sums_of(pieces)[unit] for unit in units]


def test_a_bit_at_either_end_of_any_part_changes_that_units_sum_and_no_other(pool):
    pieces, parts = pool
    for part in parts:
        for byte, bit in (0, 1), (-1, 128):
            before = sums_of(pieces)
            part[2, byte] ^= bit
            assert [a != b for a, b in zip(before, sums_of(pieces), strict=True)] == [0, 0, 1, 0, 0]


@pytest.mark.parametrize("length", [4, 4 * 8192], ids=["words", "pieces"])
def test_content_that_changes_places_changes_the_sum(pool, length):
    pieces, (_, part, _) = pool
    before = sums_of(pieces)[1]
    part[1, : 2 * length] = part[1, : 2 * length].roll(length)
    assert sums_of(pieces)[1] != before


@pytest.mark.gpu
def test_units_beyond_two_to_the_31_words_are_reached():
    block = torch.zeros(9 << 30, dtype=torch.uint8, device=DEVICE)
    block[-1] = 1
    pieces = Pieces.of(block, [block.view(-1, 1 << 15)])
    units = torch.arange(len(block) >> 15, device=DEVICE)
    assert checksum_triton(pieces, units).nonzero().flatten().tolist() == [len(units) - 1]
