"""The cache of the layers that see only a window, which let go of their pages as it moves on.

Pages are taken as a chunk is planned, but let go only when it is committed, since a chunk that
fails must find its window again. So a long chunk borrows pages, and shrinks if there are few.
Admission counts borrowed pages as free, and those that prompts will come to keep as taken.
"""

from collections.abc import Iterable
from itertools import repeat

from mmserve.engine.cache.group import PagedGroup
from mmserve.engine.cache.pages import PAGE_SIZE, PagePool, pages_for
from mmserve.engine.capacity import Capacity
from mmserve.engine.plan import Chunk
from mmserve.engine.sequence import Sequence

_NOT_HELD = 0
_MOST_HEADROOM = 0.25  # of the pool


def least_window_pages(window: int, most_tokens: int) -> int:
    """The pool in which any sequence can finish, if no chunk has to exceed `most_tokens`."""
    return pages_for(window - 1 + most_tokens - 1) + 1  # the first position may end its page


class WindowGroup(PagedGroup):
    def __init__(self, capacity: Capacity) -> None:
        super().__init__(PagePool(capacity.window_pages))
        self._window, self._whole_spans = capacity.window, capacity.whole_spans
        self._decoding_pages = least_window_pages(capacity.window, 1)
        two_steps = 2 * pages_for(capacity.step_tokens)
        self.headroom = min(two_steps, int(_MOST_HEADROOM * self.pool.size))
        self._first: dict[Sequence, int] = {}  # the index of the first page that each holds
        self._published: dict[Sequence, int] = {}
        self._due: dict[Sequence, int] = {}
        """What a prompt will yet take and keep, less what it has borrowed. Never 0."""

    def longest_prefix(self, sequence: Sequence, most: int) -> int:
        own, prefix = sequence.computed // PAGE_SIZE, most
        for index in reversed(range(own, most)):
            if index < self._first_seen(prefix * PAGE_SIZE):
                break
            if sequence.page_key(index) not in self.pool:
                prefix = index
        return prefix

    def start(self, sequence: Sequence, prefix: int) -> None:
        self._first[sequence] = self._published[sequence] = 0
        self.skip_to(sequence, prefix)

    def skip_to(self, sequence: Sequence, prefix: int) -> None:
        pages, position = sequence.window_pages, prefix * PAGE_SIZE
        self._cut_to(sequence, sequence.computed // PAGE_SIZE)
        pages.extend(repeat(_NOT_HELD, self._first_seen(position) - len(pages)))
        self._slide_to(sequence, position)
        pages.extend(map(self.pool.share, sequence.page_keys[len(pages) : prefix]))
        self._account(sequence, position)

    def reach(self, sequence: Sequence) -> int:
        free = self.pool.free
        # A page is left for each sequence, or the next step might have to wait for this one.
        more = max(0, free - len(self._first), min(free, self._due.get(sequence, 0)))
        return (len(sequence.window_pages) + more) * PAGE_SIZE

    def reserve(self, sequence: Sequence, start: int, end: int) -> None:
        missing = pages_for(end) - len(sequence.window_pages)
        sequence.window_pages.extend(self.pool.allocate() for _ in range(missing))
        self._account(sequence, end)

    def stretch(self, sequence: Sequence, end: int) -> int:
        pages = sequence.window_pages
        missing = pages_for(min(end, self.reach(sequence))) - len(pages)
        pages.extend(self.pool.allocate() for _ in range(missing))
        return len(pages) * PAGE_SIZE

    def commit(self, chunk: Chunk) -> int:
        sequence, full_pages = chunk.sequence, chunk.end // PAGE_SIZE
        if not sequence.cold:
            for index in range(max(self._first[sequence], self._published[sequence]), full_pages):
                page = sequence.window_pages[index]
                self.pool.publish(page, sequence.page_key(index), sequence.id, index)
            self._published[sequence] = full_pages
        self._slide_to(sequence, chunk.end)
        if sequence in self._due or chunk.end - chunk.start > 1:
            self._account(sequence, sequence.computed)
            return 0
        first_is_passed = (self._first[sequence] + 1) * PAGE_SIZE + self._window - 1
        return min(first_is_passed, (full_pages + 1) * PAGE_SIZE)

    def rewind(self, chunk: Chunk) -> bool:
        self._cut_to(chunk.sequence, pages_for(chunk.start + chunk.slack))
        self._account(chunk.sequence, chunk.start)
        return True

    def release(self, sequence: Sequence) -> None:
        self._cut_to(sequence, self._first.pop(sequence))
        del sequence.window_pages[:], self._published[sequence]
        self._due.pop(sequence, None)

    def can_hold(self, sequence: Sequence) -> bool:
        return min(self._peak(sequence), pages_for(sequence.final_length)) <= self.pool.size

    def spare_after(self, sequence: Sequence, prefix: int) -> int:
        first = self._first_seen(prefix * PAGE_SIZE)
        shared = self.pool.count_in_use(sequence.page_keys[first:prefix])
        need = min(pages_for(sequence.known) - first - shared, self._peak(sequence))
        return self.pool.free - sum(self._due.values()) - need

    def freed_by(self, sequences: Iterable[Sequence]) -> int:
        held = {each: each.window_pages[self._first[each] :] for each in sequences}
        return self.pool.freed_by(held.values()) + sum(self._due.get(each, 0) for each in held)

    def footprint(self, pages: int) -> int:
        return min(pages, self._decoding_pages)

    def room_to_grow(self, sequence: Sequence, prefix: int) -> int:
        """Passing a page of its prefix frees nothing, if others share it."""
        return max(0, self._decoding_pages - (pages_for(sequence.known) - prefix))

    def outgrown(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        full = [s for s in sequences if PAGE_SIZE * len(s.window_pages) <= s.computed]
        return [s for s in full if s.computed < max(s.prompt_length, s.final_length - 1)]

    def stalled(self, prompts: Iterable[Sequence]) -> list[Sequence]:
        """Those that lack pages for their shortest chunk, which may be a whole span."""
        return [s for s in prompts if PAGE_SIZE * len(s.window_pages) < self._least_end(s)]

    def grow(self, sequence: Sequence) -> bool:
        missing = pages_for(self._least_end(sequence)) - len(sequence.window_pages)
        if missing > self.pool.free:
            return False
        sequence.window_pages.extend(self.pool.allocate() for _ in range(missing))
        if sequence in self._due:
            self._account(sequence, sequence.computed)
        return True

    def awaits_pages(self) -> bool:
        return any(first < self._first_seen(each.computed) for each, first in self._first.items())

    def _first_seen(self, position: int) -> int:
        """The index of the first page that the token at this position sees."""
        return max(0, position + 1 - self._window) // PAGE_SIZE

    def _least_end(self, sequence: Sequence) -> int:
        start = sequence.computed
        if self._whole_spans and start < sequence.prompt_length:
            return next((s.stop for s in sequence.request.spans() if start in s), start + 1)
        return min(start + 1, max(sequence.prompt_length, sequence.final_length - 1))

    def _peak(self, sequence: Sequence) -> int:
        """The most pages that it cannot do without."""
        spans = sequence.request.spans() if self._whole_spans else ()
        return least_window_pages(self._window, max(map(len, spans), default=1))

    def _slide_to(self, sequence: Sequence, position: int) -> None:
        pages = sequence.window_pages
        for index in range(self._first[sequence], self._first_seen(position)):
            if pages[index] != _NOT_HELD:
                self.pool.release([pages[index]])
            pages[index], self._first[sequence] = _NOT_HELD, index + 1

    def _cut_to(self, sequence: Sequence, length: int) -> None:
        self.pool.release(reversed(sequence.window_pages[length:]))  # a prefix outlives its tail
        del sequence.window_pages[length:]

    def _account(self, sequence: Sequence, computed: int) -> None:
        pages, seen = sequence.window_pages, self._first_seen(computed)
        borrowed = self.pool.freed_by([pages[self._first[sequence] : seen]])
        to_come = max(0, pages_for(sequence.known) - len(pages))
        if to_come:
            kept = self.pool.freed_by([pages[seen:]])
            to_come = min(to_come, max(0, self._peak(sequence) - kept))
        self._due.pop(sequence, None)
        if to_come != borrowed:
            self._due[sequence], sequence.commit_at = to_come - borrowed, 0
