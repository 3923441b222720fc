"""Compile the kernels for a GPU that is not here, through their real launchers.

Run as a module, without TRITON_INTERPRET, it prints one JSON record for each launch.
"""

import json
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from mmserve_kernels import device
from mmserve_kernels.activation import gated_activation_triton
from mmserve_kernels.attention import AttentionBatch, paged_attention_triton
from mmserve_kernels.embedding import embed_triton
from mmserve_kernels.norm import rms_norm_triton
from mmserve_kernels.rope import Places, rope_and_store_triton

GPUS = {90: device.DeviceLimits(132, 227 * 1024), 86: device.DeviceLimits(84, 99 * 1024)}


@contextmanager
def compiling_for(capability):
    """Turn launches on CPU tensors into compilations, collected in the yielded list."""
    compiled = []
    launch = triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **kwargs):
        compiled.append(launch(kernel, *args, warmup=True, **kwargs))

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    device.device_limits.cache_clear()
    with (
        patch.object(triton.JITFunction, "run", compile_only),
        patch.object(device, "INTERPRETER_LIMITS", GPUS[capability]),
    ):
        yield compiled


def launch_layer(tokens, query_heads, kv_heads, head_size, dtype, window=None, **shapes):
    """Every kernel once, with metadata whose alignment varies with the token count."""
    width = query_heads * head_size
    hidden = torch.empty(tokens, width, dtype=dtype)
    qkv = torch.empty(tokens, width + 2 * kv_heads * head_size, dtype=dtype)
    cache = torch.empty(tokens, kv_heads, 16, head_size, dtype=dtype)
    packed = torch.empty(5 * tokens, dtype=torch.int32)[tokens:]
    indices, entries = packed[:tokens], packed.view(tokens, 4)

    embed_triton(indices, torch.empty(8, width, dtype=dtype), hidden, indices, hidden)
    rms_norm_triton(hidden, hidden[0], 1e-5, hidden)
    gated_activation_triton(hidden, "silu")
    q = rope_and_store_triton(
        qkv, Places(indices, torch.empty(8, head_size), indices), cache, cache
    )
    batch = AttentionBatch(entries, entries, packed[:2], indices)
    paged_attention_triton(q, cache, cache, batch, 0.1, window, hidden.view(q.shape), **shapes)


if __name__ == "__main__":
    with compiling_for(int(sys.argv[1])) as kernels:
        for tokens in 1, 16, 37:
            launch_layer(tokens, 32, 8, 128, torch.bfloat16)
    for kernel in kernels:
        ptx = kernel.asm["ptx"]
        record = {
            "name": kernel.name,
            "hash": kernel.hash,
            "shared_memory": kernel.metadata.shared,
            "stores_vectors": "st.global.v4" in ptx,
            "copies_ahead": "cp.async.cg" in ptx,
            "uses_wgmma": "wgmma" in ptx,
        }
        print(json.dumps(record))
