"""A launched step's results, on their way to the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from mmserve.engine.plan import Outcome
from mmserve.engine.sequence import Sequence
from mmserve.ipc.messages import Score, TopLogprobs
from mmserve_kernels.transfer import to_host


class _Best(NamedTuple):
    ids: Tensor
    logprobs: Tensor

    @classmethod
    def of(cls, logprobs: Tensor, count: int) -> "_Best":
        values, ids = logprobs.topk(min(count, logprobs.shape[1]))
        return cls(to_host(ids), to_host(values))

    def row(self, index: int, count: int) -> TopLogprobs | None:
        pairs = zip(self.ids[index].tolist(), self.logprobs[index].tolist(), strict=True)
        return list(pairs)[:count] or None


class PendingOutcome:
    tells_when_done = True

    def __init__(self) -> None:
        self._alternatives: list[tuple[list[Sequence], _Best]] = []
        self._scores: list[tuple[Sequence, list[int], Tensor, _Best]] = []
        self._drawn = torch.empty(0, 2, dtype=torch.int32)
        self._event: torch.cuda.Event | None = None

    def add_alternatives(self, sequences: list[Sequence], logits: Tensor) -> None:
        if count := max(sequence.request.top_logprobs for sequence in sequences):
            logprobs = logits.log_softmax(1, dtype=torch.float32)
            self._alternatives.append((sequences, _Best.of(logprobs, count)))

    def add_scores(
        self, sequence: Sequence, positions: list[int], tokens: Tensor, logits: Tensor
    ) -> None:
        logprobs = logits.log_softmax(1, dtype=torch.float32)
        chosen = to_host(logprobs.gather(1, tokens[:, None])[:, 0])
        best = _Best.of(logprobs, sequence.request.top_logprobs)
        self._scores.append((sequence, positions, chosen, best))

    def finish(self, drawn: Tensor) -> None:
        self._drawn = to_host(drawn)
        if drawn.is_cuda:
            self._event = torch.cuda.Event()
            self._event.record()

    def is_done(self) -> bool:
        return self._event is None or (self.tells_when_done and self._event.query())

    def wait(self) -> Outcome:
        if self._event:
            self._event.synchronize()
        drawn = self._drawn.numpy()
        outcome = Outcome(drawn[:, 0].tolist(), drawn[:, 1].view("float32").tolist(), {}, {})
        for sequences, best in self._alternatives:
            for index, sequence in enumerate(sequences):
                if top := best.row(index, sequence.request.top_logprobs):
                    outcome.top[sequence.id] = top
        for sequence, positions, chosen, best in self._scores:
            count = sequence.request.top_logprobs
            outcome.scores.setdefault(sequence.id, []).extend(
                Score(sequence.id, position, logprob, best.row(index, count))
                for index, (position, logprob) in enumerate(
                    zip(positions, chosen.tolist(), strict=True)
                )
            )
        return outcome
