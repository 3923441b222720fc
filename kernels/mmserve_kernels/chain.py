"""Programmatic dependent launch: from Hopper on, a kernel may start before the last has ended.

A decoding step is hundreds of kernels of a few microseconds, and a launch takes about as long.
Every program of a chained kernel must `wait` before it touches anything that a step writes. As
the kernel before it has done the same, all earlier work is then complete.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda

from mmserve_kernels.device import device_limits


def chained(device: torch.device) -> dict[str, Any]:
    """The launch's keywords, for a kernel with a parameter CHAINED."""
    is_able = device_limits(device).chains_launches
    return {"CHAINED": is_able, "launch_pdl": is_able}


@triton.jit
def start_next(CHAINED: tl.constexpr) -> None:
    """The next kernel starts once every program has come by here."""
    if CHAINED:
        cuda.gdc_launch_dependents()


@triton.jit
def wait(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        cuda.gdc_wait()


@triton.jit
def link(CHAINED: tl.constexpr) -> None:
    """How a small kernel begins."""
    start_next(CHAINED)
    wait(CHAINED)
