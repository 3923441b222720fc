"""A model's cache groups, as one. The scheduler sees no page and no slot."""

from collections.abc import Collection

from mmserve.engine.cache.full import FullGroup
from mmserve.engine.cache.group import CacheGroup, PagedGroup
from mmserve.engine.cache.pages import PAGE_SIZE, PagePool, pages_for
from mmserve.engine.cache.state import StateGroup
from mmserve.engine.cache.window import WindowGroup
from mmserve.engine.capacity import Capacity
from mmserve.engine.plan import Chunk, StateWork
from mmserve.engine.sequence import Sequence


class CacheGroups:
    def __init__(self, capacity: Capacity, pages: PagePool) -> None:
        self.full = FullGroup(pages)
        self.window = WindowGroup(capacity) if capacity.window_pages else None
        self.state = StateGroup(capacity.state_slots) if capacity.state_slots else None
        self.paged: list[PagedGroup] = [group for group in (self.full, self.window) if group]
        self._sparse: list[CacheGroup] = [group for group in (self.window, self.state) if group]
        """Those that may serve a prefix and yet not a shorter one."""
        self.all = [self.full, *self._sparse]

    def longest_prefix(self, sequence: Sequence) -> int:
        """In pages: the longest that every group can serve."""
        return self._agree(sequence, self._match(sequence))

    def start(self, sequence: Sequence) -> None:
        prefix = self.longest_prefix(sequence)
        for group in self.all:
            group.start(sequence, prefix)
        _skip(sequence, prefix)

    def reuse_prefix(self, sequence: Sequence) -> None:
        """Skips what others have computed since this sequence started."""
        own, matched = sequence.computed // PAGE_SIZE, self._match(sequence)
        if matched == own:
            return
        sequence.branch_point = matched * PAGE_SIZE
        if (prefix := self._agree(sequence, matched)) > own:
            for group in self.all:
                group.skip_to(sequence, prefix)
            _skip(sequence, prefix)

    def reach(self, sequence: Sequence) -> int:
        return min(group.reach(sequence) for group in self.all)

    def reserve(self, sequence: Sequence, end: int) -> StateWork | None:
        """For a chunk of prefill. A decode has its pages from `grow`, and needs only `state`."""
        works = [group.reserve(sequence, sequence.computed, end) for group in self.all]
        return next(filter(None, works), None)

    def stretch(self, sequence: Sequence, end: int) -> int:
        """How far towards `end` a decode that was just reserved may go on, with drafts."""
        for group in self.all:
            end = min(end, group.stretch(sequence, end))
        return end

    def commit(self, chunk: Chunk) -> None:
        """May be left out for a chunk that ends before its sequence's `commit_at`."""
        chunk.sequence.commit_at = min([group.commit(chunk) for group in self.all])

    def rewind(self, chunk: Chunk) -> bool:
        """False if the sequence must be released, to start again from a prefix."""
        return all(group.rewind(chunk) for group in self.all)

    def release(self, sequence: Sequence) -> None:
        for group in self.all:
            group.release(sequence)
        sequence.commit_at = sequence.branch_point = sequence.reused_pages = 0

    def distrust(self, sequence: Sequence) -> None:
        for group in self.all:
            group.distrust(sequence)

    def flush(self) -> None:
        for group in self.all:
            group.pool.flush()

    # Room. Pools of different sizes are compared as parts of the whole, in the full group's pages.

    @property
    def size(self) -> int:
        return self.full.pool.size

    @property
    def pages_in_use(self) -> int:
        """Of the fuller pool."""
        return max(self._scaled(group, group.pool.size - group.pool.free) for group in self.paged)

    def weight(self, sequence: Sequence, pages_to_come: int = 0) -> int:
        """Its part of the pool of which it takes most, as in dominant resource fairness."""
        pages = pages_for(sequence.known) + pages_to_come
        window = self.window
        return max(pages, self._scaled(window, window.footprint(pages))) if window else pages

    def can_hold(self, sequence: Sequence) -> bool:
        return all(group.can_hold(sequence) for group in self.paged)

    def fits(self, sequence: Sequence, prefix: int, victims: Collection[Sequence] = ()) -> bool:
        return all(g.spare_after(sequence, prefix) + g.freed_by(victims) >= 0 for g in self.paged)

    def _scaled(self, group: PagedGroup, pages: int) -> int:
        return -(-pages * self.size // group.pool.size)

    def _match(self, sequence: Sequence) -> int:
        return self.full.longest_prefix(sequence, sequence.reusable_pages)

    def _agree(self, sequence: Sequence, prefix: int) -> int:
        while True:
            asked = prefix
            for group in self._sparse:
                prefix = group.longest_prefix(sequence, prefix)
            if prefix == asked:
                return prefix


def _skip(sequence: Sequence, prefix: int) -> None:
    if sequence.known == sequence.prompt_length:
        sequence.cached_tokens += prefix * PAGE_SIZE - sequence.computed
    sequence.computed, sequence.reused_pages = prefix * PAGE_SIZE, prefix
