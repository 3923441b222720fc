"""Gives a step's outcome to its sequences, and notes it for the front.

A stream may have drafts, each of which is drawn for as if it were certain. They hold for as long as
each is what was drawn before it, so they change how soon an answer comes, and nothing else.
"""

from typing import Literal

from mmserve.engine.plan import REJECTED, Chunk, Outcome
from mmserve.engine.scheduler import Scheduler
from mmserve.engine.sequence import Sequence
from mmserve.ipc.messages import Drafted, Progress, Token
from mmserve.request import Source


class Acceptor:
    def __init__(self, scheduler: Scheduler, outcome: Outcome, progress: Progress) -> None:
        self._scheduler, self._outcome, self._progress = scheduler, outcome, progress

    def accept(self, chunk: Chunk, draw: int) -> bool:
        """`draw` is the index of its first in the outcome. Says if the answer has finished."""
        if not (chunk.proposal or chunk.drafts):
            return self._complete(chunk, draw)
        if not chunk.draws:  # it is parked, which rejects its drafts
            return self._complete(self._scheduler.verified(chunk, 0), draw)
        return self._accept_guessed(chunk, draw)

    def _accept_guessed(self, chunk: Chunk, draw: int) -> bool:
        sequence, proposal, reports = chunk.sequence, chunk.proposal, self._progress.tokens
        tokens = self._outcome.tokens[draw : draw + 1 + chunk.drafts]
        held, first = len(tokens) - 1 - tokens.count(REJECTED), len(reports)
        if proposal:
            sequence.guesser.learn(proposal, sequence.tokens, tokens[: held + 1])
        source = proposal.source if proposal and not chunk.uses_mtp else Source.MTP
        if chunk.uses_mtp and chunk.drafts:
            sequence.guesser.learn_of_mtp(chunk.end, held, chunk.drafts)
        stops = sequence.sampling.stop_token_ids
        accepted = next((at for at in range(held) if tokens[at] in stops), held)
        for at in range(draw, draw + accepted):
            self._add_token(sequence, at)
        has_finished = self._complete(self._scheduler.verified(chunk, accepted), draw + accepted)
        if chunk.drafts:
            reports[first].drafts = Drafted(source, accepted, chunk.drafts - accepted)
        if sequence.guesser.suggestion and not sequence.can_draw(len(sequence.tokens)):
            self._progress.guesses[sequence.id] = sequence.guesser.suggest(sequence.tokens)
        return has_finished

    def _complete(self, chunk: Chunk, draw: int) -> bool:
        sequence = chunk.sequence
        self._scheduler.complete(chunk)
        if sequence.score_from < sequence.prompt_length:
            self._progress.scores += self._outcome.scores.get(sequence.id, ())
            sequence.score_from = max(sequence.score_from, chunk.end + 1)
        if chunk.draws:
            return self._add_token(sequence, draw)
        if chunk.end < sequence.final_length:
            return False
        if pooled := self._outcome.pooled.get(sequence.id):
            self._progress.pooled[sequence.id] = pooled
        return self._add_token(sequence, draw, is_drawn=False)

    def _add_token(self, sequence: Sequence, draw: int, is_drawn: bool = True) -> bool:
        outcome = self._outcome
        token = outcome.tokens[draw] if is_drawn else None
        if token is not None:
            sequence.tokens.append(token)
        finish: Literal["stop", "length"] | None = None
        if token in sequence.sampling.stop_token_ids:
            finish = "stop"
        elif len(sequence.tokens) == sequence.final_length:
            finish = "length"
        logprob, top = outcome.logprobs[draw], outcome.top.get(draw)
        labels = outcome.labels.get(draw, b"")
        self._progress.tokens.append(
            Token(sequence.id, token, logprob, top, finish, sequence.cached_tokens, labels)
        )
        return bool(finish)
