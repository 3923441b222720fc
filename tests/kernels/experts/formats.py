"""Random experts in each format, with the fp32 matrices that they stand for."""

from functools import partial

import torch

from mmserve_kernels.experts.weights import Fp8Experts, Int4Experts
from mmserve_kernels.matmul.fp8_rows import FP8
from tests.kernels.precision import DEVICE


def plain(experts, inputs, outputs, dtype):
    weights = (torch.randn(experts, outputs, inputs, device=DEVICE) / inputs**0.5).to(dtype)
    return weights, weights.float()


def fp8(experts, inputs, outputs, dtype, block=None, output_block=1):
    with torch.device(DEVICE):
        weights = Fp8Experts.empty(experts, inputs, outputs, block, output_block)
        weights.values.copy_((64 * torch.randn(weights.values.shape)).to(FP8))
        scales = (0.5 + torch.rand(weights.scales.shape)) / (64 * inputs**0.5)
        weights.scales.copy_(scales[:, :, torch.arange(outputs) // output_block])
        groups = torch.arange(inputs) // (block or inputs)
    return weights, weights.values.float() * weights.scales[:, groups].mT


def int4(experts, inputs, outputs, dtype, group_size=32):
    with torch.device(DEVICE):
        weights = Int4Experts.empty(experts, inputs, outputs, group_size)
        groups = torch.arange(inputs) // group_size
        levels = torch.randint(16, (experts, inputs, outputs), dtype=torch.int8)
        zeros = torch.randint(6, 10, (experts, int(groups[-1]) + 1, outputs), dtype=torch.int8)
        scales = ((0.5 + torch.rand(zeros.shape)) / (5 * inputs**0.5)).to(dtype)
    for index in range(experts):
        weights.expert(index).fill(levels[index], zeros[index], scales[index])
    return weights, ((levels - zeros[:, groups]) * scales[:, groups].float()).mT.contiguous()


FORMATS = {
    "plain": plain,
    "fp8": fp8,
    "fp8 in groups of 16": partial(fp8, block=16),
    "fp8 in blocks": partial(fp8, block=128, output_block=64),
    "int4": int4,
    "int4 in groups of 128": partial(int4, group_size=128),
}


def random_experts(format, experts, hidden, size, dtype):
    """(gate_up, down), and the same in fp32."""
    torch.manual_seed(0)
    make = FORMATS[format]
    gate_up, down = make(experts, hidden, 2 * size, dtype), make(experts, size, hidden, dtype)
    return zip(gate_up, down, strict=True)
