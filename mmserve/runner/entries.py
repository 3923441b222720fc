"""Where a step's chunks read and write each cache group, in the words that its kernels take."""

from array import array
from itertools import pairwise

import numpy as np

from mmserve.engine.cache.pages import PAGE_SIZE
from mmserve.engine.plan import Chunk
from mmserve_kernels.attention.paged import QUERY_TILE
from mmserve_kernels.deltanet.batch import BLOCK_TOKENS, NO_STATE

ENTRY_WORDS = 4
NO_SLOT = -1
BLOCKS_PER_TILE = QUERY_TILE // BLOCK_TOKENS


class PageEntries:
    """As in `Places` and `AttentionBatch`. `first` is the index of a chunk's first token."""

    def __init__(self, heap: "array[int]") -> None:
        self._heap = heap
        self.slots, self.decodes = array("i"), array("i")
        self._tiles: list[tuple[int, int, int, int]] = []

    def add_decode(self, first: int, position: int, pages: "array[int]") -> None:
        self.slots.append(pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE)
        self.decodes.extend((first, 1, position + 1, len(self._heap)))
        self._heap.extend(pages)

    def add_drafts(
        self, first: int, start: int, width: int, pages: "array[int]", queries: int
    ) -> None:
        """A decode of `width` tokens, in entries of so many `queries`."""
        positions = range(start, start + width)
        self.slots.extend([pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in positions])
        for done in range(0, width, queries):
            length = min(queries, width - done)
            self.decodes.extend((first + done, length, start + done + length, len(self._heap)))
        self._heap.extend(pages)

    def add_prefill(self, first: int, start: int, end: int, pages: "array[int]") -> None:
        positions = np.arange(start, end, dtype=np.int32)
        own = np.array(pages, dtype=np.int32)[positions // PAGE_SIZE]
        self.slots.frombytes((own * PAGE_SIZE + positions % PAGE_SIZE).tobytes())
        for offset in range(start, end, QUERY_TILE):
            length = min(QUERY_TILE, end - offset)
            self._tiles.append((first + offset - start, length, offset + length, len(self._heap)))
        self._heap.extend(pages)

    @property
    def counts(self) -> tuple[int, int]:
        return len(self.decodes) // ENTRY_WORDS, len(self._tiles)

    def tiles(self) -> "array[int]":
        longest_first = sorted(self._tiles, key=lambda tile: -tile[2])  # or they would end last
        return array("i", [word for tile in longest_first for word in tile])


class StateEntries:
    """As in `StateBatch`."""

    def __init__(self) -> None:
        self.decodes, self.runs, self.blocks = array("i"), array("i"), array("i")

    def add_decode(self, first: int, chunk: Chunk) -> None:
        assert chunk.state
        self.decodes.extend((first, chunk.state.source, chunk.state.target, 1 + chunk.drafts))

    def add_prefill(self, first: int, chunk: Chunk) -> None:
        """A block ends wherever a snapshot is taken."""
        assert chunk.state
        _, run, first_block = self.counts
        snapshots = dict(chunk.state.snapshots)
        for start, end in pairwise((chunk.start, *snapshots, chunk.end)):
            for at in range(start, end, BLOCK_TOKENS):
                length = min(BLOCK_TOKENS, end - at)
                snapshot = snapshots.get(at + length, NO_STATE)
                self.blocks.extend((first + at - chunk.start, length, snapshot, run))
        blocks = self.counts[2] - first_block
        self.runs.extend((first_block, blocks, chunk.state.source, chunk.state.target))

    @property
    def counts(self) -> tuple[int, int, int]:
        decodes, runs, blocks = map(len, (self.decodes, self.runs, self.blocks))
        return decodes // ENTRY_WORDS, runs // ENTRY_WORDS, blocks // ENTRY_WORDS
