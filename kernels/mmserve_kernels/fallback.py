"""What happens when a kernel does not work on a device: a smaller shape, and then its twin.

Failures are forgiven only within `trial`, which is start-up. Later ones belong to a step.
"""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from mmserve_kernels.device import device_limits

log = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Shape = TypeVar("Shape", bound=Hashable)

_on_trial = False
_failed_kernels: set[Callable[..., Any]] = set()
_failed_shapes: set[tuple[str, Hashable]] = set()


@contextmanager
def trial(device: torch.device) -> Iterator[None]:
    """Launch every variant in here. Those that fail are never launched again."""
    global _on_trial
    device_limits(device)  # a mistaken limit is an error, and no kernel's failure
    _on_trial = True
    try:
        yield
    finally:
        _on_trial = False


def uses_twins() -> bool:
    """A twin may wait for the device, which a CUDA graph cannot record."""
    return bool(_failed_kernels)


def kernel_or_twin(
    kernel: Callable[Arguments, Result], twin: Callable[Arguments, Result], operand: Tensor
) -> Callable[Arguments, Result]:
    if not _runs_kernels(operand) or kernel in _failed_kernels:
        return twin
    if not _on_trial:
        return kernel

    def attempt(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return kernel(*args, **kwargs)
        except Exception as error:
            _forgive(error, kernel.__name__, "its slower twin, and CUDA graphs are off")
        _failed_kernels.add(kernel)
        return twin(*args, **kwargs)

    return attempt


def launch_first(
    name: str, shapes: Sequence[Shape], launch: Callable[[Shape], Any], device: torch.device
) -> None:
    """Launch with the first shape that works. `launch` returns Triton's compiled kernel, if any.

    Launching twice must be harmless.
    """
    for shape in shapes[:-1]:
        if (name, shape) not in _failed_shapes:
            try:
                return _hold_to_limit(launch(shape), device)
            except Exception as error:
                _forgive(error, f"{name} with {shape}", "a smaller shape")
            _failed_shapes.add((name, shape))
    return _hold_to_limit(launch(shapes[-1]), device)


def _runs_kernels(operand: Tensor) -> bool:
    return operand.is_cuda


def _hold_to_limit(compiled: Any, device: torch.device) -> None:
    """Triton enforces the device's real limit, but not one that is forced lower."""
    if _on_trial and compiled:
        needed, limit = compiled.metadata.shared, device_limits(device).shared_memory
        if needed > limit:
            raise OutOfResources(needed, limit, "shared memory")


def _forgive(error: Exception, what: str, replacement: str) -> None:
    if not _on_trial or isinstance(error, torch.OutOfMemoryError):
        raise error
    reason = f"{type(error).__name__}: {error}".strip().splitlines()[0]
    log.warning("%s fails on this device (%s). It gives way to %s.", what, reason, replacement)
