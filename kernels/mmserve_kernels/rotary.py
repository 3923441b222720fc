"""The angles of rotary position embedding, and the rotation of a vision tower's heads."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve_kernels.device import block_size
from mmserve_kernels.fallback import kernel_or_twin

_HEADS_PER_PROGRAM = 32


class Rotary(NamedTuple):
    frequencies: tuple[float, ...]
    """One for each pair of a head's elements."""
    axes: tuple[int, ...] = ()
    """If a position has several axes, the one that turns each pair."""
    scale: float = 1.0


def rotations(rotary: Rotary, positions: Tensor) -> Tensor:
    """For int32 [tokens, axes] positions: each token's cosines and then its sines, in fp32."""
    frequencies, axes = _on_device(rotary, positions.device)
    angles = (positions.index_select(1, axes) if rotary.axes else positions) * frequencies
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
    return cos_sin if rotary.scale == 1 else cos_sin.mul_(rotary.scale)


@cache
def _on_device(rotary: Rotary, device: torch.device) -> tuple[Tensor, Tensor]:
    axes = torch.tensor(rotary.axes, dtype=torch.int32, device=device)
    return torch.tensor(rotary.frequencies, device=device), axes


def rotate(qkv: Tensor, cos_sin: Tensor) -> None:
    """Turn the queries and keys of a contiguous [tokens, 3, heads, head_size], in fp32."""
    kernel_or_twin(rotate_triton, rotate_torch, qkv)(qkv, cos_sin)


def rotate_torch(qkv: Tensor, cos_sin: Tensor) -> None:
    cos, sin = cos_sin[:, None, None].chunk(2, dim=-1)
    first, second = qkv[:, :2].float().chunk(2, dim=-1)
    qkv[:, :2] = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def rotate_triton(qkv: Tensor, cos_sin: Tensor) -> None:
    tokens, _, heads, head_size = qkv.shape
    _rotate_kernel[tokens, triton.cdiv(2 * heads, _HEADS_PER_PROGRAM)](
        qkv, cos_sin, heads, head_size, _HEADS_PER_PROGRAM, block_size(head_size // 2)
    )


@triton.jit
def _rotate_kernel(
    qkv: tl.tensor,
    cos_sin: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    HALF: tl.constexpr = HEAD_SIZE // 2
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pairs = tl.arange(0, BLOCK_PAIRS)[None, :]
    exists = (heads < 2 * HEADS) & (pairs < HALF)
    angles = cos_sin + token * HEAD_SIZE + pairs
    cos, sin = tl.load(angles, pairs < HALF), tl.load(angles + HALF, pairs < HALF)
    at = qkv + (token * (3 * HEADS) + heads) * HEAD_SIZE + pairs
    first, second = tl.load(at, exists).to(tl.float32), tl.load(at + HALF, exists).to(tl.float32)
    tl.store(at, first * cos - second * sin, exists)
    tl.store(at + HALF, second * cos + first * sin, exists)
