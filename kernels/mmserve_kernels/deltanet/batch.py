"""What the recurrent layers of one step are asked to do."""

from dataclasses import dataclass

from torch import Tensor

BLOCK_TOKENS = 64  # the most tokens in one block of a run
NO_STATE = -1


@dataclass(frozen=True, eq=False)
class StateBatch:
    """Contiguous int32 tensors whose shapes are capacities that a graph can fix. Any may be 0.

    A decode is one token of a sequence, and a run is one or more consecutive tokens. Each starts
    from the state in slot `source`, or from zeros if that is NO_STATE, and leaves its last state in
    slot `target`. A run's blocks are consecutive entries, and any of them may be short. Unless a
    block's `snapshot` is NO_STATE, that slot gets the state as it is after the block.

    Entries may share a source. A slot that is written is named only once in the batch, except that
    an entry's target may be its own source.
    """

    decodes: Tensor  # [capacity, 4]: token, source, target, length
    runs: Tensor  # [capacity, 4]: first_block, block_count, source, target
    blocks: Tensor  # [capacity, 4]: first_token, length, snapshot, run
    counts: Tensor  # the live decodes, runs and blocks; later entries are never read
    has_drafts: bool = False
    """Then a decode has `length` tokens, and writes no slot until it is known how many to keep."""
