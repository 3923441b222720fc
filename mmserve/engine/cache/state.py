"""The cache of the layers that have a recurrent state: a live one for each sequence, and snapshots.

Both come from one pool, so the slots of idle rows hold snapshots. With no step in flight a sequence
holds one slot at most: its live state, or the snapshot that it will go on from. There are more
slots than rows, so one that finds none free gets its own as soon as that step is committed.
"""

from mmserve.engine.cache.group import NEVER, CacheGroup
from mmserve.engine.cache.pages import PAGE_SIZE, PagePool
from mmserve.engine.plan import MAX_SNAPSHOTS, NO_STATE, Chunk, StateWork
from mmserve.engine.sequence import Sequence

SNAPSHOT_INTERVAL = 4096  # bounds what a preempted sequence computes again
# Answers also leave rolling snapshots, so close together that a failure costs all of them at most
# about that many tokens. Fewer answers leave fewer, since drafts have to stop at each.
ROLLING_INTERVALS = 64, 512
_THOUGHT_TOKENS = 4  # Qwen3.5's prompts end in up to so many, which the next turn's prompt drops


class StateGroup(CacheGroup):
    def __init__(self, slots: int) -> None:
        super().__init__(PagePool(slots))
        self._live: dict[Sequence, StateWork] = {}  # the work of a chunk that stays in its slot
        self._sources: dict[Sequence, int] = {}  # of those that have no live state yet
        self._in_flight: dict[Sequence, dict[int, bytes]] = {}
        """The snapshots that its outstanding chunks read or write, and their keys."""
        self._coming: set[bytes] = set()  # so that equal prompts in one step take only one
        self._rolling: dict[Sequence, list[bytes]] = {}
        """The keys of an answer's latest snapshot, and of those that it has yet to replace."""

    def longest_prefix(self, sequence: Sequence, most: int) -> int:
        own = sequence.computed // PAGE_SIZE
        return next((n for n in range(most, own, -1) if sequence.page_key(n - 1) in self.pool), own)

    def start(self, sequence: Sequence, prefix: int) -> None:
        self._in_flight[sequence] = {}
        self.skip_to(sequence, prefix)

    def skip_to(self, sequence: Sequence, prefix: int) -> None:
        self._drop_state(sequence)
        source = self.pool.share(sequence.page_key(prefix - 1)) if prefix else NO_STATE
        self._sources[sequence] = source

    def reach(self, sequence: Sequence) -> int:
        has_slot = sequence in self._live or self.pool.free or self._owns_source(sequence)
        return NEVER if has_slot else sequence.computed

    def reserve(self, sequence: Sequence, start: int, end: int) -> StateWork | None:
        """None if the chunk is out of reach."""
        work = self._live.get(sequence)
        if work and end - start == 1 and start % PAGE_SIZE:
            return work
        if self.reach(sequence) < end:
            return None
        wanted = _snapshot_positions(sequence, start, end) + self._roll(sequence, start, end)
        source = work.target if work else self._place(sequence, start)
        if work and start in wanted and (key := self._key_to_take(sequence, start)):
            self._hold(sequence, source, key)  # it is left behind, which copies nothing
            self._go_live(sequence, self.pool.allocate())
        snapshots: list[tuple[int, int]] = []
        for position in wanted if end - start > 1 else ():
            has_room = position > start and len(snapshots) < MAX_SNAPSHOTS
            if has_room and (key := self._key_to_take(sequence, position)):
                snapshots.append((position, slot := self.pool.allocate()))
                self._hold(sequence, slot, key)
        return StateWork(source, self._live[sequence].target, tuple(sorted(snapshots)))

    def stretch(self, sequence: Sequence, end: int) -> int:
        """To the next snapshot, which needs a chunk that is known to start there."""
        at = sequence.computed
        return at + min(-at % SNAPSHOT_INTERVAL, (_last_page(sequence) - at) % self._interval)

    def commit(self, chunk: Chunk) -> int:
        work, held = chunk.state, self._in_flight[chunk.sequence]
        assert work
        read = () if work.source in (work.target, NO_STATE) else (work.source,)
        for slot in (*read, *(slot for _, slot in work.snapshots)):
            self._coming.discard(key := held.pop(slot))
            self.pool.publish(slot, key, chunk.sequence.id, chunk.end // PAGE_SIZE)
            self.pool.release([slot])
        return 0 if held else NEVER

    def rewind(self, chunk: Chunk) -> bool:
        """The live state may have absorbed the chunk, and must not do so twice."""
        return False

    def release(self, sequence: Sequence) -> None:
        self._drop_state(sequence)
        held = self._in_flight.pop(sequence)
        self._coming.difference_update(held.values())
        self.pool.release(held)
        self.pool.evict_first(self._rolling.pop(sequence, ()))

    @property
    def _interval(self) -> int:
        least, most = ROLLING_INTERVALS
        return max(least, min(SNAPSHOT_INTERVAL >> (len(self._in_flight) - 1).bit_length(), most))

    def _roll(self, sequence: Sequence, start: int, end: int) -> list[int]:
        """The position of an answer's next snapshot, if it is in this chunk.

        Each makes the one before it the first to go, so that they push out few of the prompts'.
        For the same reason only so many answers have one as would fill half the spare slots.
        """
        keys = self._rolling.pop(sequence, [])
        if sequence.cold or len(self._rolling) >= (self.pool.size - len(self._live)) // 2:
            self.pool.evict_first(keys)
            return []
        if len(keys) > 1 and self.pool.is_settled(keys[-1]):
            self.pool.evict_first(keys[:-1])
            del keys[:-1]
        latest = end - 1 - (end - 1 - _last_page(sequence)) % self._interval
        # If the interval has just shrunk, drafts in flight may have passed the position.
        is_due = latest >= start and latest > _last_page(sequence) and not sequence.unverified
        if is_due:
            keys.append(_key_at(sequence, latest))
        if keys:
            self._rolling[sequence] = keys
        return [latest] * is_due

    def _place(self, sequence: Sequence, start: int) -> int:
        """Gives it a live slot, and returns the slot that it reads first."""
        source = self._sources.pop(sequence)
        if not self.pool.free:
            self.pool.unpublish([source])  # nobody else reads it, so it becomes the live state
            self._go_live(sequence, source)
            return source
        self._go_live(sequence, self.pool.allocate())
        if source != NO_STATE:
            self._hold(sequence, source, _key_at(sequence, start))
        return source

    def _owns_source(self, sequence: Sequence) -> bool:
        source = self._sources[sequence]
        return source != NO_STATE and bool(self.pool.freed_by([[source]]))

    def _key_to_take(self, sequence: Sequence, position: int) -> bytes | None:
        """None if there is such a snapshot, or if every free slot is needed for a live state."""
        key = _key_at(sequence, position)
        is_new = key not in self.pool and key not in self._coming
        return key if is_new and self.pool.free > len(self._sources) else None

    def _hold(self, sequence: Sequence, slot: int, key: bytes) -> None:
        self._in_flight[sequence][slot], sequence.commit_at = key, 0
        self._coming.add(key)

    def _go_live(self, sequence: Sequence, slot: int) -> None:
        self._live[sequence] = StateWork(slot, slot)

    def _drop_state(self, sequence: Sequence) -> None:
        live = self._live.pop(sequence, None)
        if (slot := live.target if live else self._sources.pop(sequence, NO_STATE)) != NO_STATE:
            self.pool.release([slot])


def _last_page(sequence: Sequence) -> int:
    """Where its prompt's begins."""
    return (sequence.prompt_length - 1) // PAGE_SIZE * PAGE_SIZE


def _key_at(sequence: Sequence, position: int) -> bytes:
    return sequence.page_key(position // PAGE_SIZE - 1)


def _snapshot_positions(sequence: Sequence, start: int, end: int) -> list[int]:
    """Where, from `start` to `end`, other requests are likely to branch off. Likeliest first."""
    if sequence.cold:
        return []
    last = sequence.prompt_length - 1  # a repeat of the prompt needs this position's logits
    images = [min(image.end, last) for image in sequence.request.images[-1:]]
    regular = range(end - end % SNAPSHOT_INTERVAL, start - 1, -SNAPSHOT_INTERVAL)
    next_turn = max(0, sequence.prompt_length - _THOUGHT_TOKENS)  # mostly in the page of `last`
    likely = *images, last, next_turn, sequence.branch_point, *regular
    wanted = (at - at % PAGE_SIZE for at in likely)
    return [at for at in wanted if at and start <= at <= end]
