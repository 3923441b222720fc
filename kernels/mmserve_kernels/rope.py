"""Rotary position embedding, fused with the write to the KV cache."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve_kernels.chain import chained, link
from mmserve_kernels.device import block_size
from mmserve_kernels.fallback import kernel_or_twin
from mmserve_kernels.matmul.fp8_rows import FP8
from mmserve_kernels.norm import apply_gain, rms_norm_torch

_HEADS_PER_PROGRAM, _ELEMENTS_PER_PROGRAM = 16, 2048


@dataclass(frozen=True, eq=False)
class Places:
    """Where each token is in its sequence and in the cache. Make one for each step."""

    cos_sin: Tensor
    """A row for each token, as `rotations` gives them."""
    slots: Tensor
    """page * page_size + offset. A negative slot is padding, and writes nothing."""


class Heads(NamedTuple):
    """What a row of `qkv` holds: the queries, then the keys, then the values."""

    queries: int
    has_gates: bool = False
    """Each query is followed by a head that is left alone."""
    has_keys: bool = True
    """Otherwise there are only queries, and nothing is stored."""
    values_are_keys: bool = False
    """Then the row ends with the keys, which are the values too, as they are before any change."""

    @property
    def query_step(self) -> int:
        return 1 + self.has_gates

    def queries_of(self, qkv: Tensor, head_size: int) -> Tensor:
        strides = qkv.stride(0), self.query_step * head_size, 1
        return qkv.as_strided((len(qkv), self.queries, head_size), strides)

    def gates(self, qkv: Tensor, head_size: int) -> Tensor:
        return self.queries_of(qkv[:, head_size:], head_size)


class QkNorm(NamedTuple):
    """RMS normalisation of each query and key before its rotation, rounded as in `rms_norm`."""

    gains: Tensor
    """[2, head_size]: the queries', then the keys'."""
    eps: float
    plus_one: bool = False
    of_values: bool = False
    """They are normalised too, with no gain."""


def rope_and_store(
    qkv: Tensor,
    heads: Heads,
    places: Places,
    keys: Tensor,
    values: Tensor,
    norm: QkNorm | None = None,
    scales: tuple[float, float] = (1.0, 1.0),
) -> Tensor:
    """Rotate the queries in place and return them, a [tokens, heads, head_size] view of `qkv`.

    Rotated keys, and values, go to the [pages, kv_heads, page_size, head_size] caches, divided by
    their `scales`. With n angles a token, element i of a head pairs with element i + n, and those
    from 2n on do not turn. As in transformers, the rotation is computed in the model's dtype.
    """
    implementation = kernel_or_twin(rope_and_store_triton, rope_and_store_torch, qkv)
    return implementation(qkv, heads, places, keys, values, norm, scales)


def rope_and_store_torch(
    qkv: Tensor,
    heads: Heads,
    places: Places,
    keys: Tensor,
    values: Tensor,
    norm: QkNorm | None = None,
    scales: tuple[float, float] = (1.0, 1.0),
) -> Tensor:
    _, kv_heads, page_size, head_size = keys.shape
    cos, signed_sin, stored, slots = _look_up(places, qkv.dtype, kv_heads, page_size)

    def turn(part: Tensor, gain: int) -> Tensor:
        if norm:
            part.copy_(rms_norm_torch(part, norm.gains[gain], norm.eps, None, norm.plus_one))
        turning = part[..., : cos.shape[-1]]
        crossed = turning.roll(cos.shape[-1] // 2, -1).mul_(signed_sin)
        turning.mul_(cos).add_(crossed)
        return part

    def store(part: Tensor, cache: Tensor, scale: float) -> None:
        part = part if stored is None else part[stored]
        cache.index_put_(slots, _as_cached(part if scale == 1 else part / scale, cache.dtype))

    if heads.has_keys:
        rest = qkv.view(len(qkv), -1, head_size)[:, heads.query_step * heads.queries :]
        v = rest[:, -kv_heads:]
        if norm and norm.of_values:
            v = torch.rms_norm(v, [head_size], None, norm.eps)
        store(v, values, scales[1])
        store(turn(rest[:, :kv_heads], 1), keys, scales[0])
    return turn(heads.queries_of(qkv, head_size), 0)


def _as_cached(x: Tensor, dtype: torch.dtype) -> Tensor:
    """An FP8 cache clips numbers, but holds an infinity as NaN, so that it is still found."""
    if dtype != FP8:
        return x
    largest = torch.finfo(FP8).max
    return x.clamp(-largest, largest).where(x.isfinite(), torch.nan).to(FP8)


@lru_cache(maxsize=2)  # a step's layers share one or two, and on a CPU small operations add up
def _look_up(
    places: Places, dtype: torch.dtype, kv_heads: int, page_size: int
) -> tuple[Tensor, Tensor, Tensor | None, tuple[Tensor, ...]]:
    cos, sin = places.cos_sin.to(dtype)[:, None].chunk(2, dim=-1)
    stored = places.slots >= 0
    slots = places.slots[stored, None].long()
    indices = slots // page_size, torch.arange(kv_heads, device=slots.device), slots % page_size
    return cos.tile(2), torch.cat([-sin, sin], -1), None if stored.all() else stored, indices


def rope_and_store_triton(
    qkv: Tensor,
    heads: Heads,
    places: Places,
    keys: Tensor,
    values: Tensor,
    norm: QkNorm | None = None,
    scales: tuple[float, float] = (1.0, 1.0),
) -> Tensor:
    _, kv_heads, page_size, head_size = keys.shape
    kv_heads *= heads.has_keys
    block_heads = min(_HEADS_PER_PROGRAM, max(1, _ELEMENTS_PER_PROGRAM // block_size(head_size)))
    _rope_and_store_kernel[(len(qkv), triton.cdiv(heads.queries + 2 * kv_heads, block_heads))](
        qkv,
        qkv.stride(0),
        places.cos_sin,
        places.slots,
        keys,
        values,
        1 / scales[0],
        1 / scales[1],
        *(norm or (None, None, False, False)),
        QUERY_HEADS=heads.queries,
        QUERY_STEP=heads.query_step,
        KV_HEADS=kv_heads,
        VALUES_ARE_KEYS=heads.values_are_keys,
        HEAD_SIZE=head_size,
        ANGLES=places.cos_sin.shape[1] // 2,
        PAGE_SIZE=page_size,
        BLOCK_HEADS=block_heads,
        BLOCK_PAIRS=block_size(head_size // 2),
        enable_fp_fusion=False,  # a fused multiply-add would skip one of transformers' roundings
        **chained(qkv.device),
    )
    return heads.queries_of(qkv, head_size)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _rope_and_store_kernel(
    qkv: tl.tensor,
    token_stride: tl.tensor,
    cos_sin: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_factor: tl.tensor,
    value_factor: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    PLUS_ONE: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    QUERY_STEP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    VALUES_ARE_KEYS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ANGLES: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    link(CHAINED)
    HALF: tl.constexpr = HEAD_SIZE // 2
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)

    # A block of heads may straddle the queries, the keys and the values.
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    key_heads = heads - QUERY_HEADS
    value_heads = key_heads - KV_HEADS
    in_row = tl.where(key_heads < 0, heads * QUERY_STEP, QUERY_HEADS * QUERY_STEP + key_heads)
    if VALUES_ARE_KEYS:
        in_row = tl.where(value_heads < 0, in_row, in_row - KV_HEADS)
    pairs = tl.arange(0, BLOCK_PAIRS)[None, :]
    exists, turns = (pairs < HALF) & (value_heads < KV_HEADS), pairs < ANGLES
    left, right = pairs, pairs + HALF
    if ANGLES < HALF:  # the elements that do not turn are paired too, at an angle of 0
        left, right = pairs + tl.where(turns, 0, ANGLES), pairs + tl.where(turns, ANGLES, HALF)

    source = qkv + token * token_stride + in_row * HEAD_SIZE
    first, second = tl.load(source + left, exists, 0.0), tl.load(source + right, exists, 0.0)
    x, y = first, second
    if gains is not None:
        wide_x, wide_y = x.to(tl.float32), y.to(tl.float32)
        scale = tl.rsqrt(tl.sum(wide_x * wide_x + wide_y * wide_y, 1) / HEAD_SIZE + eps)[:, None]
        own_gains = gains + tl.where(key_heads < 0, 0, HEAD_SIZE)
        x = apply_gain(wide_x * scale, tl.load(own_gains + left, exists), PLUS_ONE)
        y = apply_gain(wide_y * scale, tl.load(own_gains + right, exists), PLUS_ONE)
        if NORMS_VALUES:
            first, second = (wide_x * scale).to(x.dtype), (wide_y * scale).to(x.dtype)
    angles = cos_sin + token * (2 * ANGLES) + pairs
    cos = tl.load(angles, turns, 1.0).to(x.dtype)
    sin = tl.load(angles + ANGLES, turns, 0.0).to(x.dtype)
    rotated_first, rotated_second = x * cos - y * sin, y * cos + x * sin

    is_query = exists & (key_heads < 0)
    tl.store(source + left, rotated_first, is_query)
    tl.store(source + right, rotated_second, is_query)

    if slot >= 0:
        in_cache = (slot // PAGE_SIZE * KV_HEADS * PAGE_SIZE + slot % PAGE_SIZE) * HEAD_SIZE
        key = keys + in_cache + key_heads * (PAGE_SIZE * HEAD_SIZE)
        is_key = exists & (key_heads >= 0) & (value_heads < 0)
        _store(key + left, rotated_first, key_factor, is_key)
        _store(key + right, rotated_second, key_factor, is_key)

        value = values + in_cache + value_heads * (PAGE_SIZE * HEAD_SIZE)
        is_value = exists & (value_heads >= 0)
        _store(value + left, first, value_factor, is_value)
        _store(value + right, second, value_factor, is_value)


@triton.jit
def _store(cache: tl.tensor, x: tl.tensor, factor: tl.tensor, mask: tl.tensor) -> None:
    x = (x * factor).to(x.dtype)
    if cache.dtype.element_ty.is_fp8():  # as in `_as_cached`
        wide = x.to(tl.float32)
        x = tl.where(tl.abs(wide) < float("inf"), wide, float("nan")).to(cache.dtype.element_ty)
    tl.store(cache, x, mask)
