"""Small copies between host and device that never make either wait."""

import torch
from torch import Tensor


def to_device(values: Tensor, device: torch.device) -> Tensor:
    if device.type != "cuda":
        return values
    return values.pin_memory().to(device, non_blocking=True)


def to_host(values: Tensor) -> Tensor:
    """A copy that is valid once the device has come this far."""
    return values.to("cpu", non_blocking=True, copy=True)
