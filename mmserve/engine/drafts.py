"""Guesses at how one answer goes on, and the record of how often they were right.

A guess is made while a step is in flight, so it starts before tokens that only the device knows.
The device finds its place in the guess, by the rule of `align`, and takes the drafts from there.
Guesses are scored whether or not they were drafted, so a wrong one need never reach the device.
"""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from mmserve.engine.lookup import Lookup
from mmserve.ipc.masks import Ahead
from mmserve.request import Request, Source

MAX_DRAFTS = 15
MAX_GUESS = 64
MAX_MTP_DRAFTS = 4

_FORCED_CHANCE = 0.98  # the last of some forced characters may merge with what follows them
_MEMORY = 0.9  # the weight that one more try leaves to those before it
_MTP_RETRY = 256  # tokens after which a head that did not pay gets a new chance


@dataclass(slots=True)
class Odds:
    """That a guess's first draft holds, and that a draft holds if the one before it did."""

    first_hits: float = 0.0
    first_tries: float = 1.0
    later_hits: float = 1.5
    later_tries: float = 2.0

    def chances(self, least: float, most: int) -> list[float]:
        """Of each draft in turn, as far as they exceed `least`."""
        chances: list[float] = []
        chance, later = self.first_hits / self.first_tries, self.later_hits / self.later_tries
        while chance > least and len(chances) < most:
            chances.append(chance)
            chance *= later
        return chances

    def learn(self, right: int, tried: int) -> None:
        self.first_hits = _MEMORY * self.first_hits + bool(right)
        self.first_tries = _MEMORY * self.first_tries + 1
        if right and tried > 1:
            self.later_hits = _MEMORY * self.later_hits + right - 1
            self.later_tries = _MEMORY * self.later_tries + tried - 1


class Proposal(NamedTuple):
    position: int
    """Of the last token that the host knew."""
    tokens: "array[int]"
    """That token, and the guess."""
    source: Source
    odds: Odds

    def align(self, position: int, token: int) -> "array[int]":
        """The drafts after this token: what follows it, nearest to where it should be."""
        tokens, start = self.tokens, position - self.position
        if start and token in tokens and (start >= len(tokens) or tokens[start] != token):
            places = [at for at in reversed(range(len(tokens))) if tokens[at] == token]
            start = min(places, key=lambda at: abs(at - position + self.position))
        return tokens[start + 1 :]

    def drafts(self, position: int, token: int, count: int) -> "array[int]":
        """Exactly those that the device takes."""
        return (self.align(position, token) + self.tokens[-1:] * count)[:count]


class Guesser:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._odds: dict[tuple[Source, int], Odds] = defaultdict(Odds)
        self.misses = 0
        """In a row."""
        self._proposal: Proposal | None = None
        self._proposed_after = 0  # so many tokens
        self._mtp_odds, self._mtp_tried_at = Odds(), -_MTP_RETRY
        self.suggestion: tuple[Proposal, int] | None = None
        """Under a grammar: the last guess, and how many of its tokens are worth a mask."""

    @cached_property
    def _lookup(self) -> Lookup:
        return Lookup(self._request)

    def propose(self, tokens: "array[int]") -> Proposal | None:
        """Asking again is free until the answer grows."""
        if len(tokens) != self._proposed_after:
            self._proposal, self._proposed_after = self._look_up(tokens), len(tokens)
        return self._proposal

    def _look_up(self, tokens: "array[int]") -> Proposal | None:
        if not (guess := self._lookup.guess(tokens, MAX_GUESS - 1)):
            self.misses += 1
            return None
        odds = self._odds[guess.source, guess.kind]
        return Proposal(len(tokens) - 1, tokens[-1:] + guess.tokens, guess.source, odds)

    def mtp_odds(self, position: int) -> Odds:
        """The head's guesses are known only by drafting them, so it is trusted at first."""
        if position >= self._mtp_tried_at + _MTP_RETRY:
            self._mtp_odds, self._mtp_tried_at = Odds(2.4, 3), position
        return self._mtp_odds

    def learn_of_mtp(self, position: int, accepted: int, drafts: int) -> None:
        self._mtp_odds.learn(accepted, min(accepted + 1, drafts))
        self._mtp_tried_at = position

    def suggest(self, tokens: "array[int]") -> list[int]:
        """For the matcher. The first is drawn while it works, and the rest may then be drafts."""
        if not self.suggestion:
            return []
        proposal, count = self.suggestion
        return proposal.align(len(tokens) - 1, tokens[-1])[: 1 + count].tolist()

    def along(
        self, path: Sequence[Ahead], tokens: "array[int]", first: int
    ) -> tuple[Proposal, list[float]]:
        """A path that starts after `tokens`, and the chances of its drafts from the `first` on."""
        source, odds = Source.GRAMMAR, Odds()
        if self.suggestion and not all(ahead.is_forced for ahead in path[first:]):
            source, odds = self.suggestion[0].source, self.suggestion[0].odds
        later = odds.later_hits / odds.later_tries
        chances = accumulate((_FORCED_CHANCE if each.is_forced else later for each in path), mul)
        guess = tokens[-1:] + array("i", [ahead.token for ahead in path])
        return Proposal(len(tokens) - 1, guess, source, odds), list(chances)[first:]

    def learn(self, proposal: Proposal, tokens: "array[int]", drawn: list[int]) -> None:
        """From what one step drew after `tokens`. A forced path says nothing of the lookups."""
        if proposal.source is Source.GRAMMAR:
            return
        pairs = list(zip(proposal.align(len(tokens) - 1, tokens[-1]), drawn, strict=False))
        right = next((at for at, (draft, token) in enumerate(pairs) if draft != token), len(pairs))
        if pairs:
            proposal.odds.learn(right, len(pairs))
        self.misses = 0 if right else self.misses + 1
