"""From tiles of bytes to the rows that a patch embedding multiplies, normalised on the way.

A row holds one patch in the order that it has in memory (y, x, channel), then zeros up to
`padded_patch_length`. The arithmetic is that of transformers' Pillow processors, rounding for
rounding: rescale in fp64, normalise in fp32, then cast.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve_kernels.device import block_size
from mmserve_kernels.fallback import kernel_or_twin

Colour = tuple[float, float, float]


def padded_patch_length(patch: int) -> int:
    """Tensor cores want rows that are a multiple of 16 bytes, which 14 x 14 x 3 values are not."""
    return -(-3 * patch * patch // 8) * 8


def patchify(
    tiles: Tensor, patch: int, scale: float, mean: Colour, std: Colour, dtype: torch.dtype
) -> Tensor:
    """Turn uint8 [n, S, S, 3] into [n, (S // patch) ** 2, padded_patch_length(patch)]."""
    implementation = kernel_or_twin(patchify_triton, patchify_torch, tiles)
    return implementation(tiles, patch, scale, mean, std, dtype)


def patchify_torch(
    tiles: Tensor, patch: int, scale: float, mean: Colour, std: Colour, dtype: torch.dtype
) -> Tensor:
    count, grid = len(tiles), tiles.shape[1] // patch
    values = tiles[:, : grid * patch, : grid * patch].double().mul_(scale).float()
    values.sub_(values.new_tensor(mean)).div_(values.new_tensor(std))
    patches = values.reshape(count, grid, patch, grid, 3 * patch).transpose(2, 3)
    rows = values.new_zeros(count, grid, grid, padded_patch_length(patch), dtype=dtype)
    rows[..., : 3 * patch * patch].unflatten(-1, (patch, 3 * patch)).copy_(patches)
    return rows.flatten(1, 2)


def patchify_triton(
    tiles: Tensor, patch: int, scale: float, mean: Colour, std: Colour, dtype: torch.dtype
) -> Tensor:
    count, side = tiles.shape[:2]
    patches, length = (side // patch) ** 2, padded_patch_length(patch)
    rows = tiles.new_empty(count, patches, length, dtype=dtype)
    _patchify[count * patches,](
        tiles.contiguous(),
        rows,
        *mean,
        *std,
        SCALE=scale,  # A constant, because an argument would be rounded to fp32.
        SIDE=side,
        PATCH=patch,
        LENGTH=length,
        BLOCK=block_size(length),
    )
    return rows


@triton.jit(do_not_specialize_on_alignment=["tiles"])
def _patchify(
    tiles: tl.tensor,
    rows: tl.tensor,
    mean_r: tl.float32,
    mean_g: tl.float32,
    mean_b: tl.float32,
    std_r: tl.float32,
    std_g: tl.float32,
    std_b: tl.float32,
    SCALE: tl.constexpr,
    SIDE: tl.constexpr,
    PATCH: tl.constexpr,
    LENGTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    GRID: tl.constexpr = SIDE // PATCH
    patch = tl.program_id(0) % (GRID * GRID)
    tile = (tl.program_id(0) // (GRID * GRID)).to(tl.int64)
    column = tl.arange(0, BLOCK)
    in_patch = column < 3 * PATCH * PATCH
    y = patch // GRID * PATCH + column // (3 * PATCH)
    byte_in_line = patch % GRID * (3 * PATCH) + column % (3 * PATCH)
    byte = tl.load(tiles + (tile * SIDE + y) * (3 * SIDE) + byte_in_line, in_patch, other=0)

    channel = column % 3
    mean = tl.where(channel == 0, mean_r, tl.where(channel == 1, mean_g, mean_b))
    std = tl.where(channel == 0, std_r, tl.where(channel == 1, std_g, std_b))
    value = (byte.to(tl.float64) * tl.full([], SCALE, tl.float64)).to(tl.float32)
    value = tl.where(in_patch, tl.div_rn(value - mean, std), 0.0)
    tl.store(rows + (tile * GRID * GRID + patch) * LENGTH + column, value, column < LENGTH)
