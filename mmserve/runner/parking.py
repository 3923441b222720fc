"""Keeps what the head needs of a sequence whose mask came late, until a later step draws for it.

Computing its last token again would not do, since a recurrent state cannot take a token twice.
"""

from collections.abc import Container

import torch

from mmserve.engine.plan import Chunk
from mmserve.engine.sequence import Sequence
from mmserve.models.layers.forward_batch import Rows
from mmserve_kernels.transfer import to_device


class Parking:
    def __init__(self, step: Rows, parked: Rows) -> None:
        """`step` has a row for each token of a step, and `parked` one for each sequence's row."""
        tensors = ([t for t in rows if isinstance(t, torch.Tensor)] for rows in (step, parked))
        self._pairs = list(zip(*tensors, strict=True))
        self._device = step.residual.device

    def park(self, chunks: list[Chunk], late: Container[Sequence]) -> None:
        tokens, rows = self._places(chunks, late)
        for step, parked in self._pairs:
            parked.index_copy_(0, rows, step.index_select(0, tokens))

    def restore(self, chunks: list[Chunk]) -> None:
        """Into the padding token that stands for each chunk that only draws."""
        if resuming := {chunk.sequence for chunk in chunks if chunk.end == chunk.start}:
            tokens, rows = self._places(chunks, resuming)
            for step, parked in self._pairs:
                step.index_copy_(0, tokens, parked.index_select(0, rows))

    def _places(self, chunks: list[Chunk], chosen: Container[Sequence]) -> torch.Tensor:
        """The last token of each one's chunk before any drafts, and its row."""
        places, end = [], 0
        for chunk in chunks:
            end += chunk.width
            if chunk.sequence in chosen:
                places.append((end - 1 - chunk.drafts, chunk.sequence.row))
        return to_device(torch.tensor(places).T.contiguous(), self._device)
