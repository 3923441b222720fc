"""CLIP's activation, x * sigmoid(1.702 x), which takes PyTorch three passes over memory."""

import triton
import triton.language as tl
from torch import Tensor

from mmserve_kernels.fallback import kernel_or_twin

_BLOCK = 2048


def quick_gelu(values: Tensor) -> Tensor:
    """Overwrite a contiguous tensor with its activation, and return it."""
    return kernel_or_twin(quick_gelu_triton, quick_gelu_torch, values)(values)


def quick_gelu_torch(values: Tensor) -> Tensor:
    return values.mul_((1.702 * values).sigmoid_())


def quick_gelu_triton(values: Tensor) -> Tensor:
    assert values.is_contiguous()
    width = values.shape[-1]
    # By rows, so that their number is no argument and never causes a compilation.
    _quick_gelu[values.numel() // width, triton.cdiv(width, _BLOCK)](values, width, _BLOCK)
    return values


@triton.jit
def _quick_gelu(values: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    address = values + tl.program_id(0).to(tl.int64) * WIDTH + column
    x = tl.load(address, column < WIDTH, other=0.0).to(tl.float32)
    tl.store(address, x * tl.sigmoid(1.702 * x), column < WIDTH)
