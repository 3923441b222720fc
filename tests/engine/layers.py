"""The fake model's window layers and recurrent layers, which have caches of their own.

Both keep what the full layers keep, a hash of the prefix, so any wrong page or slot shows at once.
That fails the test outright: the engine would take an exception or a NaN for a fault, and mend it.
"""

from collections import Counter, defaultdict
from math import isnan

import pytest

from mmserve.engine.cache.pages import PAGE_SIZE
from mmserve.engine.plan import MAX_SNAPSHOTS, NO_STATE

UNWRITTEN = -1.0


def require(condition, message):
    if not condition:
        pytest.fail(message)


class _Layers:
    is_corrupt = False
    """A test has put NaNs in the cache."""

    def keep(self, chunk, tokens):
        """Only so many tokens of a chunk with drafts hold."""

    def _is_nan(self, found, expected):
        if isnan(sum(expected)) or (self.is_corrupt and isnan(sum(found))):
            return True
        require(found == expected, f"{type(self).__name__} read what is not their prefix")
        return False


class WindowLayers(_Layers):
    def __init__(self, window, pages):
        self._window, self._size = window, pages
        self.kv = defaultdict(lambda: [UNWRITTEN] * PAGE_SIZE)

    def check(self, chunks):
        users = Counter(page for c in chunks for page in self._pages(c, self._first_seen(c)))
        require(all(0 < page <= self._size for page in users), "a window page is missing")
        written = [page for chunk in chunks for page in self._pages(chunk, chunk.start)]
        require(all(users[page] == 1 for page in written), "a written window page is shared")

    def reads_nan(self, chunk, context):
        pages, first = chunk.sequence.window_pages, self._first_seen(chunk)
        seen = [self.kv[pages[at // PAGE_SIZE]][at % PAGE_SIZE] for at in range(first, chunk.start)]
        return isnan(sum(context)) or self._is_nan(seen, context[first:])

    def write(self, chunk, states):
        for at, state in enumerate(states, chunk.start):
            self.kv[chunk.sequence.window_pages[at // PAGE_SIZE]][at % PAGE_SIZE] = state

    def _first_seen(self, chunk):
        return max(0, chunk.start + 1 - self._window)

    def _pages(self, chunk, first):
        pages, last = chunk.sequence.window_pages, (chunk.end - 1) // PAGE_SIZE
        require(last < len(pages), "the window pages end before the chunk does")
        return pages[first // PAGE_SIZE : last + 1]


class RecurrentLayers(_Layers):
    def __init__(self, slots):
        self._size, self._written = slots, {}
        self.states = defaultdict(lambda: UNWRITTEN)

    def check(self, chunks):
        written = Counter()
        for chunk in chunks:
            require(chunk.state, "a chunk has no state")
            positions = [position for position, _ in chunk.state.snapshots]
            most = MAX_SNAPSHOTS if chunk.end - chunk.start > 1 + chunk.drafts else 0
            require(len(positions) <= most, "too many snapshots")
            require(positions == sorted(set(positions)), "snapshots out of order")
            require(all(chunk.start < at <= chunk.end for at in positions), "a snapshot outside")
            written.update([chunk.state.target, *(slot for _, slot in chunk.state.snapshots)])
        require(all(0 < slot <= self._size for slot in written), "no such slot")
        require(all(count == 1 for count in written.values()), "a slot is written twice")
        sources = [c.state.source for c in chunks if c.state.source != c.state.target]
        require(not written.keys() & sources, "a slot is read and written in one step")

    def reads_nan(self, chunk, context):
        source = chunk.state.source
        found = [] if source == NO_STATE else [self.states[source]]
        return isnan(sum(context)) or self._is_nan(found, context[-1:])

    def write(self, chunk, states):
        self._written[chunk.sequence] = states
        for position, slot in (*chunk.state.snapshots, (chunk.end, chunk.state.target)):
            self.states[slot] = states[position - chunk.start - 1]

    def keep(self, chunk, tokens):
        self.states[chunk.state.target] = self._written[chunk.sequence][tokens - 1]
