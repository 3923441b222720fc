"""Rotary position embedding, fused with the write to the KV cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve_kernels.device import block_size

_HEADS_PER_PROGRAM = 16


def rope_and_store(
    qkv: Tensor, positions: Tensor, cos_sin: Tensor, slots: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """Rotate the queries in place and return them, a [tokens, heads, head_size] view of `qkv`.

    Rotated keys, and values, go to the [pages, kv_heads, page_size, head_size] caches at
    slot = page * page_size + offset. A negative slot is padding, and writes nothing.

    Element i of a head pairs with element i + head_size / 2. A row of `cos_sin` holds a position's
    cosines and then its sines; as in transformers, the rotation is computed in the model's dtype.
    """
    implementation = rope_and_store_triton if qkv.is_cuda else rope_and_store_torch
    return implementation(qkv, positions, cos_sin, slots, keys, values)


def rope_and_store_torch(
    qkv: Tensor, positions: Tensor, cos_sin: Tensor, slots: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    _, kv_heads, page_size, head_size = keys.shape
    heads = qkv.unflatten(1, (-1, head_size))
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)

    cos, sin = cos_sin.index_select(0, positions).to(qkv.dtype)[:, None].chunk(2, dim=-1)
    first, second = heads[:, :-kv_heads].chunk(2, dim=-1)
    rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
    q.copy_(rotated[:, :-kv_heads])
    k = rotated[:, -kv_heads:]

    is_stored = slots >= 0
    if not is_stored.all():
        slots, k, v = slots[is_stored], k[is_stored], v[is_stored]
    pages, offsets = slots // page_size, slots % page_size
    keys[pages, :, offsets] = k
    values[pages, :, offsets] = v
    return q


def rope_and_store_triton(
    qkv: Tensor, positions: Tensor, cos_sin: Tensor, slots: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    _, kv_heads, page_size, head_size = keys.shape
    tokens, heads = qkv.shape[0], qkv.shape[1] // head_size
    query_heads = heads - 2 * kv_heads
    _rope_and_store_kernel[(tokens, (heads + _HEADS_PER_PROGRAM - 1) // _HEADS_PER_PROGRAM)](
        qkv,
        qkv.stride(0),
        positions,
        cos_sin,
        slots,
        keys,
        values,
        QUERY_HEADS=query_heads,
        KV_HEADS=kv_heads,
        HEAD_SIZE=head_size,
        PAGE_SIZE=page_size,
        BLOCK_HEADS=_HEADS_PER_PROGRAM,
        BLOCK_PAIRS=block_size(head_size // 2),
        enable_fp_fusion=False,  # a fused multiply-add would skip one of transformers' roundings
    )
    return qkv.as_strided((tokens, query_heads, head_size), (qkv.stride(0), head_size, 1))


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def _rope_and_store_kernel(
    qkv: tl.tensor,
    token_stride: tl.tensor,
    positions: tl.tensor,
    cos_sin: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    HALF: tl.constexpr = HEAD_SIZE // 2
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)

    # A block of heads may straddle the queries, the keys and the values.
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    key_heads = heads - QUERY_HEADS
    value_heads = key_heads - KV_HEADS
    pairs = tl.arange(0, BLOCK_PAIRS)[None, :]
    in_head = pairs < HALF
    exists = in_head & (value_heads < KV_HEADS)

    source = qkv + token * token_stride + heads * HEAD_SIZE + pairs
    first, second = tl.load(source, exists), tl.load(source + HALF, exists)
    angles = cos_sin + position * HEAD_SIZE + pairs
    cos = tl.load(angles, in_head).to(first.dtype)
    sin = tl.load(angles + HALF, in_head).to(first.dtype)
    rotated_first, rotated_second = first * cos - second * sin, second * cos + first * sin

    is_query = exists & (key_heads < 0)
    tl.store(source, rotated_first, is_query)
    tl.store(source + HALF, rotated_second, is_query)

    if slot >= 0:
        in_cache = (slot // PAGE_SIZE * KV_HEADS * PAGE_SIZE + slot % PAGE_SIZE) * HEAD_SIZE + pairs
        key = keys + in_cache + key_heads * (PAGE_SIZE * HEAD_SIZE)
        is_key = exists & (key_heads >= 0) & (value_heads < 0)
        tl.store(key, rotated_first, is_key)
        tl.store(key + HALF, rotated_second, is_key)

        value = values + in_cache + value_heads * (PAGE_SIZE * HEAD_SIZE)
        is_value = exists & (value_heads >= 0)
        tl.store(value, first, is_value)
        tl.store(value + HALF, second, is_value)
