"""What the attention of one step is asked to do."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class AttentionBatch:
    """Int32 tensors whose shapes are capacities that a graph can fix. Make one for each step.

    An entry of either list is (query_start, query_len, kv_len, page_start). Its queries are the
    last query_len positions of a context of kv_len tokens, all of them already in the cache. The
    context's page ids begin at pages[page_start].
    """

    decodes: Tensor  # [capacity, 4], with query_len up to `decode_queries`
    tiles: Tensor  # [capacity, 4], with query_len up to QUERY_TILE; fastest if longest come first
    counts: Tensor  # the live decodes and the live tiles; later entries are never read
    pages: Tensor
    ahead: Tensor | None = None
    """For each token of a tile, how many later positions it sees too. They are in the cache, though
    perhaps past the entry's kv_len. None if attention is always causal."""
    decode_queries: int = 1
    """More than 1 in a step with drafts. Each value is a variant of the decode kernel."""
