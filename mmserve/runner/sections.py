"""The layout of a step's inputs: one buffer of int32 words, whose parts have fixed addresses."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from mmserve.engine.cache.pages import pages_for
from mmserve.engine.plan import MAX_SNAPSHOTS
from mmserve.models.spec import ModelSpec
from mmserve.request import MAX_LOGIT_BIASES, MAX_STOP_TOKENS
from mmserve.runner.buckets import Buckets, Shape
from mmserve.runner.entries import BLOCKS_PER_TILE, ENTRY_WORDS
from mmserve.runner.positions import AXES
from mmserve_kernels.attention.paged import QUERY_TILE
from mmserve_kernels.drafts.stream import MAX_GUESS, STREAM_WORDS
from mmserve_kernels.sampling.sampler import ROW_WORDS


class PageSections(NamedTuple):
    slots: Any
    counts: Any
    decodes: Any
    tiles: Any


class StateSections(NamedTuple):
    counts: Any
    decodes: Any
    runs: Any
    blocks: Any


class Sections(NamedTuple):
    """Holds the parts' sizes, or the parts themselves."""

    sources: Any
    """Where each token's embedding comes from; see `embed`."""
    next_sources: Any
    """For an MTP head, those of the tokens that follow. A sampled one is among the draws."""
    positions: Any
    """A word for each axis of each token."""
    adapter_slots: Any
    ahead: Any
    """As in `AttentionBatch`. It is empty for a model whose attention is always causal."""
    pages: tuple[PageSections, ...]
    """One for each of the decoder's `page_groups`."""
    states: StateSections
    stream_count: Any
    streams: Any
    """As in `Streams`."""
    last_tokens: Any
    """For each draw, the index of its token: a chunk's last, or a draft."""
    sampling: Any
    heap: Any
    """Pages, guesses, masks and biases. It comes last, so that only its used part is copied."""


class InputLayout:
    def __init__(self, spec: ModelSpec, buckets: Buckets, rows: int, most_tokens: int) -> None:
        decoder, groups = spec.decoder, len(spec.decoder.page_groups)
        self.axes = AXES if decoder.has_position_axes else 1
        tokens, rows = max(most_tokens, buckets.max_tokens), max(rows, buckets.rows[-1])
        cuts = 1 + decoder.has_states * -(-MAX_SNAPSHOTS // BLOCKS_PER_TILE)
        tiles = max(tokens // QUERY_TILE + rows * cuts, buckets.shapes[-1].query_tiles)
        self.largest = Shape(tokens, rows, tiles)
        mask, biases = -(-decoder.vocab_size // 32), 2 * (MAX_LOGIT_BIASES + MAX_STOP_TOKENS)
        decodes, tile_words = ENTRY_WORDS * rows, ENTRY_WORDS * tiles
        states = StateSections(3, decodes, tile_words, BLOCKS_PER_TILE * tile_words)
        self._sizes = Sections(
            sources=tokens,
            next_sources=tokens * decoder.has_mtp,
            positions=self.axes * tokens,
            adapter_slots=tokens,
            ahead=tokens if spec.bidirectional_rows else 0,
            pages=(PageSections(tokens, 2, decodes, tile_words),) * groups,
            states=states if decoder.has_states else StateSections(0, 0, 0, 0),
            stream_count=1,
            streams=STREAM_WORDS * rows if buckets.draft_tokens else 0,
            last_tokens=rows,
            sampling=ROW_WORDS * rows,
            heap=1 + rows * (groups * pages_for(spec.context_length) + MAX_GUESS + mask + biases),
        )
        *self._starts, self.words = accumulate((n + -n % 4 for n in _flat(self._sizes)), initial=0)
        self.sampling_start, self.heap_start = self._starts[-2:]

    def split(self, buffer: Any) -> Sections:
        places = zip(self._starts, _flat(self._sizes), strict=True)
        sections: Sections = _filled(self._sizes, (buffer[at : at + n] for at, n in places))
        return sections


def _flat(sizes: Any) -> list[int]:
    return [sizes] if isinstance(sizes, int) else [n for each in sizes for n in _flat(each)]


def _filled(sizes: Any, parts: Iterator[Any]) -> Any:
    if isinstance(sizes, int):
        return next(parts)
    return getattr(sizes, "_make", tuple)(_filled(each, parts) for each in sizes)
