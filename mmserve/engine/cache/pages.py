"""A pool of pages, or of recurrent states' slots, and the prefix cache over them."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from itertools import chain

from mmserve.engine.cache.index import Index

PAGE_SIZE = 16
CANARY_PAGE = 0


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class PagePool:
    """Counts each page's users. A published page outlives them, until its room is needed.

    A page may be handed out again while a step in flight still uses it, because the device runs
    steps in order.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._blank = list(range(size, CANARY_PAGE, -1))
        self._users = [0] * (size + 1)
        self._idle: OrderedDict[int, None] = OrderedDict()  # published; least recently used first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._index: Index | None = None

    def inherit(self, index: Index) -> None:
        """Starts from what a verified index holds, and keeps that up to date from now on."""
        pages, keys, _ = index.entries()
        self._index, self._idle = index, OrderedDict.fromkeys(pages)
        self._page_of = dict(zip(keys, pages, strict=True))
        self._key_of = dict(zip(pages, keys, strict=True))
        self._blank = [page for page in self._blank if page not in self._key_of]

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def allocate(self) -> int:
        if not self._blank:
            self.unpublish([next(iter(self._idle))])
        page = self._blank.pop()
        self._users[page] = 1
        return page

    def __contains__(self, key: bytes) -> bool:
        return key in self._page_of

    def share(self, key: bytes) -> int:
        """Takes the page that is published under this key."""
        page = self._page_of[key]
        self._users[page] += 1
        self._idle.pop(page, None)
        return page

    def count_in_use(self, keys: Iterable[bytes]) -> int:
        """How many of these published pages could be shared without taking a free one."""
        return sum(self._users[self._page_of[key]] > 0 for key in keys)

    def freed_by(self, holders: Iterable[Iterable[int]]) -> int:
        """How many pages would be free if these let go of theirs."""
        releases = Counter(chain.from_iterable(holders))
        return sum(self._users[page] == count for page, count in releases.items())

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def publish(self, page: int, key: bytes, author: int, place: int) -> None:
        """`author` is the id of the request that wrote it, as the page of this number."""
        # A copy in use outlasts an idle one, whose eviction would cut off all that follows it.
        if (idle := self._page_of.get(key, CANARY_PAGE)) in self._idle:
            self.unpublish([idle])
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key
            if self._index:
                self._index.add(page, key, author, place)

    def is_settled(self, key: bytes) -> bool:
        """Whether it is published, and as sure to outlive the worker as it will ever be."""
        page = self._page_of.get(key)
        return page is not None and not (self._index and page in self._index.unsealed)

    def evict_first(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            if (page := self._page_of.get(key, CANARY_PAGE)) in self._idle:
                self._idle.move_to_end(page, last=False)

    def flush(self) -> None:
        self.unpublish(list(self._key_of))

    def forget(self, keys: Iterable[bytes]) -> None:
        self.unpublish([self._page_of[key] for key in keys if key in self._page_of])

    def unpublish(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page in self._key_of:
                del self._page_of[self._key_of.pop(page)]
                if self._index:
                    self._index.remove(page)
            if page in self._idle:
                del self._idle[page]
                self._blank.append(page)
