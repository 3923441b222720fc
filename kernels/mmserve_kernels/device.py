"""The facts about a device from which kernels choose their shapes."""

from functools import cache
from typing import NamedTuple

import torch
import triton


class DeviceLimits(NamedTuple):
    multiprocessors: int
    shared_memory: int  # the bytes that one program may use


# Triton's interpreter has no limits, so it stands in for a small GPU.
INTERPRETER_LIMITS = DeviceLimits(multiprocessors=4, shared_memory=99 * 1024)


@cache
def device_limits(device: torch.device) -> DeviceLimits:
    if device.type != "cuda":
        return INTERPRETER_LIMITS
    index = torch.cuda.current_device() if device.index is None else device.index
    # Asked of Triton, since this is the limit that it enforces at a launch.
    properties = triton.runtime.driver.active.utils.get_device_properties(index)
    return DeviceLimits(properties["multiprocessor_count"], properties["max_shared_mem"])


def block_size(extent: int) -> int:
    """The smallest power of two that covers `extent`, as Triton's blocks must be."""
    return 1 << (extent - 1).bit_length()
