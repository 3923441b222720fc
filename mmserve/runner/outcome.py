"""A launched step's results, on their way to the host."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmserve.engine.plan import Chunk, Outcome
from mmserve.engine.sequence import Sequence
from mmserve.ipc.messages import Score, TopLogprobs
from mmserve.runner.stopwatch import Stopwatch
from mmserve_kernels.transfer import to_device, to_host


class _Best(NamedTuple):
    ids: Tensor
    logprobs: Tensor

    @classmethod
    def of(cls, logprobs: Tensor, count: int) -> "_Best":
        values, ids = logprobs.topk(min(count, logprobs.shape[1]))
        return cls(to_host(ids), to_host(values))

    def rows(self, counts: Iterable[int]) -> list[TopLogprobs | None]:
        """Through NumPy, since indexing a tensor for each row would stall the step."""
        ids, logprobs = self.ids.numpy(), self.logprobs.numpy()
        return [
            list(zip(ids[at, :n].tolist(), logprobs[at, :n].tolist(), strict=True)) if n else None
            for at, n in enumerate(counts)
        ]


class PendingOutcome:
    tells_when_done = True

    def __init__(self, device: torch.device) -> None:
        self._alternatives: list[tuple[int, list[Sequence], _Best]] = []
        self._scores: list[tuple[Sequence, list[int], Tensor, _Best, Tensor]] = []
        self._labels: list[tuple[dict[int, int], Tensor]] = []
        self._pooled: tuple[list[Chunk], Tensor] | None = None
        self._drawn = torch.empty(0, 2, dtype=torch.int32)
        self._event = torch.cuda.Event() if device.type == "cuda" else None
        self.tower: Stopwatch | None = None

    def add_alternatives(self, first: int, sequences: list[Sequence], logits: Tensor) -> None:
        """For the draws from the `first` on, each with its sequence."""
        if count := max(sequence.request.top_logprobs for sequence in sequences):
            logprobs = logits.log_softmax(1, dtype=torch.float32)
            self._alternatives.append((first, sequences, _Best.of(logprobs, count)))

    def add_labels(self, first: int, sequences: list[Sequence], logits: Tensor) -> None:
        """Reads only the rows of those that have labels."""
        wanted = {
            at: ids for at, s in enumerate(sequences) if (ids := s.sampling.logprob_token_ids)
        }
        if not wanted:
            return
        table = np.zeros((len(wanted), 1 + max(map(len, wanted.values()))), np.int64)
        for entry, (at, ids) in zip(table, wanted.items(), strict=True):
            entry[: 1 + len(ids)] = at, *ids
        places = to_device(torch.from_numpy(table), logits.device)
        logprobs = logits.index_select(0, places[:, 0]).log_softmax(1, dtype=torch.float32)
        values = to_host(logprobs.gather(1, places[:, 1:]))
        self._labels.append(({first + at: len(ids) for at, ids in wanted.items()}, values))

    def add_scores(
        self, sequence: Sequence, positions: list[int], tokens: Tensor, logits: Tensor
    ) -> None:
        logprobs = logits.log_softmax(1, dtype=torch.float32)
        chosen = to_host(logprobs.gather(1, tokens[:, None])[:, 0])
        best = _Best.of(logprobs, sequence.request.top_logprobs)
        labels = torch.empty(len(positions), 0)
        if ids := sequence.sampling.logprob_token_ids:
            labels = to_host(logprobs.index_select(1, to_device(torch.tensor(ids), logits.device)))
        self._scores.append((sequence, positions, chosen, best, labels))

    def add_pooled(self, chunks: list[Chunk], values: Tensor) -> None:
        self._pooled = chunks, to_host(values[: len(chunks)])

    def finish(self, drawn: Tensor) -> None:
        self._drawn = to_host(drawn)
        self.mark()

    def mark(self) -> None:
        """Notes how far the step has been launched."""
        if self._event:
            self._event.record()

    def is_idle(self) -> bool:
        return self._event is None or self._event.query()

    def is_done(self) -> bool:
        return self._event is None or (self.tells_when_done and self._event.query())

    def wait(self) -> Outcome:
        if self._event:
            self._event.synchronize()
        drawn = self._drawn.numpy()
        tokens, logprobs = drawn[:, 0].tolist(), drawn[:, 1].view("float32").tolist()
        outcome = Outcome(
            tokens, logprobs, {}, {}, {}, {}, self.tower.seconds() if self.tower else 0
        )
        if self._pooled:
            chunks, values = self._pooled
            for chunk, row in zip(chunks, values.numpy(), strict=True):
                outcome.pooled[chunk.sequence.id] = row.tobytes()
        for first, sequences, best in self._alternatives:
            tops = best.rows(sequence.request.top_logprobs for sequence in sequences)
            outcome.top.update((draw, top) for draw, top in enumerate(tops, first) if top)
        for counts, labels in self._labels:
            for (draw, count), row in zip(counts.items(), labels.numpy(), strict=True):
                outcome.labels[draw] = row[:count].tobytes()
        for sequence, positions, chosen, best, labels in self._scores:
            tops = best.rows([sequence.request.top_logprobs] * len(positions))
            packed = (row.tobytes() for row in labels.numpy())
            rows = zip(positions, chosen.tolist(), tops, packed, strict=True)
            outcome.scores.setdefault(sequence.id, []).extend(Score(sequence.id, *r) for r in rows)
        return outcome
