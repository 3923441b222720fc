"""The cache of the layers that see every position: a page for each known token, from the start."""

from collections.abc import Iterable

from mmserve.engine.cache.group import NEVER, PagedGroup
from mmserve.engine.cache.pages import PAGE_SIZE, PagePool, pages_for
from mmserve.engine.plan import Chunk
from mmserve.engine.sequence import Sequence


class FullGroup(PagedGroup):
    def __init__(self, pool: PagePool) -> None:
        super().__init__(pool)
        self._published: dict[Sequence, int] = {}

    def longest_prefix(self, sequence: Sequence, most: int) -> int:
        prefix = sequence.computed // PAGE_SIZE
        while prefix < most and sequence.page_key(prefix) in self.pool:
            prefix += 1
        return prefix

    def start(self, sequence: Sequence, prefix: int) -> None:
        self._published[sequence] = 0
        sequence.pages.extend(map(self.pool.share, sequence.page_keys[:prefix]))
        missing = pages_for(sequence.known) - prefix
        sequence.pages.extend(self.pool.allocate() for _ in range(missing))

    def skip_to(self, sequence: Sequence, prefix: int) -> None:
        for index in range(sequence.computed // PAGE_SIZE, prefix):
            self.pool.release([sequence.pages[index]])
            sequence.pages[index] = self.pool.share(sequence.page_key(index))

    def reach(self, sequence: Sequence) -> int:
        return NEVER

    def reserve(self, sequence: Sequence, start: int, end: int) -> None:
        """It has its pages already."""

    def stretch(self, sequence: Sequence, end: int) -> int:
        spare = self.pool.free - len(self._published)  # a page is left for each sequence
        missing = min(pages_for(end) - len(sequence.pages), spare)
        sequence.pages.extend(self.pool.allocate() for _ in range(missing))
        return len(sequence.pages) * PAGE_SIZE

    def commit(self, chunk: Chunk) -> int:
        sequence, full_pages = chunk.sequence, chunk.end // PAGE_SIZE
        if sequence.cold:
            return NEVER
        for index in range(self._published[sequence], full_pages):
            self.pool.publish(sequence.pages[index], sequence.page_key(index), sequence.id, index)
        self._published[sequence] = full_pages
        return (full_pages + 1) * PAGE_SIZE

    def rewind(self, chunk: Chunk) -> bool:
        return True

    def release(self, sequence: Sequence) -> None:
        self.pool.release(reversed(sequence.pages))  # so that a prefix outlives its tail
        del sequence.pages[:], self._published[sequence]

    def can_hold(self, sequence: Sequence) -> bool:
        return pages_for(sequence.final_length) <= self.pool.size

    def spare_after(self, sequence: Sequence, prefix: int) -> int:
        shared = self.pool.count_in_use(sequence.page_keys[:prefix])
        return self.pool.free - (pages_for(sequence.known) - shared)

    def freed_by(self, sequences: Iterable[Sequence]) -> int:
        return self.pool.freed_by(sequence.pages for sequence in sequences)

    def footprint(self, pages: int) -> int:
        return pages

    def room_to_grow(self, sequence: Sequence, prefix: int) -> int:
        return NEVER

    def outgrown(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        return [s for s in sequences if PAGE_SIZE * len(s.pages) < s.known < s.final_length]

    def grow(self, sequence: Sequence) -> bool:
        if not self.pool.free:
            return False
        sequence.pages.append(self.pool.allocate())
        return True
