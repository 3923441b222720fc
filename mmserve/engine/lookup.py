"""Guesses how an answer goes on, from its request's hint, its prompt and what it has said.

An answer that follows a hint leaves gaps, where it writes something else, such as the markup
between two paragraphs. A gap is guessed from a like one before, after which the hint resumes.
There is no index, and every search has a bounded reach, so no input makes a guess slow.
"""

from array import array
from bisect import bisect_left
from itertools import compress
from operator import eq
from typing import NamedTuple

from mmserve.request import IMAGE_SLOT, Request, Source
from mmserve.text.token_strings import spell

# Tuned by replaying granite-docling's answers to real pages.
_REACH = 4096  # the tokens that one search reads
_CATCH_UP = 32  # of more new tokens than this, only the last are followed in the hint
_NEAR_ANCHORS = (1, 3), (2, 24), (3, 256)  # so many tokens may find their place so far ahead
_FAR_ANCHOR = 4
_SUFFIXES = 1, 3, 8
_WEIGHTS = [0.85**age for age in range(12)]  # of the tokens before two places that are compared
_STRONGEST = 5
_SHORT_GAP = 4  # up to here it is a difference in spelling, and not markup
_MARKUP, _LEAST_RUN = 12, 32  # the parts of a guess that has room for both
_SLOT = spell(array("i", [IMAGE_SLOT]))

_LOST, _AT_GAPS_END, _IN_GAP, _IN_HINT = range(4)  # kinds; the next is far into a run


class Guess(NamedTuple):
    tokens: "array[int]"
    source: Source
    kind: int
    """A class of evidence, below 6. A source's guesses of one kind are right about as often."""


class _Gap(NamedTuple):
    end: int
    start: int
    replaced: int
    """How many of the hint's tokens it stood for."""


class Lookup:
    def __init__(self, request: Request) -> None:
        hint = request.hint
        self._source = hint.source if hint else Source.NGRAM
        self._hint = array("i", hint.tokens if hint else b"")
        self._follower, self._repeats = _Follower(spell(self._hint)), _Repeats()
        self._prompt_length, self._text = request.prompt_length, ""

    def guess(self, tokens: "array[int]", most: int) -> Guess | None:
        """`tokens` are the prompt and the answer, which may have grown by any amount."""
        text, self._text = self._text, ""  # with one reference, Python appends in place
        start = max(len(text), self._prompt_length, len(tokens) - _CATCH_UP)
        text += spell(tokens[len(text) :])
        self._text, hint, follower = text, self._hint, self._follower
        if hint:
            follower.follow(text, start)
        cursor = follower.cursor
        if follower.run and cursor < len(hint):
            # A paragraph may end at any token, and the runner looks for that token in the guess.
            markup = tokens[follower.markup]
            ahead = hint[cursor : cursor + max(_LEAST_RUN, most - len(markup))] + markup
            return Guess(ahead[:most], self._source, _IN_HINT + (follower.run > 2))
        place, strength = self._repeats.find(text, follower.missed or len(text))
        if gap := follower.gap_at(place):
            resume = cursor + gap.replaced
            ahead = tokens[place : min(gap.end, place + most)] + hint[resume : resume + most]
            kind = _IN_GAP if gap.end - place > _SHORT_GAP else _AT_GAPS_END
            return Guess(ahead[:most], self._source, kind) if ahead else None
        cursor += bool(follower.missed)
        if strength < 2 and (ahead := hint[cursor : cursor + most]):
            return Guess(ahead, self._source, _LOST)
        if not place:
            return None
        ahead = tokens[place : place + most]
        if (slot := text.find(_SLOT, place, place + most)) >= 0:
            del ahead[slot - place :]
        else:
            ahead *= -(-most // len(ahead))  # what repeats its own end is a loop
        return Guess(ahead[:most], Source.NGRAM, strength) if ahead else None


class _Sweep:
    """Searches the next stretch of a text at each call, and so all of it in time."""

    def __init__(self) -> None:
        self._start = 0

    def find(self, text: str, anchor: str, end: int) -> int:
        start = self._start if self._start < end else 0
        self._start = start + _REACH
        return text.find(anchor, start, min(end, self._start + len(anchor)))


class _Follower:
    """The answer's place in the hint."""

    def __init__(self, hint: str) -> None:
        self._hint, self._sweep = hint, _Sweep()
        self._gaps: list[_Gap] = []
        self.cursor = 0
        self.run = self.missed = 0
        """How many of the answer's last tokens are the hint's, or else are not."""
        self.markup = slice(0)
        """The start of the last long gap."""

    def follow(self, text: str, start: int) -> None:
        for end in range(start + 1, len(text) + 1):
            if self.run and self._hint.startswith(text[end - 1], self.cursor):
                self.cursor, self.run = self.cursor + 1, self.run + 1
            else:
                self.run, self.missed = 0, self.missed + 1
                self._find_place(text, end)

    def gap_at(self, place: int) -> _Gap | None:
        """The gap that holds the token before this place."""
        index = bisect_left(self._gaps, (place,))
        is_inside = index < len(self._gaps) and self._gaps[index].start < place
        return self._gaps[index] if is_inside else None

    def _find_place(self, text: str, end: int) -> None:
        hint, cursor = self._hint, self.cursor
        for length, reach in _NEAR_ANCHORS[: self.missed]:
            if (at := hint.find(text[end - length : end], cursor, cursor + reach)) >= 0:
                self._resume(at, length, end)
                return
        if end == len(text) and self.missed >= _FAR_ANCHOR:
            anchor = text[-_FAR_ANCHOR:]
            if (at := hint.find(anchor, cursor, cursor + _REACH)) < 0:
                at = self._sweep.find(hint, anchor, cursor if len(hint) < _REACH else len(hint))
            if at >= 0:
                self._resume(at, _FAR_ANCHOR, end)

    def _resume(self, at: int, length: int, end: int) -> None:
        skipped = at - self.cursor
        gap = _Gap(end - length, end - self.missed, skipped if 0 <= skipped < 3 else 1)
        self._gaps.append(gap)
        if gap.end - gap.start > _SHORT_GAP:
            self.markup = slice(gap.start, min(gap.end, gap.start + _MARKUP))
        self.cursor, self.run, self.missed = at + length, length, 0


class _Repeats:
    """Finds the earlier place that is most like a text's end."""

    def __init__(self) -> None:
        self._sweep, self._distance = _Sweep(), 0

    def find(self, text: str, context: int) -> tuple[int, int]:
        """The place, or 0, and how alike it is in at most the last `context` tokens."""
        end, near, places = len(text), max(0, len(text) - _REACH), []
        for length in _SUFFIXES:
            if (at := text.rfind(text[-length:], near, end - 1)) < 0:
                break
            places.append(at + length)
        looks_far = near and len(places) < len(_SUFFIXES)
        if looks_far and (at := self._sweep.find(text, text[-_FAR_ANCHOR:], near)) >= 0:
            places.append(at + _FAR_ANCHOR)
        latest = text[-min(context, len(_WEIGHTS)) :][::-1]

        def likeness(place: int) -> tuple[float, int]:
            before = reversed(text[max(0, place - len(latest)) : place])
            return sum(compress(_WEIGHTS, map(eq, latest, before))), place

        # The last place stays in the running, since a number or a name may differ and no more.
        kept = {end - self._distance} if self._distance else set()
        score, place = max(map(likeness, kept.union(places)), default=(0, 0))
        if not score:
            place = 0
        self._distance = end - place if place else 0
        return place, min(int(score), _STRONGEST)
