"""Causal attention over the paged KV cache, for a step that mixes decodes with prefill.

Cache slots that a query does not see may hold anything, NaN included. Neither implementation
reads a slot outside its entry's context, since masking a score does not hide a NaN value.
"""

from torch import Tensor

from mmserve_kernels.attention_batch import AttentionBatch
from mmserve_kernels.attention_decode import launch_decode
from mmserve_kernels.attention_prefill import launch_prefill
from mmserve_kernels.attention_shapes import QUERY_TILE, DecodeShape, PrefillShape
from mmserve_kernels.attention_twin import paged_attention_torch

__all__ = [
    "QUERY_TILE",
    "AttentionBatch",
    "paged_attention",
    "paged_attention_torch",
    "paged_attention_triton",
]


def paged_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: AttentionBatch,
    scale: float,
    window: int | None,
    out: Tensor,
) -> None:
    """Write the rows of `out` that belong to a live entry, and leave the others alone.

    `q` is [tokens, heads, head_size] and may be strided; `out` is contiguous, as are the
    [pages, kv_heads, page_size, head_size] caches. With a `window`, a query sees that many
    positions, itself included.
    """
    implementation = paged_attention_triton if q.is_cuda else paged_attention_torch
    implementation(q, keys, values, batch, scale, window, out)


def paged_attention_triton(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: AttentionBatch,
    scale: float,
    window: int | None,
    out: Tensor,
    decode_shape: DecodeShape | None = None,
    prefill_shape: PrefillShape | None = None,
) -> None:
    decodes, tiles, counts, pages = batch.decodes, batch.tiles, batch.counts, batch.pages
    if tiles.shape[0]:
        launch_prefill(q, keys, values, tiles, counts, pages, scale, window, out, prefill_shape)
    if decodes.shape[0]:
        launch_decode(q, keys, values, decodes, counts, pages, scale, window, out, decode_shape)
