"""Compile the experts' kernels for a GPU that is not here, and print a JSON record of them."""

import json
import sys

import torch

from mmserve_kernels.experts.mixture import apply_experts_triton, variant_tokens
from mmserve_kernels.experts.routing import route_triton
from mmserve_kernels.experts.weights import Fp8Experts, Int4Experts
from tests.kernels.ahead_of_time import BF16, compiling_for, report

EXPERTS, ACTIVE, HIDDEN, SIZE = 128, 8, 1024, 704  # a size that fills no last block
FORMATS = {
    "bf16": lambda inputs, outputs: torch.empty(1, outputs, inputs, dtype=BF16),
    "int4": lambda inputs, outputs: Int4Experts.empty(1, inputs, outputs, 32),
    "fp8": lambda inputs, outputs: Fp8Experts.empty(1, inputs, outputs, None),
    "block_fp8": lambda inputs, outputs: Fp8Experts.empty(1, inputs, outputs, 128, 64),
}


def launch_mixture(tokens, empty):
    """With slots whose alignment varies with the token count."""
    x, logits = (torch.empty(tokens, width, dtype=BF16) for width in (HIDDEN, EXPERTS + 1))
    slots = torch.empty(2 * tokens, dtype=torch.int32)[tokens:]
    routing = route_triton(logits[:, :EXPERTS], ACTIVE, True, slots, x[0])
    weights = empty(HIDDEN, 2 * SIZE), empty(SIZE, HIDDEN)
    apply_experts_triton(x, routing, *weights, "gelu_tanh", x, logits[:, EXPERTS:])


def compile_for(capability, empty):
    with compiling_for(capability) as at_start_up:
        for tokens in variant_tokens(EXPERTS, ACTIVE):
            launch_mixture(tokens, empty)
    with compiling_for(capability) as serving:
        for tokens in (*range(1, 20), *range(20, 1100, 27), 4096):
            launch_mixture(tokens, empty)
    return report(at_start_up, serving)


if __name__ == "__main__":
    capability, *formats = sys.argv[1:]
    print(json.dumps({name: compile_for(int(capability), FORMATS[name]) for name in formats}))
