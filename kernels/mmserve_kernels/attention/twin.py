"""Paged attention in plain PyTorch: the CPU's serving path, and the kernels' reference.

On a CPU, a decode step spends more on the number of small operations than on their size. So all
indices and masks are worked out once for a step, and shared by its layers.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mmserve_kernels.attention.batch import AttentionBatch

# The keys of a few decodes are copied at a time: few enough to stay in a CPU's cache.
_GATHER_ELEMENTS = 1 << 19

Entry = list[int]


class _Part(NamedTuple):
    """One call of dense attention: a tile of one sequence, or several decodes."""

    tokens: slice | Tensor
    rows: Tensor
    """[contexts, kv_heads, length], into a cache that is viewed as one head's vector a row."""
    visible: Tensor | None


def paged_attention_torch(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: AttentionBatch,
    scale: float,
    window: int | None,
    out: Tensor,
) -> None:
    _, kv_heads, _, head_size = keys.shape
    tiles, decodes = _divide(batch, keys.shape, window)
    grouped = (len(q), kv_heads, -1, head_size)
    q, out = q.view(grouped), out.view(grouped)
    keys, values = keys.view(-1, head_size), values.view(-1, head_size)

    for tokens, rows, visible in tiles:
        # KV heads are the batch, and a group's query heads share their keys through a zero stride.
        k, v = (
            F.embedding(rows, cache).to(q.dtype).transpose(0, 1).expand(-1, q.shape[2], -1, -1)
            for cache in (keys, values)
        )
        queries = q[tokens].permute(1, 2, 0, 3)
        attended = F.scaled_dot_product_attention(queries, k, v, visible, scale=scale)
        out[tokens] = attended.permute(2, 0, 1, 3)

    for tokens, rows, visible in decodes:
        # A group's query heads take the place of query positions.
        k, v = torch.embedding(keys, rows).to(q.dtype), torch.embedding(values, rows).to(q.dtype)
        out[tokens] = F.scaled_dot_product_attention(q[tokens], k, v, visible, scale=scale)


@lru_cache(maxsize=2)  # a model may alternate between layers with and without a window
def _divide(
    batch: AttentionBatch, cache: torch.Size, window: int | None
) -> tuple[list[_Part], list[_Part]]:
    live_decodes, live_tiles = batch.counts.tolist()
    max_positions = _GATHER_ELEMENTS // (cache[1] * cache[3])
    decodes = batch.decodes[:live_decodes].tolist()
    tiles = batch.tiles[:live_tiles].tolist() + [entry for entry in decodes if entry[1] > 1]
    groups = _similar_lengths([entry for entry in decodes if entry[1] == 1], max_positions)
    return (
        [_tile(entry, batch, cache, window) for entry in tiles],
        [_decodes(entries, batch.pages, cache, window) for entries in groups],
    )


def _tile(entry: Entry, batch: AttentionBatch, cache: torch.Size, window: int | None) -> _Part:
    query_start, query_len, kv_len, page_start = entry
    tokens, first = slice(query_start, query_start + query_len), kv_len - query_len
    window, device = window or kv_len, batch.pages.device
    own = torch.arange(first, kv_len, device=device)[:, None]
    last_seen = own if batch.ahead is None else own + batch.ahead[tokens, None]
    positions = torch.arange(max(first + 1 - window, 0), int(last_seen.max()) + 1, device=device)
    visible = (positions <= last_seen) & (positions > own - window)
    return _Part(tokens, _cache_rows(batch.pages, page_start, positions[None], cache), visible)


def _decodes(entries: list[Entry], pages: Tensor, cache: torch.Size, window: int | None) -> _Part:
    longest, shortest = entries[0][2], entries[-1][2]
    span = min(longest, window or longest)
    tokens, _, kv_lens, page_starts = torch.tensor(entries, device=pages.device).unbind(1)
    # Contexts are aligned at their ends. A shorter one is padded with its own first position.
    positions = kv_lens[:, None] + torch.arange(-span, 0, device=pages.device)
    visible = (positions >= 0)[:, None, None] if shortest < span else None
    rows = _cache_rows(pages, page_starts[:, None], positions.clamp(min=0), cache)
    first = entries[0][0]
    return _Part(slice(first, first + 1) if len(entries) == 1 else tokens, rows, visible)


def _similar_lengths(decodes: list[Entry], max_positions: int) -> Iterator[list[Entry]]:
    """Batches, each longest first, that are at most a quarter padding."""
    batch: list[Entry] = []
    for entry in sorted(decodes, key=lambda entry: -entry[2]):
        longest = batch[0][2] if batch else 0
        if entry[2] < 0.75 * longest or (len(batch) + 1) * longest > max_positions:
            yield batch
            batch = []
        batch.append(entry)
    if batch:
        yield batch


def _cache_rows(
    pages: Tensor, page_starts: Tensor | int, positions: Tensor, cache: torch.Size
) -> Tensor:
    _, kv_heads, page_size, _ = cache
    page = pages[page_starts + positions // page_size].long()
    first_head_rows = page * (kv_heads * page_size) + positions % page_size
    head_offsets = torch.arange(0, kv_heads * page_size, page_size, device=pages.device)
    return first_head_rows[:, None] + head_offsets[:, None]
