"""What the scheduler asks of the cache of each kind of layer.

A running sequence may skip to a cached prefix whenever it is between chunks. Each of its chunks is
reserved as it is planned, and then either committed or rewound. Two chunks may be outstanding, of
which only the later is ever rewound. Releasing the sequence voids both.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable

from mmserve.engine.cache.pages import PagePool
from mmserve.engine.plan import Chunk, StateWork
from mmserve.engine.sequence import Sequence

NEVER = sys.maxsize


class CacheGroup(ABC):
    """Prefixes are counted in pages, and named by the key of their last one."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool

    @abstractmethod
    def longest_prefix(self, sequence: Sequence, most: int) -> int:
        """The longest that it could go on from. At worst, the full pages that it has computed."""

    @abstractmethod
    def start(self, sequence: Sequence, prefix: int) -> None:
        """Takes in a sequence that holds nothing, to go on from this prefix."""

    @abstractmethod
    def skip_to(self, sequence: Sequence, prefix: int) -> None:
        """Takes a cached prefix that is longer than what it has computed."""

    @abstractmethod
    def reach(self, sequence: Sequence) -> int:
        """The position up to which its next chunk could be reserved now."""

    @abstractmethod
    def reserve(self, sequence: Sequence, start: int, end: int) -> StateWork | None:
        """Takes what a chunk within reach writes. Pages go on the sequence; slots are returned."""

    @abstractmethod
    def stretch(self, sequence: Sequence, end: int) -> int:
        """Takes what it can spare for drafts up to `end`. Returns how far a decode may now go."""

    @abstractmethod
    def commit(self, chunk: Chunk) -> int:
        """The chunk proved finite. Returns the least end of a chunk that it must hear of next."""

    @abstractmethod
    def rewind(self, chunk: Chunk) -> bool:
        """The chunk failed, perhaps half written. False if the sequence cannot go on from here."""

    @abstractmethod
    def release(self, sequence: Sequence) -> None: ...

    def distrust(self, sequence: Sequence) -> None:
        """Drops from the prefix cache all that it may have read or written."""
        self.pool.forget(sequence.page_keys)


class PagedGroup(CacheGroup):
    """One whose pool can run out, and so decides who is admitted and who is preempted."""

    headroom = 0
    """Pages that admission leaves free for chunks to borrow."""

    @abstractmethod
    def can_hold(self, sequence: Sequence) -> bool:
        """Whether it could finish if it ran alone."""

    @abstractmethod
    def spare_after(self, sequence: Sequence, prefix: int) -> int:
        """The pages left once a waiting sequence has its known tokens. Negative if too few."""

    @abstractmethod
    def freed_by(self, sequences: Iterable[Sequence]) -> int:
        """What releasing these would add to the spare pages."""

    @abstractmethod
    def footprint(self, pages: int) -> int:
        """How many a sequence of that many pages holds."""

    @abstractmethod
    def room_to_grow(self, sequence: Sequence, prefix: int) -> int:
        """How many more free pages its answer can take, if it began from this prefix."""

    @abstractmethod
    def outgrown(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        """Those that lack a page for their next token. It is asked of all in every step."""

    @abstractmethod
    def grow(self, sequence: Sequence) -> bool:
        """Gives it what it needs for its shortest chunk. False if too few pages are free."""

    def awaits_pages(self) -> bool:
        """Whether committing the step in flight would let go of some."""
        return False
