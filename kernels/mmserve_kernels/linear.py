"""Matrix products with a layer's weights, by the fastest route that each device has."""

import torch
from torch import Tensor
from torch.nn import functional

_FEW_ROWS = range(4, 33)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, for [rows, inputs] and [outputs, inputs]."""
    if x.is_cuda or len(x) not in _FEW_ROWS or not _has_onednn(x.dtype):
        return functional.linear(x, weight, bias)
    # A CPU library repacks its right operand on every call. With the operands swapped, that is the
    # few rows instead of the weights: 8 rows measured 1.6 times as fast.
    product = torch.ops.mkldnn._linear_pointwise(weight, x, None, "none", [], "").T.contiguous()
    return product if bias is None else product.add_(bias)


def _has_onednn(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and torch.backends.mkldnn.is_available()
