"""Compile the DeltaNet kernels at Qwen3.5-9B's sizes, and print a JSON record of the results."""

import json
from unittest.mock import patch

import torch

from mmserve_kernels import device
from mmserve_kernels.deltanet.batch import StateBatch
from mmserve_kernels.deltanet.rule import (
    DeltaWeights,
    States,
    absorb_triton,
    gated_delta_rule_triton,
)
from tests.kernels.ahead_of_time import compiling_for, describe

# The compute capability, the kilobytes of shared memory, and the dtype.
TARGETS = [(86, 99, "bfloat16"), (86, 99, "float32"), (90, 99, "bfloat16"), (90, 227, "bfloat16")]


def launch(tokens, dtype):
    """With capacities and metadata whose alignment vary with the token count."""
    qkvz, ba = torch.empty(tokens, 12288 + 64, dtype=dtype).tensor_split([12288], 1)
    gates, gain = torch.empty(32), qkvz.new_empty(128)
    weights = DeltaWeights(qkvz.new_empty(8192, 1, 4), gates, gates, gain, 1e-6)
    states = States(qkvz.new_empty(tokens, 3, 8192), torch.empty(tokens, 32, 128, 128))
    packed = torch.empty(5 * tokens, dtype=torch.int32)[tokens:]
    entries = packed.view(tokens, 4)
    batch = StateBatch(entries, entries, entries, packed[:3])
    gated_delta_rule_triton(qkvz, ba, weights, states, batch, qkvz.new_empty(tokens, 4096))
    batch = StateBatch(entries, entries[:0], entries[:0], packed[:3], has_drafts=True)
    gated_delta_rule_triton(qkvz, ba, weights, states, batch, qkvz.new_empty(tokens, 4096))
    absorb_triton(qkvz, ba, weights, states, batch)


def compile_for(capability, kilobytes, dtype):
    limits = device.DeviceLimits(132, kilobytes * 1024, chains_launches=capability >= 90)
    with compiling_for(capability) as compiled, patch.object(device, "INTERPRETER_LIMITS", limits):
        for tokens in 1, 16, 37:
            launch(tokens, getattr(torch, dtype))
    return [describe(kernel) for kernel in {kernel.hash: kernel for kernel in compiled}.values()]


if __name__ == "__main__":
    print(json.dumps([compile_for(*target) for target in TARGETS]))
