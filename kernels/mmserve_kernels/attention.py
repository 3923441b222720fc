"""Causal attention over the paged KV cache, for a step that mixes decodes with prefill.

Cache slots that a query does not see may hold anything, NaN included. Neither implementation
reads a slot outside its entry's context, since masking a score does not hide a NaN value.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mmserve_kernels.attention_decode import launch_decode
from mmserve_kernels.attention_prefill import launch_prefill
from mmserve_kernels.attention_shapes import QUERY_TILE, DecodeShape, PrefillShape

__all__ = [
    "QUERY_TILE",
    "AttentionBatch",
    "paged_attention",
    "paged_attention_torch",
    "paged_attention_triton",
]

# The twin copies the keys of a few decodes at a time: few enough to stay in a CPU's cache.
_GATHER_ELEMENTS = 1 << 19


class AttentionBatch(NamedTuple):
    """A step's attention, as int32 tensors whose shapes are capacities that a graph can fix.

    An entry of either list is (query_start, query_len, kv_len, page_start). Its queries are the
    last query_len positions of a context of kv_len tokens, all of them already in the cache. The
    context's page ids begin at pages[page_start].
    """

    decodes: Tensor  # [capacity, 4], with query_len 1
    tiles: Tensor  # [capacity, 4], with query_len up to QUERY_TILE; fastest if longest come first
    counts: Tensor  # the live decodes and the live tiles; later entries are never read
    pages: Tensor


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
    decodes, tiles, counts, pages = batch
    if tiles.shape[0]:
        launch_prefill(q, keys, values, tiles, counts, pages, scale, window, out, prefill_shape)
    if decodes.shape[0]:
        launch_decode(q, keys, values, decodes, counts, pages, scale, window, out, decode_shape)


def paged_attention_torch(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: AttentionBatch,
    scale: float,
    window: int | None,
    out: Tensor,
) -> None:
    live_decodes, live_tiles = batch.counts.tolist()
    _, kv_heads, _, head_size = keys.shape
    q, out = q.unflatten(1, (kv_heads, -1)), out.unflatten(1, (kv_heads, -1))

    for tile in batch.tiles[:live_tiles].tolist():
        _attend_tile(q, keys, values, batch.pages, tile, scale, window, out)

    max_positions = _GATHER_ELEMENTS // (kv_heads * head_size)
    for decodes in _similar_lengths(batch.decodes[:live_decodes].tolist(), max_positions):
        _attend_decodes(q, keys, values, batch.pages, decodes, scale, window, out)


def _attend_tile(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    pages: Tensor,
    tile: list[int],
    scale: float,
    window: int | None,
    out: Tensor,
) -> None:
    query_start, query_len, kv_len, page_start = tile
    window = window or kv_len
    positions = torch.arange(max(kv_len - query_len + 1 - window, 0), kv_len, device=q.device)
    query_positions = positions[-query_len:, None]
    visible = (positions <= query_positions) & (positions > query_positions - window)

    # KV heads are the batch, and a group's query heads share their keys through a zero stride.
    k, v = (
        gathered.transpose(0, 1).expand(-1, q.shape[2], -1, -1)
        for gathered in _gather(keys, values, pages, page_start, positions[None])
    )
    tokens = slice(query_start, query_start + query_len)
    queries = q[tokens].permute(1, 2, 0, 3)
    attended = F.scaled_dot_product_attention(queries, k, v, visible, scale=scale)
    out[tokens] = attended.permute(2, 0, 1, 3)


def _attend_decodes(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    pages: Tensor,
    decodes: list[list[int]],
    scale: float,
    window: int | None,
    out: Tensor,
) -> None:
    longest, shortest = decodes[0][2], decodes[-1][2]
    span = min(longest, window or longest)
    tokens, _, kv_lens, page_starts = torch.tensor(decodes, device=q.device).unbind(1)
    # Contexts are aligned at their ends. A shorter one is padded with its own first position.
    positions = kv_lens[:, None] + torch.arange(-span, 0, device=q.device)
    visible = (positions >= 0)[:, None, None] if shortest < span else None
    k, v = _gather(keys, values, pages, page_starts[:, None], positions.clamp_(min=0))
    # A group's query heads take the place of query positions.
    out[tokens] = F.scaled_dot_product_attention(q[tokens], k, v, visible, scale=scale)


def _similar_lengths(decodes: list[list[int]], max_positions: int) -> Iterator[list[list[int]]]:
    """Batches, each longest first, that are at most a quarter padding."""
    batch: list[list[int]] = []
    for entry in sorted(decodes, key=lambda entry: -entry[2]):
        longest = batch[0][2] if batch else 0
        if entry[2] < 0.75 * longest or (len(batch) + 1) * longest > max_positions:
            yield batch
            batch = []
        batch.append(entry)
    if batch:
        yield batch


def _gather(
    keys: Tensor, values: Tensor, pages: Tensor, page_starts: Tensor | int, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """Copy out [contexts, length] positions as [contexts, kv_heads, length, head_size]."""
    _, kv_heads, page_size, head_size = keys.shape
    page = pages[page_starts + positions // page_size].long()
    first_head_rows = page * (kv_heads * page_size) + positions % page_size
    head_offsets = torch.arange(0, kv_heads * page_size, page_size, device=keys.device)
    rows = first_head_rows[:, None] + head_offsets[:, None]
    return F.embedding(rows, keys.view(-1, head_size)), F.embedding(
        rows, values.view(-1, head_size)
    )
