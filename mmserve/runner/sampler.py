"""The end of a step: from the decoder's rows to logits, drawn tokens and the prompts' scores."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mmserve.engine.plan import Chunk
from mmserve.engine.sequence import Sequence
from mmserve.models.layers.forward_batch import Rows
from mmserve.request import IMAGE_SLOT
from mmserve.runner.buckets import Buckets
from mmserve.runner.graphs import Graphs
from mmserve.runner.inputs import Inputs
from mmserve.runner.outcome import PendingOutcome
from mmserve.runner.pooler import Pooler
from mmserve.runner.rows import RowStates
from mmserve.runner.store import Store
from mmserve_kernels.sampling.sampler import ROW_WORDS, sample
from mmserve_kernels.transfer import to_device


class Sampler:
    def __init__(
        self,
        store: Store,
        inputs: Inputs,
        buckets: Buckets,
        graphs: Graphs,
        states: RowStates,
        residual: Tensor,
        rows_at: Callable[[Tensor], Rows],
    ) -> None:
        """`rows_at` copies the decoder's rows for some of a step's tokens."""
        self._decoder, self._history = store.model.decoder, store.history
        self._sections, self._buckets, self._graphs = inputs.device, buckets, graphs
        self._states, self._residual, self._rows_at = states, residual, rows_at
        self._device = device = store.device
        draws, vocab_size = inputs.largest.decodes, store.spec.decoder.vocab_size
        self.logits = residual.new_empty(buckets.head_rows, vocab_size)
        self.drawn = torch.zeros(draws, 2, dtype=torch.int32, device=device)
        """For each draw of a step: its token, and the bits of its logprob."""
        self.pooler = Pooler(store, draws) if store.spec.pooled_size else None
        self.last_tokens = torch.zeros(store.plan.rows + 1, dtype=torch.int32, device=device)
        """By row: its newest token, which the next step finds here before the host has seen it."""
        self._has_token = torch.ones(vocab_size, dtype=torch.bool, device=device)
        self._has_token[list(store.spec.spare_rows)] = False

    def draw(self, chunks: list[Chunk], outcome: PendingOutcome) -> Tensor:
        """Returns the part of `drawn` that is theirs."""
        self._prepare(chunks, outcome)
        draws = [chunk.sequence for chunk in chunks for _ in range(1 + chunk.drafts)]
        for start in range(0, len(draws), len(self.logits)):
            sequences = draws[start : start + len(self.logits)]
            rows = len(sequences) if start else self._buckets.fit_rows(len(sequences))
            self._graphs.run(self.stage, (start, start + rows))
            outcome.add_alternatives(start, sequences, self.logits[: len(sequences)])
            outcome.add_labels(start, sequences, self.logits)
        if self.pooler:
            outcome.add_pooled(chunks, self.pooler.values)
        return self.drawn[: len(draws)]

    def stage(self, rows: tuple[int, int]) -> None:
        sections, (start, end) = self._sections, rows
        tokens = sections.last_tokens[start:end]
        if self.pooler:
            self.pooler.pool(self._rows_at(tokens), slice(start, end), self.drawn)
            return
        sample(
            self.logits_of(tokens),
            sections.sampling[ROW_WORDS * start : ROW_WORDS * end].view(-1, ROW_WORDS),
            sections.heap,
            self._history,
            self._has_token,
            sections.sources[start:end],
            self.last_tokens,
            self.drawn[start:end],
        )

    def logits_of(self, tokens: Tensor) -> Tensor:
        return self._decoder.logits(self._rows_at(tokens), out=self.logits[: len(tokens)])

    def _prepare(self, chunks: list[Chunk], outcome: PendingOutcome) -> None:
        first_token = 0
        for chunk in chunks:
            sequence = chunk.sequence
            if sequence.score_from < sequence.prompt_length:
                self._score_prompt(chunk, first_token, outcome)
            if chunk.draws and sequence.sampling.has_penalty:
                state, index = self._states.of(sequence), chunk.end - sequence.accepted
                if state.history_at != index:
                    self._set_history(sequence)
                state.history_at = index + 1
            first_token += chunk.width

    def _score_prompt(self, chunk: Chunk, first_token: int, outcome: PendingOutcome) -> None:
        """The logits at one position score the token at the next."""
        sequence = chunk.sequence
        start = max(chunk.start + 1, sequence.score_from)
        end = min(chunk.end + 1, sequence.prompt_length)
        wanted = [at for at in range(start, end) if sequence.tokens[at] != IMAGE_SLOT]
        for offset in range(0, len(wanted), len(self.logits)):
            positions = wanted[offset : offset + len(self.logits)]
            rows = torch.tensor(positions) + (first_token - chunk.start - 1)
            tokens = torch.tensor([sequence.tokens[at] for at in positions])
            logits = self.logits_of(to_device(rows, self._device))
            outcome.add_scores(sequence, positions, to_device(tokens, self._device), logits)
            # The sampler checks only a chunk's last logits, so those are made to fail with these.
            last = self._residual[first_token + chunk.end - chunk.start - 1]
            last.masked_fill_(~logits.isfinite().all(), torch.nan)

    def _set_history(self, sequence: Sequence) -> None:
        """Counts the tokens so far, in the sampler's format. From here on the sampler counts."""
        prompt, output = np.split(np.array(sequence.tokens), [sequence.prompt_length])
        history = 2 * np.bincount(output, minlength=len(self._has_token)).astype(np.int32)
        history[prompt[prompt != IMAGE_SLOT]] |= 1
        self._history[sequence.row] = to_device(torch.from_numpy(history), self._device)
