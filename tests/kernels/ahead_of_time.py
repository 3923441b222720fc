"""Compile the kernels for a GPU that is not here, through their real launchers.

Run as a module, without TRITON_INTERPRET, it prints a JSON record of what was compiled.
"""

import json
import re
import sys
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from mmserve_kernels import device
from mmserve_kernels.activation import gated_activation_fp8_triton, gated_activation_triton
from mmserve_kernels.attention.paged import AttentionBatch, paged_attention_triton
from mmserve_kernels.attention.segments import Segments, segment_attention_triton
from mmserve_kernels.attention.shapes import free_queries
from mmserve_kernels.checksum import Pieces, checksum_triton
from mmserve_kernels.clipped.geglu import clipped_geglu_triton
from mmserve_kernels.clipped.heads import norm_and_rotate_triton
from mmserve_kernels.clipped.norm import Entry, Exit, sandwich_norm_triton
from mmserve_kernels.drafts.accept import accept_triton
from mmserve_kernels.drafts.place import StepInputs, place_triton
from mmserve_kernels.drafts.stream import Streams
from mmserve_kernels.embedding import add_features_triton, embed_triton
from mmserve_kernels.layer_norm import layer_norm_triton
from mmserve_kernels.matmul.fp8 import fp8_linear_triton
from mmserve_kernels.matmul.fp8_blocks import BlockWeight, fp8_block_linear_triton
from mmserve_kernels.matmul.fp8_groups import quantize_groups_triton
from mmserve_kernels.matmul.fp8_rows import FP8, Fp8Rows, quantize_rows_triton
from mmserve_kernels.matmul.fp8_scaling import Fp8Scaling
from mmserve_kernels.matmul.int4 import int4_linear_triton
from mmserve_kernels.matmul.int4_layout import Int4Weight
from mmserve_kernels.matmul.lora import ENTRY_WORDS, add_low_rank_triton
from mmserve_kernels.matmul.lora_matrices import OwnMatrices, replace_products_triton
from mmserve_kernels.matmul.shapes import VARIANT_ROWS
from mmserve_kernels.matmul.thin import launch_thin, thin_shape
from mmserve_kernels.norm import Update, add_update_triton, rms_norm_fp8_triton, rms_norm_triton
from mmserve_kernels.patchify import patchify_triton
from mmserve_kernels.quick_gelu import quick_gelu_triton
from mmserve_kernels.resize import resize_triton
from mmserve_kernels.rope import Heads, Places, QkNorm, rope_and_store_triton
from mmserve_kernels.rotary import rotate_triton
from mmserve_kernels.sampling.sampler import ROW_WORDS, sample_triton

BF16 = torch.bfloat16
IN_GROUPS = Fp8Scaling(group=128)
GPUS = {
    80: device.DeviceLimits(108, 163 * 1024),
    86: device.DeviceLimits(84, 99 * 1024),
    89: device.DeviceLimits(128, 99 * 1024),
    90: device.DeviceLimits(132, 227 * 1024, chains_launches=True),
}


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
        patch.object(torch, "mm"),  # slow in bf16 on a CPU, and no kernel of ours
    ):
        yield compiled


