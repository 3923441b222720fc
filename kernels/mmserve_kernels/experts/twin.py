"""The mixture in plain PyTorch, one expert at a time. It is also how a CPU serves."""

import torch
from torch import Tensor

from mmserve_kernels.activation import Activation, gated_activation_torch
from mmserve_kernels.experts.routing import Routing
from mmserve_kernels.experts.weights import ExpertWeights, Fp8Experts, Int4Experts
from mmserve_kernels.matmul.fp8_groups import dequantize_groups, quantize_groups_torch
from mmserve_kernels.matmul.int4_layout import unpack_torch
from mmserve_kernels.matmul.linear import linear


def apply_experts_torch(
    x: Tensor,
    routing: Routing,
    gate_up: ExpertWeights,
    down: ExpertWeights,
    activation: Activation,
    shared: Tensor | None = None,
    shared_gate: Tensor | None = None,
) -> Tensor:
    total = torch.zeros_like(x, dtype=torch.float32)
    ids, order = routing.ids.flatten().sort(stable=True)
    experts, counts = (part.tolist() for part in ids.unique_consecutive(return_counts=True))
    tokens = (order // routing.ids.shape[1]).split(counts)
    weights = routing.weights.view(-1, 1)[order].split(counts)
    for expert, rows, row_weights in zip(experts, tokens, weights, strict=True):
        if expert >= 0:
            inner = gated_activation_torch(_multiply(x[rows], gate_up, expert), activation)
            total.index_add_(0, rows, _multiply(inner.to(x.dtype), down, expert) * row_weights)
    if shared is not None:
        total += shared if shared_gate is None else shared_gate.float().sigmoid() * shared
    return total.masked_fill_(routing.ids[:, :1] < 0, 0).to(x.dtype)


def _multiply(x: Tensor, weights: ExpertWeights, expert: int) -> Tensor:
    if isinstance(weights, Int4Experts):
        return linear(x, unpack_torch(weights.expert(expert), x.dtype)[:, : x.shape[1]])
    if isinstance(weights, Fp8Experts):
        return _multiply_fp8(x, weights, expert)
    return linear(x, weights[expert])


def _multiply_fp8(x: Tensor, weights: Fp8Experts, expert: int) -> Tensor:
    """Stays in fp32, as in the kernel: a rounding here would tip numbers to other FP8 values."""
    group = weights.block or x.shape[1]
    rows = dequantize_groups(*quantize_groups_torch(x, group), group)
    matrix = dequantize_groups(weights.values[expert], weights.scales[expert].T, group)
    return linear(rows, matrix)
