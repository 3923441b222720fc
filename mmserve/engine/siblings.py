"""Answers to one prompt compute it once: the first does, and the rest then find it in the cache.

Only a call's own requests wait for each other, so nobody's turn depends on another caller's.
"""

from collections import Counter
from collections.abc import Collection, Container

from mmserve.callers import Share
from mmserve.engine.cache.pages import PAGE_SIZE
from mmserve.engine.sequence import Sequence

_WORTH_A_WAIT = 128  # fewer tokens are computed sooner than the step that they would wait for


class Siblings:
    def __init__(self) -> None:
        self._firsts: dict[tuple[Share, bytes], Sequence] = {}
        """By the call, and the key of the last page that the others can reuse."""

    def waiting(self, prompts: Collection[Sequence], running: Container[Sequence]) -> set[Sequence]:
        """Those that are to sit out the next step."""
        firsts = self._firsts = {
            name: first
            for name, first in self._firsts.items()
            if first in running and _is_at_its_prompt(first)
        }
        calls = Counter(sequence.share for sequence in {*prompts, *firsts.values()})

        def waits(sequence: Sequence) -> bool:
            pages = sequence.reusable_pages
            gain = pages * PAGE_SIZE - sequence.computed
            if gain <= 0 or calls[sequence.share] < 2 or not _is_at_its_prompt(sequence):
                return False
            name = sequence.share, sequence.page_key(pages - 1)
            if gain >= _WORTH_A_WAIT:
                firsts.setdefault(name, sequence)
            # One that holds images goes on, since the first may need their room.
            return firsts.get(name, sequence) is not sequence and not sequence.features

        return set(filter(waits, prompts))


def _is_at_its_prompt(sequence: Sequence) -> bool:
    """Its pages are published when its first token arrives. A suspect's may never be."""
    return len(sequence.tokens) == sequence.prompt_length and not (sequence.trial or sequence.cold)
