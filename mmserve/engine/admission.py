"""Decides whether a waiting sequence may start, and who has to make room for it.

The one whose turn it is starts if its answer is foreseen to fit. Any that asks for no more than its
share starts at once, at the cost of those who hold more. So that shares starve nobody, the oldest
of all is in the end given whatever it needs, and keeps it.
"""

from mmserve.callers import Share
from mmserve.engine.cache.group import PagedGroup
from mmserve.engine.cache.groups import CacheGroups
from mmserve.engine.forecast import HORIZON_PAGES, AnswerLengths, Forecast
from mmserve.engine.holdings import Holdings
from mmserve.engine.queue import Queue
from mmserve.engine.sequence import Sequence

_ADMITTED_ON_TRUST = 16  # so many run together, whatever their answers might grow to
# In rounds of planning, which every rank counts alike.
PATIENCE = 512
_CALM = 64


class Admission:
    def __init__(self, queue: Queue, caches: CacheGroups, rows: int) -> None:
        self._queue, self._caches, self._rows = queue, caches, rows
        self.lengths = AnswerLengths()
        self._forecasts: dict[PagedGroup, Forecast] = {}
        self._round = 0
        self._oldest: Sequence | None = None
        self._oldest_waited = 0
        self._calm_until: dict[Share, int] = {}
        """A call that has just given way takes nothing back, or two might take turns for ever."""

    def begin_round(self) -> None:
        self._round += 1
        self._forecasts.clear()
        if (oldest := self._queue.oldest) is not self._oldest:
            self._oldest, self._oldest_waited = oldest, 0
        self._oldest_waited += oldest in self._queue.waiting
        if self._calm_until:
            self._calm_until = {s: end for s, end in self._calm_until.items() if end > self._round}

    @property
    def starved(self) -> Sequence | None:
        return self._oldest if self._oldest_waited > PATIENCE else None

    def victims_for(self, sequence: Sequence, has_turn: bool) -> list[Sequence] | None:
        """Those whose rows and pages it needs. None if it has to wait."""
        has_row = len(self._queue.running) < self._rows
        if has_row and has_turn and self._is_foreseen_to_fit(sequence):
            return []
        if self._queue.is_uncontested(sequence, for_row=not has_row):
            return None
        may_take = sequence.share not in self._calm_until
        victims = []
        if not has_row:
            rows = self._spared(Holdings(self._queue, lambda _: 1, self._rows))
            if not (may_take and (victim := rows.victim_for(sequence, 1))):
                return None
            victims.append(victim)
            if has_turn and self._is_foreseen_to_fit(sequence):
                return victims
        pages = self._pages_held()
        need = self._caches.weight(sequence, self.lengths.pages_to_come(sequence))
        if not pages.is_within_share(sequence, need):
            return None
        for victim in victims:
            pages.take_away(victim)
        prefix = self._caches.longest_prefix(sequence)
        while not self._caches.fits(sequence, prefix, victims):
            if not (may_take and (victim := pages.victim_for(sequence, need))):
                return None
            victims.append(victim)
            pages.take_away(victim)
        return victims

    def note_start(self, sequence: Sequence, victims: list[Sequence]) -> None:
        self._calm_until |= {victim.share: self._round + _CALM for victim in victims}
        if victims:
            self._forecasts.clear()
        for forecast in self._forecasts.values():
            forecast.add(sequence)

    def fits(self, sequence: Sequence) -> bool:
        has_row = len(self._queue.running) < self._rows
        return has_row and self._caches.fits(sequence, self._caches.longest_prefix(sequence))

    def next_victim(self) -> Sequence:
        """For the sake of an answer that grows, or of one that has starved."""
        return self._pages_held().victim() or next(iter(self._queue.running))

    def _pages_held(self) -> Holdings:
        return self._spared(Holdings(self._queue, self._caches.weight, self._caches.size))

    def _spared(self, holdings: Holdings) -> Holdings:
        if starved := self.starved:
            holdings.spare(starved)
        return holdings

    def _is_foreseen_to_fit(self, sequence: Sequence) -> bool:
        prefix = self._caches.longest_prefix(sequence)
        return all(self._has_room(group, sequence, prefix) for group in self._caches.paged)

    def _has_room(self, group: PagedGroup, sequence: Sequence, prefix: int) -> bool:
        running, spare = len(self._queue.running), group.spare_after(sequence, prefix)
        if running:
            spare -= group.headroom
        # A spare page for each one running, or the newcomer would be preempted at once.
        if spare < running:
            return False
        if running < _ADMITTED_ON_TRUST or spare >= HORIZON_PAGES * (running + 1):
            return True
        if len(sequence.tokens) > sequence.prompt_length and not sequence.attempt:
            return True  # a dead worker let it in, which knew more of the answers' lengths
        if group not in self._forecasts:
            self._forecasts[group] = Forecast(self.lengths, group, self._queue.running)
        return spare >= self._forecasts[group].peak_growth(sequence, prefix)
