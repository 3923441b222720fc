"""Attention over the paged KV cache, for a step that mixes decodes with prefill.

Cache slots that a query does not see may hold anything, NaN included. Neither implementation
reads a slot outside its entry's context, since masking a score does not hide a NaN value.
"""

from functools import partial

from torch import Tensor

from mmserve_kernels.attention.batch import AttentionBatch
from mmserve_kernels.attention.decode import launch_decode
from mmserve_kernels.attention.prefill import launch_prefill
from mmserve_kernels.attention.shapes import QUERY_TILE, decode_shape, prefill_shape, with_fallback
from mmserve_kernels.attention.twin import paged_attention_torch
from mmserve_kernels.device import device_limits
from mmserve_kernels.fallback import kernel_or_twin, launch_first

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
    [pages, kv_heads, page_size, head_size] caches, which may be FP8. With a `window`, a query sees
    that many positions, itself included. The window does not limit what it sees ahead.
    """
    implementation = kernel_or_twin(paged_attention_triton, paged_attention_torch, q)
    implementation(q, keys, values, batch, scale, window, out)


def paged_attention_triton(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: AttentionBatch,
    scale: float,
    window: int | None,
    out: Tensor,
) -> None:
    (_, heads, head_size), limits = q.shape, device_limits(q.device)
    if batch.tiles.shape[0]:
        prefill = prefill_shape(head_size, q.dtype, limits)
        launch = partial(launch_prefill, q, keys, values, batch, scale, window, out)
        launch_first("prefill attention", with_fallback(prefill), launch, q.device)
    if batch.decodes.shape[0]:
        rows = heads // keys.shape[1] * batch.decode_queries
        decode = decode_shape(head_size, rows, q.dtype, limits.shared_memory, keys.itemsize == 1)
        launch = partial(launch_decode, q, keys, values, batch, scale, window, out)
        launch_first("decode attention", with_fallback(decode), launch, q.device)
