"""One request's sampling parameters, as the 32-bit words that the sampler reads."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

ROW_WORDS = 16
ROW_WORD, OUTPUT_INDEX_WORD, DEPTH_WORD = 0, 1, 14
NO_MASK = 0  # so that a row of zeros has none; a mask never comes first in the heap

_LAYOUT = struct.Struct("<iiQiiiffffffii4x")
_GREEDY_BELOW = 1e-6
_INT32_MAX = 2**31 - 1
# A factor and its inverse must both be ordinary fp32 numbers.
_MIN_FACTOR, _MAX_FACTOR = 1e-30, 1e30


class SamplingRow(NamedTuple):
    """The packed fields, in order. The seed takes two words, and every other field one."""

    row: int
    output_index: int
    seed: int
    bias_start: int
    bias_count: int
    top_k: int
    top_p: float
    min_p: float
    temperature: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    mask_start: int
    depth: int

    @property
    def has_penalty(self) -> bool:
        return (
            self.repetition_penalty not in (0.0, 1.0)
            or self.frequency_penalty != 0.0
            or self.presence_penalty != 0.0
        )


def pack_row(
    sampling: Any,
    *,
    row: int,
    output_index: int,
    bias_start: int,
    bias_count: int,
    mask_start: int = NO_MASK,
    depth: int = 0,
) -> bytes:
    """Pack one draw. `sampling` is a request's record, with the names of `SamplingRow`.

    `row` indexes the sampler's per-request state. An `output_index` of -1 only checks that the
    logits are finite: it writes no state, and gives token 0 if they are. `depth` counts the drafts
    that a draw follows. With any it writes no state either, since they may yet be rejected.
    """
    top_k, temperature, penalty = sampling.top_k, sampling.temperature, sampling.repetition_penalty
    return _LAYOUT.pack(
        row,
        output_index,
        sampling.seed,
        bias_start,
        bias_count,
        top_k if 0 < top_k <= _INT32_MAX else 0,
        sampling.top_p,
        sampling.min_p,
        0.0 if temperature < _GREEDY_BELOW else min(temperature, _MAX_FACTOR),
        penalty and min(max(penalty, _MIN_FACTOR), _MAX_FACTOR),
        sampling.frequency_penalty,
        sampling.presence_penalty,
        mask_start,
        depth,
    )


def unpack_rows(packed: bytes) -> Iterator[SamplingRow]:
    return map(SamplingRow._make, _LAYOUT.iter_unpack(packed))
