"""The facts about a device, and about Triton, from which kernels choose their shapes."""

import os
from functools import cache
from typing import NamedTuple

import torch
import triton

LIMIT_VARIABLE = "MMSERVE_SHARED_MEMORY_KB"

SMALLEST_DOT = 16

# Triton's `num_stages`, for a loop that loads its blocks through indices that it loads too. The
# stages are shared between the two levels.
TWO_BLOCKS_AHEAD = 5
ONE_BLOCK_AHEAD = 3
NO_BLOCK_AHEAD = 1


class DeviceLimits(NamedTuple):
    multiprocessors: int
    shared_memory: int  # the bytes that one program may use
    chains_launches: bool = False  # see chain.py

    @property
    def is_like_hopper(self) -> bool:
        """Then it takes the shapes that were tuned on an H100, and would not fit a smaller GPU."""
        return self.chains_launches and self.shared_memory >= 227 * 1024


# Triton's interpreter has no limits, so it stands in for a small GPU.
INTERPRETER_LIMITS = DeviceLimits(multiprocessors=4, shared_memory=99 * 1024)


@cache
def device_limits(device: torch.device) -> DeviceLimits:
    if device.type != "cuda":
        return INTERPRETER_LIMITS
    index = torch.cuda.current_device() if device.index is None else device.index
    # Asked of Triton, since this is the limit that it enforces at a launch.
    properties = triton.runtime.driver.active.utils.get_device_properties(index)
    return DeviceLimits(
        properties["multiprocessor_count"],
        _lowered(properties["max_shared_mem"]),
        torch.cuda.get_device_capability(index) >= (9, 0),
    )


def _lowered(shared_memory: int) -> int:
    """Lets a large GPU stand in for a smaller one."""
    forced = os.environ.get(LIMIT_VARIABLE)
    if not forced:
        return shared_memory
    if not forced.isdecimal():
        raise ValueError(f"{LIMIT_VARIABLE} must be a whole number, not {forced!r}")
    return min(shared_memory, int(forced) * 1024)


def block_size(extent: int) -> int:
    """The smallest power of two that covers `extent`, as Triton's blocks must be."""
    return 1 << (extent - 1).bit_length()


def row_warps(block: int) -> int:
    """For a program that holds a whole row."""
    return min(max(block // 512, 1), 16)