def launch_attention(
    tokens, query_heads, kv_heads, head_size, dtype, cache_dtype=None, tiles=True, window=None
):
    """With metadata whose alignment varies with the token count. A window comes with `ahead`."""
    q = torch.empty(tokens, query_heads + 2 * kv_heads, head_size, dtype=dtype)[:, :query_heads]
    cache = torch.empty(tokens, kv_heads, 16, head_size, dtype=cache_dtype or dtype)
    packed = torch.empty(5 * tokens, dtype=torch.int32)[tokens:]
    entries = packed.view(tokens, 4)
    pages, ahead = packed[:tokens], packed if window else None
    batch = AttentionBatch(entries, entries if tiles else entries[:0], packed[:2], pages, ahead)
    paged_attention_triton(q, cache, cache, batch, 0.1, window, q.contiguous())
    with_drafts = replace(
        batch, tiles=entries[:0], decode_queries=free_queries(query_heads // kv_heads)
    )
    paged_attention_triton(q, cache, cache, with_drafts, 0.1, window, q.contiguous())


def launch_layer(tokens, fp8=False):
    """Of Llama 3 8B, less the matrix products."""
    hidden, qkv = (torch.empty(tokens, width, dtype=BF16) for width in (4096, 6144))
    cache = torch.empty(tokens, 8, 16, 128, dtype=FP8 if fp8 else BF16)
    indices = torch.empty(2 * tokens, dtype=torch.int32)[tokens:]
    norm = None if fp8 else QkNorm(hidden[0], 1e-6)
    if fp8:
        quantize_rows_triton(hidden)
        quantize_groups_triton(hidden, 128, IN_GROUPS.empty(hidden, 4096)[:2])
        for scaling in Fp8Scaling(), IN_GROUPS:
            rms_norm_fp8_triton(hidden, hidden[0], 1e-5, hidden, scaling)
            gated_activation_fp8_triton(hidden, "silu", scaling)
    else:
        embed_triton(indices, torch.empty(8, 4096, dtype=BF16), hidden, indices, hidden)
        add_features_triton(indices, 8, hidden, hidden)
        rms_norm_triton(hidden, hidden[0], 1e-5, hidden)
        gated_activation_triton(hidden, "silu")
    rope_and_store_triton(qkv, Heads(32), Places(torch.empty(8, 128), indices), cache, cache, norm)
    launch_attention(tokens, 32, 8, 128, BF16, cache.dtype)
    checksum_triton(Pieces.of(cache.flatten(), [cache]), torch.empty(tokens, dtype=torch.int64))


def launch_gemma_layer(tokens):
    """What Gemma 3 4B has that Llama has not."""
    hidden, qkv = (torch.empty(tokens, width, dtype=BF16) for width in (2560, 4096))
    cache = torch.empty(tokens, 4, 16, 256, dtype=BF16)
    indices = torch.empty(2 * tokens, dtype=torch.int32)[tokens:]
    embed_triton(indices, torch.empty(8, 2560, dtype=BF16), hidden, indices, hidden, 50.6)
    rms_norm_triton(hidden, hidden[0], 1e-6, hidden, plus_one=True)
    update = Update(hidden, hidden[0], hidden[0, :1])
    rms_norm_triton(update, hidden[0], 1e-6, hidden)
    add_update_triton(update._replace(scalar=None), 1e-6, hidden)
    gated_activation_triton(hidden, "gelu_tanh", hidden)
    norm = QkNorm(hidden[0], 1e-6, plus_one=True)
    rope_and_store_triton(qkv, Heads(8), Places(torch.empty(8, 256), indices), cache, cache, norm)
    launch_attention(tokens, 8, 4, 256, BF16, window=1024)


def launch_wide_heads(tokens):
    """Qwen3.5's gated heads, of which a quarter turns, and the global layers of Gemma 4."""
    qkv, slots = torch.empty(tokens, 10240, dtype=BF16), torch.empty(tokens, dtype=torch.int32)
    for heads, kv_heads, size, turning in (
        (Heads(16, True), 4, 256, 64),
        (Heads(16, values_are_keys=True), 2, 512, 512),
    ):
        cache, places = (
            torch.empty(8, kv_heads, 16, size, dtype=BF16),
            Places(torch.empty(8, turning), slots),
        )
        norm = QkNorm(qkv[0], 1e-6, heads.has_gates, heads.values_are_keys)
        rope_and_store_triton(qkv, heads, places, cache, cache, norm)
        launch_attention(tokens, 16, kv_heads, size, BF16)


def launch_products(rows, fp8):
    x = torch.empty(rows, 256, dtype=BF16)
    if shape := thin_shape(x, weight := torch.empty(256, 256, dtype=BF16)):
        launch_thin(x, weight, None, x, shape)
        tall = weight.new_empty(6144, 256)
        launch_thin(x, tall, None, x.new_empty(rows, len(tall)), thin_shape(x, tall))
        # Triton makes a constant of a 1, as in the gate of a shared expert.
        launch_thin(x, weight[:1], weight[0, :1], x.new_empty(rows, 1), shape)
    # The smallest groups have the most scales to hold.
    int4_linear_triton(x, Int4Weight.empty(256, 256, 32), None, x)
    if fp8:
        weight = torch.empty(256, 256, dtype=FP8)
        fp8_linear_triton(Fp8Rows.empty(x, 256), weight, torch.empty(256), None)
        fp8_block_linear_triton(IN_GROUPS.empty(x, 256), BlockWeight.empty(256, 256), None)


def launch_adapters(rows):
    x, y = torch.empty(rows, 256, dtype=BF16), torch.empty(rows, 384, dtype=BF16)
    table, slots = (
        torch.empty(3, 3, ENTRY_WORDS, dtype=torch.int32),
        torch.empty(rows, dtype=torch.int32),
    )
    routes = x.new_empty(2, 1024), table, slots, 128
    add_low_rank_triton(x, y, (256, 64, 64), *routes)
    add_low_rank_triton(x, y, (256, 64, 64), *routes, has_gains=True, bias=y[0])
    own = OwnMatrices(x, table[0, 0], slots)
    replace_products_triton(x, y, own)
    embed_triton(slots, x[:1], x, slots, x, 16.0, own)


def launch_other_shapes():
    """Attention's shapes follow the size of a head, the heads in a group, and the dtype."""
    launch_attention(1, 9, 3, 64, BF16)
    launch_attention(1, 32, 1, 128, BF16, tiles=False)
    launch_attention(1, 32, 8, 128, torch.float32)
    x = torch.empty(1, 256)
    int4_linear_triton(x, Int4Weight.empty(256, 256, 32), None, x)


def launch_whole_image(patches):
    qkv = torch.empty(patches, 3, 16, 72, dtype=BF16)
    rotate_triton(qkv, torch.empty(patches, 72))
    segment_attention_triton(qkv, Segments.of(np.array([patches]), qkv.device))


def launch_clipped_layer(patches):
    """Of Gemma 4 E4B's tower."""
    stream, qkv = torch.empty(patches, 768, dtype=BF16), torch.empty(patches, 3, 12, 64, dtype=BF16)
    row = stream[0]
    sandwich_norm_triton(stream, Exit(stream, row, row), Entry(row, row), 1e-6)
    norm_and_rotate_triton(qkv, row, row, torch.empty(patches, 64), 1e-6)
    segment_attention_triton(qkv, Segments.of(np.array([patches]), qkv.device), 1.0, row)
    clipped_geglu_triton(stream.new_empty(patches, 2 * 3072), row, row)


def launch_tower_and_sampler():
    tiles, stream = torch.empty(1, 56, 56, 3, dtype=torch.uint8), torch.empty(1, 1024, dtype=BF16)
    resize_triton(tiles[0], (40, 56), 3)
    patchify_triton(tiles, 14, 1 / 255, (0.5,) * 3, (0.5,) * 3, BF16)
    layer_norm_triton(stream, stream, stream[0], stream[0], 1e-5)
    quick_gelu_triton(stream)
    words, has_token = torch.empty(1, 1024, dtype=torch.int32), torch.empty(1024, dtype=torch.bool)
    flat = words[0]
    sample_triton(stream, words[:, :ROW_WORDS], flat, words, has_token, flat, flat, words[:, :2])
    streams, pools = Streams(words, flat, flat, flat), (flat, flat)
    step = StepInputs(flat, words[:, :3], pools, pools, words, flat)
    place_triton(streams, step, 16, 4)
    accept_triton(streams, step, words, words, words)


def launch_everything(capability, tokens, rows):
    has_fp8 = capability >= 89
    for count in tokens:
        launch_whole_image(count)
        launch_clipped_layer(count)
        for fp8 in {False, has_fp8}:
            launch_layer(count, fp8)
        launch_gemma_layer(count)
        launch_wide_heads(count)
    for count in rows:
        launch_products(count, has_fp8)
        launch_adapters(count)
    launch_other_shapes()
    launch_tower_and_sampler()


def describe(kernel):
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "hash": kernel.hash,
        "shared_memory": kernel.metadata.shared,
        "stores_vectors": "st.global.v4" in ptx,
        "copies_ahead": "cp.async.cg" in ptx,
        "uses_wgmma": "wgmma" in ptx,
        "skips_its_wait": kernel.metadata.launch_pdl and not waits_first(ptx),
    }


def waits_first(ptx):
    """Whether every program waits for the kernel before it, and touches no memory until then."""
    before, wait, _ = re.sub(r"//.*", "", ptx).partition("griddepcontrol.wait")
    targets = re.findall(r"\bbra(?:\.uni)?\s+(\S+);", before)
    can_pass_by = any(f"{target}:" not in before for target in targets) or "ret;" in before
    touches = re.search(r"\b(ld|st|atom|red)\.\S*global|cp\.async\.c[ag]", before)
    return bool(wait) and not (can_pass_by or touches)


def report(at_start_up, serving):
    """The kernels of start-up, and the names of those that serving would have to compile."""
    kernels = {kernel.hash: kernel for kernel in at_start_up}
    late = sorted({kernel.name for kernel in serving if kernel.hash not in kernels})
    return {"kernels": list(map(describe, kernels.values())), "compiled_late": late}


if __name__ == "__main__":
    capability = int(sys.argv[1])
    with compiling_for(capability) as at_start_up:
        launch_everything(capability, [1], (1, *VARIANT_ROWS))
    with compiling_for(capability) as serving:
        launch_everything(capability, [16, 37], [*range(1, 70), *range(70, 1100, 29), 4096])
    print(json.dumps(report(at_start_up, serving)))
