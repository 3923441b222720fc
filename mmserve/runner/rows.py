"""What the runner remembers of a sequence from one step to the next, by its row."""

import struct
from weakref import ref

import numpy as np

from mmserve.engine.sequence import Sequence
from mmserve.runner.positions import Positions, positions_of
from mmserve_vision.families.registry import Family

BIAS = struct.Struct("<if")


class RowState:
    """All of it follows from the sequence, so none of it has to outlive a row or a worker."""

    __slots__ = ("_allowed", "_attempt", "_biases", "_positions", "_sequence", "history_at")

    def __init__(self, sequence: Sequence) -> None:
        self._sequence, self._attempt = ref(sequence), sequence.attempt
        self._positions: Positions | None = None
        self._allowed = b""
        self._biases: dict[bool, bytes] = {}
        self.history_at: int | None = None
        """The draw that the sampler's penalty history is ready for: its position, less the drafts
        accepted before it, so that it is the same however the step in flight turns out.

        A step that is undone leaves it ahead of the sequence, so the history is counted anew.
        """

    def belongs_to(self, sequence: Sequence) -> bool:
        return self._sequence() is sequence and self._attempt == sequence.attempt

    def positions(self, sequence: Sequence, family: Family) -> Positions:
        if self._positions is None:
            self._positions = positions_of(sequence.request.images, family)
        return self._positions

    def biases(self, sequence: Sequence, bars_stops: bool) -> bytes:
        """Packed once: doing it in each step would let one call slow everyone's tokens."""
        if bars_stops not in self._biases:
            biases = sequence.sampling.logit_bias
            if bars_stops:
                biases = biases | dict.fromkeys(sequence.sampling.stop_token_ids, float("-inf"))
            self._biases[bars_stops] = b"".join(map(BIAS.pack, biases, biases.values()))
        return self._biases[bars_stops]

    def allowed(self, sequence: Sequence, words: int) -> bytes:
        """Its `allowed_token_ids` as a mask, which is also packed once."""
        if not self._allowed:
            is_allowed = np.zeros(32 * words, bool)
            is_allowed[list(sequence.sampling.allowed_token_ids)] = True
            self._allowed = np.packbits(is_allowed, bitorder="little").tobytes()
        return self._allowed


class RowStates:
    def __init__(self) -> None:
        self._by_row: dict[int, RowState] = {}

    def of(self, sequence: Sequence) -> RowState:
        """A fresh state, if the sequence is new to its row."""
        state = self._by_row.get(sequence.row)
        if state is None or not state.belongs_to(sequence):
            state = self._by_row[sequence.row] = RowState(sequence)
        return state
