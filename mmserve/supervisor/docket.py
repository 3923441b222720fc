"""One replica's suspects, and who must wait for their sake.

Trials start at once, until one kills a worker. The rest then wait for a standby, so that bystanders
run between deaths. Only answers under way get one more chance, because they are nearly always the
bystanders. A suspect's copies, and the rest of its call, wait for its trial.
"""

from collections import Counter

from mmserve.intake.prepared_request import PreparedRequest
from mmserve.supervisor.journal import Call, Generation


class Docket:
    def __init__(self) -> None:
        self.fatal_trials = 0
        """Since a standby was last ready."""
        self.suspects: dict[Generation, None] = {}
        self._calls: Counter[Call] = Counter()
        self._fingerprints: Counter[bytes] = Counter()

    def add(self, suspect: Generation) -> None:
        if suspect not in self.suspects:
            self.suspects[suspect] = None
            self._calls[suspect.call] += 1
            self._fingerprints[suspect.prepared.fingerprint] += 1

    def discard(self, suspect: Generation) -> None:
        if suspect in self.suspects:
            del self.suspects[suspect]
            self._calls -= Counter([suspect.call])
            self._fingerprints -= Counter([suspect.prepared.fingerprint])

    def covers(self, prepared: PreparedRequest) -> bool:
        """Whether this request, or a copy, may have killed a worker here and is not cleared yet."""
        return bool(self.suspects) and prepared.fingerprint in self._fingerprints

    def holds_back(self, generation: Generation) -> bool:
        call = generation.call
        if self.fatal_trials and call.is_convicted:
            return True
        if generation in self.suspects:
            is_under_way = bool(generation.tokens) and not generation.finish
            return self.fatal_trials > is_under_way
        return call in self._calls or self.covers(generation.prepared)

    def turn_of(self, generation: Generation) -> tuple[bool, bool, bool, int]:
        """The likelier it is to kill the worker, the later.

        Answers under way go before all others, which might take the pages that they have left.
        """
        if generation not in self.suspects:
            return False, False, not generation.tokens, 0
        call, has_left = generation.call, bool(generation.finish)
        return call.is_convicted, has_left, not generation.tokens, self._calls[call]
