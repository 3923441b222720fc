"""Work that is split among programs, and merged by whichever of them finishes last.

Each writes its partial result to scratch and counts itself in. The last one merges them and zeroes
the count for the next launch. No program waits for another, and the merge runs in a fixed order,
so the result does not depend on who was last.

A device has one set of counts: launches must not overlap, as they could on two streams.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor


@cache
def arrival_counts(device: torch.device, size: int) -> Tensor:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        # A capture would only record the zeroing, and leave the counts undefined until a replay.
        raise RuntimeError("a kernel must run once before it is captured in a graph")
    return torch.zeros(size, dtype=torch.int32, device=device)


@triton.jit
def arrives_last(count: tl.tensor, expected: tl.tensor) -> tl.tensor:
    """Publish this program's stores. The last of `expected` programs sees those of them all."""
    # One thread performs the atomic, so the barriers extend its ordering to the others.
    tl.debug_barrier()
    is_last = tl.atomic_add(count, 1, sem="acq_rel", scope="gpu") == expected - 1
    tl.debug_barrier()
    tl.store(count, 0, is_last)
    return is_last
