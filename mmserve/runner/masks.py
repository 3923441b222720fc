"""The mask of a draw: what the front and the request allow, less the n-grams that repeat."""

import numpy as np

from mmserve.engine.plan import Chunk
from mmserve.models.spec import ModelSpec
from mmserve.runner.rows import RowStates


class Masks:
    def __init__(self, spec: ModelSpec, states: RowStates) -> None:
        self._states = states
        self.words = -(-spec.decoder.vocab_size // 32)
        has_token = np.arange(32 * self.words) < spec.decoder.vocab_size
        has_token[list(spec.spare_rows)] = False
        self._every_token = np.packbits(has_token, bitorder="little")

    def of(self, chunk: Chunk) -> list[bytes]:
        """For each of its draws that can be made. An empty one leaves it free."""
        if len(masks := chunk.masks()) == 1:
            return [self._narrow(chunk, masks[0])]
        narrowed = {bits: self._narrow(chunk, bits) for bits in set(masks)}
        return [narrowed[bits] for bits in masks]

    def _narrow(self, chunk: Chunk, bits: bytes) -> bytes:
        sequence = chunk.sequence
        bits = bits and bits[: 4 * self.words].ljust(4 * self.words, b"\0")
        if sequence.sampling.allowed_token_ids:
            bits = _narrowed(bits, self._states.of(sequence).allowed(sequence, self.words))
        # With its last token still on the device, a sequence draws only if nothing can be barred.
        if not sequence.ngrams or chunk.end > len(sequence.tokens):
            return bits
        if not len(barred := sequence.ngrams.barred(sequence.tokens)):
            return bits
        is_fresh = np.ones(32 * self.words, bool)
        is_fresh[barred] = False
        fresh = self._every_token & np.packbits(is_fresh, bitorder="little")
        return _narrowed(bits, fresh.tobytes()) if fresh.any() else bits


def _narrowed(bits: bytes, further: bytes) -> bytes:
    """The earlier mask holds alone if the two leave nothing, since some token has to be drawn."""
    if not bits:
        return further
    both = np.frombuffer(bits, np.uint8) & np.frombuffer(further, np.uint8)
    return both.tobytes() if both.any() else bits
