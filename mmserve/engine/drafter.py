"""Adds drafts to a step of streams, as far as they pay.

A step's time is taken to be in proportion to `Capacity.fixed_tokens` plus its own tokens. So the
more streams there are, the likelier a draft must be. Nothing goes by the clock, so ranks agree.
"""

from collections import Counter

from msgspec.structs import replace

from mmserve.engine.cache.group import NEVER
from mmserve.engine.cache.groups import CacheGroups
from mmserve.engine.cache.pages import PAGE_SIZE
from mmserve.engine.capacity import Capacity
from mmserve.engine.drafts import MAX_DRAFTS, MAX_MTP_DRAFTS
from mmserve.engine.plan import Chunk, Plan
from mmserve.ipc.masks import Mask

_OVERHEAD = 0.1  # of a step, for having any drafts at all
_TOKENS_A_STREAM = 2  # about what a step yields while drafts pay, and so what its time is worth
_LEAST_CHANCE, _MOST_CHANCE = 0.05, 0.8
_MISSES_A_REST, _LONGEST_REST = 128, 32


class Drafter:
    def __init__(self, capacity: Capacity, caches: CacheGroups) -> None:
        self._capacity, self._caches = capacity, caches

    def guess_ahead(self, plan: Plan) -> None:
        for chunk in plan.chunks if self._may_pay(len(plan.chunks)) else ():
            sequence = chunk.sequence
            if sequence.known >= sequence.guess_at and _most_drafts(chunk) > 0:
                sequence.guesser.propose(sequence.tokens)

    def extend(self, plan: Plan, budget: int) -> None:
        chunks, streams = plan.chunks, len(plan.chunks)
        room = min(budget, self._capacity.draft_tokens) - streams
        if room <= 0 or not self._may_pay(streams):
            return
        token_cost, least = self._token_cost(streams), self._least_chance(streams)
        wanted, mtp_cost = {}, self._capacity.mtp_cost
        for index, chunk in enumerate(chunks):
            chances: list[float] = []
            if chunk.end >= chunk.sequence.guess_at:
                chunks[index], chances = self._guess(chunk, least, streams)
            if mtp_cost and (better := self._ask_mtp(chunk, least, sum(chances))):
                chunks[index], chances = replace(chunks[index], uses_mtp=True), better
            if (mask := chunk.sequence.mask) and mask.bits:
                chunks[index], chances = _along_path(chunks[index], mask, least, len(chances))
            if chances:
                wanted[index] = chances
        # The likeliest of all get the room.
        drafts = sorted((-chance, index) for index in wanted for chance in wanted[index])[:room]
        gain = -sum(chance for chance, _ in drafts)
        counts = Counter(index for _, index in drafts)
        passes = max((counts[index] for index in counts if chunks[index].uses_mtp), default=0)
        if gain / streams > _OVERHEAD + len(drafts) * token_cost + passes * mtp_cost:
            for index, count in counts.items():
                chunks[index] = self._with_drafts(chunks[index], count)
                plan.cost += chunks[index].drafts

    def _token_cost(self, streams: int) -> float:
        return 1 / (self._capacity.fixed_tokens + streams)

    def _least_chance(self, streams: int) -> float:
        return max(_TOKENS_A_STREAM * streams * self._token_cost(streams), _LEAST_CHANCE)

    def _may_pay(self, streams: int) -> bool:
        return streams < self._capacity.draft_tokens and self._least_chance(streams) <= _MOST_CHANCE

    def _guess(self, chunk: Chunk, least: float, streams: int) -> tuple[Chunk, list[float]]:
        sequence = chunk.sequence
        if (most := _most_drafts(chunk)) <= 0:
            return chunk, []
        proposal = sequence.guesser.propose(sequence.tokens)
        # Lookups that keep failing get rare, and the sooner the busier the host is.
        rest = sequence.guesser.misses * streams // _MISSES_A_REST
        sequence.guess_at = chunk.end + 1 + min(rest, _LONGEST_REST)
        if not proposal:
            return chunk, []
        most = min(most, proposal.position + len(proposal.tokens) - chunk.end)
        return replace(chunk, proposal=proposal), proposal.odds.chances(least, most)

    def _ask_mtp(self, chunk: Chunk, least: float, rival: float) -> list[float]:
        """The chances of the head's drafts, if after its passes they yield more than `rival`."""
        sequence, cost = chunk.sequence, _TOKENS_A_STREAM * self._capacity.mtp_cost
        has_hidden_state = chunk.start > sequence.reused_pages * PAGE_SIZE
        # The host never sees these drafts, so no matcher could.
        is_bound = sequence.mask and (sequence.mask.bits or sequence.mask.meanwhile)
        if sequence.guess_at == NEVER or is_bound or not has_hidden_state:
            return []
        most = min(_most_drafts(chunk), MAX_MTP_DRAFTS)
        chances = sequence.guesser.mtp_odds(chunk.end).chances(least + cost, most)
        return chances if sum(chances) - cost * len(chances) > rival else []

    def _with_drafts(self, chunk: Chunk, count: int) -> Chunk:
        """As many of them as the caches have spare room for, and for the next step's token."""
        reach = self._caches.stretch(chunk.sequence, chunk.through + count + 1)
        count = max(reach - 1 - chunk.through, 0)
        chunk.sequence.unverified += count
        return replace(chunk, drafts=count, through=chunk.through + count)


def _along_path(chunk: Chunk, mask: Mask, least: float, likely: int) -> tuple[Chunk, list[float]]:
    """Under a grammar each draft needs a mask, so a guess's `likely` tokens go to the matcher."""
    sequence, tokens = chunk.sequence, chunk.sequence.tokens
    if chunk.proposal:
        sequence.guesser.suggestion = (chunk.proposal, likely) if likely else None
    index = len(tokens) - sequence.prompt_length
    if not mask.path or sequence.guess_at == NEVER or not mask.at(index, tokens):
        return chunk, []
    # The step in flight is expected to keep to the path, as far as its drafts go.
    path, first = mask.path[index - mask.output_index :], chunk.through - len(tokens)
    if (most := min(_most_drafts(chunk), len(path) - first)) <= 0:
        return chunk, []
    proposal, chances = sequence.guesser.along(path, tokens, first)
    return replace(chunk, proposal=proposal), [each for each in chances[:most] if each > least]


def _most_drafts(chunk: Chunk) -> int:
    """The next step is planned before this one is read, so its one token must be as free."""
    if chunk.start == chunk.end:
        return 0
    return min(chunk.sequence.free_until(chunk.end) - 2 - chunk.through, MAX_DRAFTS)
