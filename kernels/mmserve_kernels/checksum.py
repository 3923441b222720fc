"""A 64-bit checksum of each chosen unit of a pool: a page, a state or a tile, over all its layers.

It is a multilinear hash. Each 32-bit word counts with a random weight for its place, so whatever
changes or moves, the sum stays the same only about once in 2^31 times. Sums wrap around, and so do
not depend on their order.
"""

from collections.abc import Iterable
from math import gcd
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve_kernels.fallback import kernel_or_twin

_PIECE_WORDS = 8192
_TWIN_UNITS = 32  # at a time, so that their products stay in the processor's cache


class Pieces(NamedTuple):
    """Where a pool's units lie, in runs of words that one program can sum."""

    words: Tensor
    table: Tensor
    """For each piece: its start in unit 0, the stride between units, its length and its weight."""
    weights: Tensor
    alignment: int
    """In words, of every start and length."""

    @classmethod
    def of(cls, block: Tensor, parts: Iterable[Tensor]) -> "Pieces":
        """Each part is a view of the block, in which every `part[unit]` is contiguous."""
        words, rows = block.view(torch.int32), []
        for part in parts:
            own = part.flatten(1).view(torch.int32)
            start, size = (own.data_ptr() - words.data_ptr()) // 4, own.shape[1]
            for at in range(0, size, _PIECE_WORDS):
                rows.append((start + at, own.stride(0), min(_PIECE_WORDS, size - at)))
        random = torch.Generator().manual_seed(0)
        places = torch.tensor(rows, dtype=torch.int64).view(-1, 3)
        of_pieces = torch.randint(-(1 << 62), 1 << 62, (len(rows), 1), generator=random) | 1
        of_words = torch.randint(-(1 << 31), 1 << 31, (_PIECE_WORDS,), generator=random) | 1
        table = torch.cat([places, of_pieces], 1).to(words.device)
        alignment = gcd(4, *places.flatten().tolist())
        return cls(words, table, of_words.to(words.device, torch.int32), alignment)


def checksum(pieces: Pieces, units: Tensor) -> Tensor:
    """`units` and the result are int64."""
    return kernel_or_twin(checksum_triton, checksum_torch, units)(pieces, units)


def checksum_torch(pieces: Pieces, units: Tensor) -> Tensor:
    sums, weights = torch.zeros_like(units), pieces.weights.long()
    batches = list(zip(units.split(_TWIN_UNITS), sums.split(_TWIN_UNITS), strict=True))
    for start, stride, length, weight in pieces.table.tolist():
        every_unit = pieces.words[start:].unfold(0, length, stride)
        for some, out in batches:
            products = every_unit.index_select(0, some).long().mul_(weights[:length])
            out.add_(products.sum(1), alpha=weight)
    return sums


def checksum_triton(pieces: Pieces, units: Tensor) -> Tensor:
    sums = torch.zeros_like(units)
    if len(units) and len(pieces.table):
        grid = len(units), len(pieces.table)
        _checksum_kernel[grid](units, sums, *pieces, _PIECE_WORDS, num_warps=8)
    return sums


@triton.jit
def _checksum_kernel(
    units: tl.tensor,
    sums: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    weights: tl.tensor,
    ALIGNMENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    piece, at = table + 4 * tl.program_id(1), tl.arange(0, BLOCK)
    start = tl.load(piece) + tl.load(piece + 1) * tl.load(units + tl.program_id(0))
    length = tl.load(piece + 2).to(tl.int32)
    start, length = tl.multiple_of(start, ALIGNMENT), tl.multiple_of(length, ALIGNMENT)
    values = tl.load(words + start + at, at < length, other=0, eviction_policy="evict_first")
    total = tl.sum(values.to(tl.int64) * tl.load(weights + at).to(tl.int64), 0)
    tl.atomic_add(sums + tl.program_id(0), total * tl.load(piece + 3), sem="relaxed")
