"""Matrix products with a layer's weights, by the fastest route that each device has."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mmserve_kernels.fallback import launch_first
from mmserve_kernels.matmul.shapes import MatmulShape
from mmserve_kernels.matmul.thin import launch_thin, thin_shape

_FEW_ROWS = range(2, 33)


class Narrowed(NamedTuple):
    """The very same weights as an fp32 matrix, in half its bytes. Products are still in fp32.

    A CPU decodes as fast as it can read weights, and most checkpoints hold only 16 bits of each.
    """

    packed: torch.ScriptObject
    scale: float


def narrow(weight: Tensor) -> Narrowed | None:
    """None if that would change any weight, or if this PyTorch or this CPU cannot do it."""
    if torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return None
    # A power of two moves bf16's wide range of exponents into fp16's, and rounds nothing.
    scale = 2.0 ** (max(math.frexp(weight.abs().max())[1], -64) - 15)
    scaled = weight / scale
    if not torch.equal(scaled.half().float(), scaled):
        return None
    try:
        return Narrowed(torch.ops.quantized.linear_prepack_fp16(scaled, None), scale)
    except (AttributeError, RuntimeError):
        return None


def linear(x: Tensor, weight: Tensor | Narrowed, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, for [rows, inputs] and [outputs, inputs]."""
    if isinstance(weight, Narrowed):
        product = torch.ops.quantized.linear_dynamic_fp16(x, weight.packed).mul_(weight.scale)
    elif shape := thin_shape(x, weight, bias):
        return _thin_linear(x, weight, bias, shape)
    elif x.is_cuda or len(x) not in _FEW_ROWS:
        return functional.linear(x, weight, bias)
    else:
        # With the weights on the left, MKL measured 1.2 to 2.7 times as fast on so few rows.
        product = (weight @ x.T).T.contiguous()
    return product if bias is None else product.add_(bias)


def _thin_linear(x: Tensor, weight: Tensor, bias: Tensor | None, shape: MatmulShape) -> Tensor:
    out = x.new_empty(len(x), len(weight))

    def launch(shape: MatmulShape | None) -> Any:
        if shape:
            return launch_thin(x, weight, bias, out, shape)
        out.copy_(functional.linear(x, weight, bias))
        return None

    launch_first("the product of few rows", (shape, None), launch, x.device)
    return out
