"""Turns a step's chunks into the words that its kernels read. All of it is the host's work."""

from array import array
from collections.abc import Iterable

import numpy as np

from mmserve.engine.drafts import MAX_DRAFTS
from mmserve.engine.plan import Chunk
from mmserve.engine.sequence import Sequence
from mmserve.models.decoder_spec import CacheGroup
from mmserve.request import IMAGE_SLOT
from mmserve.runner.buckets import Shape
from mmserve.runner.entries import BLOCKS_PER_TILE, NO_SLOT, PageEntries, StateEntries
from mmserve.runner.masks import Masks
from mmserve.runner.rows import BIAS, RowStates
from mmserve.runner.store import Store, pool_rows
from mmserve_kernels.attention.shapes import free_queries
from mmserve_kernels.drafts.stream import Stream
from mmserve_kernels.sampling.sampler import NO_MASK, pack_row
from mmserve_vision.layout import NEWLINE


class Gathered:
    """The content of a step's `Sections`, before it is padded."""

    def __init__(self, groups: Iterable[CacheGroup]) -> None:
        self.sources, self.positions, self.adapter_slots = array("i"), array("i"), array("i")
        self.last_tokens, self.next_sources = array("i"), array("i")
        self.heap = array("i", [0])  # so that no mask starts at NO_MASK
        self.pages = {group: PageEntries(self.heap) for group in groups}
        self.states = StateEntries()
        self.streams: list[Stream] = []
        self.ids: list[int] = []
        self.draws: dict[int, bytes] = {}
        """The sampler's rows for each chunk, by its sequence's id."""
        self._mask_starts = {b"": NO_MASK}
        self.bidirectional: list[range] = []
        """Runs of tokens that see each other."""

    def start_of(self, mask: bytes) -> int:
        """In the heap, which gets each once: answers under one grammar mostly share a few."""
        if mask not in self._mask_starts:
            self._mask_starts[mask] = len(self.heap)
            self.heap.frombytes(mask)
        return self._mask_starts[mask]

    def add_padding(self, axes: int) -> None:
        self.sources.append(0)
        self.positions.extend([0] * axes)
        for entries in self.pages.values():
            entries.slots.append(NO_SLOT)

    def add_stream(self, chunk: Chunk, position: int, axes: int) -> None:
        """After its first token. The device fills in the drafts."""
        token, guess = len(self.sources) - 1, array("i")
        if chunk.drafts and chunk.uses_mtp:
            guess.append(0)
        elif chunk.drafts and chunk.proposal:
            guess = chunk.proposal.tokens
        own = token, len(self.last_tokens) - 1, chunk.width, chunk.sequence.row, bool(chunk.slack)
        entries = next(iter(self.pages.values())).counts[0], self.states.counts[0]
        self.streams.append(Stream(*own, *entries, len(self.heap), len(guess)))
        self.heap.extend(guess)
        drafts = range(1, chunk.width)
        self.sources.extend([0] * chunk.drafts)
        self.positions.extend([position + depth for depth in drafts for _ in range(axes)])
        self.last_tokens.extend([token + depth for depth in drafts])

    def add_next_sources(self, chunk: Chunk) -> None:
        """After its tokens."""
        self.next_sources += self.sources[len(self.next_sources) + 1 : -chunk.drafts or None]
        if chunk.draws:
            draws = len(self.last_tokens)
            self.next_sources.extend(range(chunk.drafts - draws, -draws - 1, -1))
            return
        # An image's next row may not be encoded yet. A stand-in costs only some acceptance.
        follower = max(chunk.sequence.tokens[chunk.end : chunk.end + 1], default=IMAGE_SLOT)
        self.next_sources.append(max(self.sources[-1], 0) if follower == IMAGE_SLOT else follower)

    @property
    def sampling(self) -> bytes:
        """Empty while the draws are deferred."""
        return b"".join(map(self.draws.__getitem__, self.ids)) if self.draws else b""

    @property
    def shape(self) -> Shape:
        decodes, tiles = next(iter(self.pages.values())).counts
        *_, blocks = self.states.counts
        tiles = max(tiles, -(-blocks // BLOCKS_PER_TILE))
        has_drafts = any(stream.width > 1 for stream in self.streams)
        return Shape(len(self.sources), decodes, tiles, has_drafts)


class Gatherer:
    def __init__(self, store: Store, states: RowStates, axes: int) -> None:
        self._spec, self._states, self._axes = store.spec, states, axes
        decoder = store.spec.decoder
        self._groups, self._has_states = decoder.page_groups, decoder.has_states
        self._newline_source = decoder.vocab_size + store.features.shape[1] - 1
        self._masks = Masks(store.spec, states)
        self.decode_queries = 1 + MAX_DRAFTS
        """The tokens in an attention entry of a step with drafts. The twin takes any number."""
        if store.device.type == "cuda":
            groups = (each.heads // each.kv_heads for each in decoder.attention)
            self.decode_queries = free_queries(max(groups))

    def gather(self, chunks: list[Chunk], with_draws: bool) -> Gathered:
        gathered = Gathered(self._groups)
        gathered.ids = [chunk.sequence.id for chunk in chunks]
        for chunk in chunks:
            self._add_tokens(gathered, chunk)
            if self._spec.decoder.has_mtp:
                gathered.add_next_sources(chunk)
        if with_draws:
            self.add_draws(gathered, chunks)
        for chunk in chunks if self._spec.adapter_slots else ():
            gathered.adapter_slots += array("i", [chunk.sequence.adapter_slot]) * chunk.width
        return gathered

    def add_draws(self, gathered: Gathered, chunks: list[Chunk]) -> None:
        """For those that have none yet, in any order."""
        for chunk in chunks:
            if chunk.sequence.id not in gathered.draws:
                gathered.draws[chunk.sequence.id] = self._pack_draws(gathered, chunk)

    def _pack_draws(self, gathered: Gathered, chunk: Chunk) -> bytes:
        sequence, sampling, heap = chunk.sequence, chunk.sequence.sampling, gathered.heap
        output_index = chunk.end - sequence.prompt_length if chunk.draws else -1
        bars_stops = 0 <= output_index < sampling.min_new_tokens
        biases = b""
        if bars_stops or sampling.logit_bias:
            biases = self._states.of(sequence).biases(sequence, bars_stops)
        starts = [NO_MASK] * (1 + chunk.drafts) if chunk.draws else []
        if chunk.draws and (sequence.is_guided or sampling.allowed_token_ids):
            starts = [gathered.start_of(mask) for mask in self._masks.of(chunk)]
        packed = b""
        for depth in range(1 + chunk.drafts):
            draws = depth < len(starts)
            packed += pack_row(
                sampling,
                row=sequence.row,
                output_index=output_index + depth if draws else -1,
                bias_start=len(heap),
                bias_count=len(biases) // BIAS.size,
                mask_start=starts[depth] if draws else NO_MASK,
                depth=depth,
            )
        if biases:
            heap.frombytes(biases)
        return packed

    def _add_tokens(self, gathered: Gathered, chunk: Chunk) -> None:
        sequence, start, end = chunk.sequence, chunk.start, chunk.end
        first = len(gathered.sources)
        gathered.last_tokens.append(first + max(end - start - 1, 0))
        if start == end:
            gathered.add_padding(self._axes)
            return
        family = self._spec.vision if self._axes > 1 else None
        if end - start == 1 and start >= sequence.prompt_length:
            shift = self._states.of(sequence).positions(sequence, family).shift if family else 0
            self._add_decode(gathered, chunk, start + shift)
            return
        gathered.sources.frombytes(self._sources(sequence, start, end).tobytes())
        if family:
            positions = self._states.of(sequence).positions(sequence, family).between(start, end)
        else:
            positions = np.arange(start, end, dtype=np.int32)
        gathered.positions.frombytes(positions.tobytes())
        for group, entries in gathered.pages.items():
            pages = sequence.pages if group == "full" else sequence.window_pages
            entries.add_prefill(first, start, end, pages)
        if self._has_states:
            gathered.states.add_prefill(first, chunk)
        for span in sequence.request.spans() if self._spec.bidirectional_rows else ():
            if inside := range(max(span.start, start) - start, min(span.stop, end) - start):
                gathered.bidirectional.append(range(first + inside.start, first + inside.stop))

    def _add_decode(self, gathered: Gathered, chunk: Chunk, position: int) -> None:
        sequence, start, first = chunk.sequence, chunk.start, len(gathered.sources)
        on_host = start < len(sequence.tokens)
        gathered.sources.append(sequence.tokens[start] if on_host else -sequence.row - 1)
        gathered.positions.extend([position] * self._axes)
        if chunk.drafts or chunk.slack:
            gathered.add_stream(chunk, position, self._axes)
        for group, entries in gathered.pages.items():
            pages = sequence.pages if group == "full" else sequence.window_pages
            if chunk.drafts:
                entries.add_drafts(first, start, chunk.width, pages, self.decode_queries)
            else:
                entries.add_decode(first, start, pages)
        if self._has_states:
            gathered.states.add_decode(first, chunk)

    def _sources(self, sequence: Sequence, start: int, end: int) -> np.ndarray:
        sources = np.array(sequence.tokens[start:end], dtype=np.int32)
        for index, features in sequence.features.items():
            image, family = sequence.request.images[index], self._spec.vision
            if family is None or image.start >= end:
                continue
            rows = family.feature_rows(image.layout)
            in_pool = pool_rows(features, family.rows_per_tile)[rows]
            found = np.where(
                rows == NEWLINE, self._newline_source, self._spec.decoder.vocab_size + in_pool
            )
            places = np.concatenate([np.arange(at, at + length) for at, length in image.spans])
            inside = (start <= places) & (places < end)
            sources[places[inside] - start] = found[inside]
        return sources
