"""One new token a sequence, in one launch: the convolution, the delta rule and the gated norm.

A program takes one value head, and reads and writes its state once. With drafts it runs twice: for
the outputs of all tokens, and then without `out`, for the state after those that were accepted.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mmserve_kernels.arrivals import arrival_counts, arrives_last
from mmserve_kernels.chain import chained, link
from mmserve_kernels.deltanet.batch import StateBatch
from mmserve_kernels.deltanet.formulas import gated_norm, log_decay, silu, unit_length
from mmserve_kernels.deltanet.operands import DeltaWeights, Sizes, States
from mmserve_kernels.deltanet.shapes import decode_warps, padded
from mmserve_kernels.deltanet.window import load_window, sequence_at, store_window
from mmserve_kernels.device import block_size


def launch_decode(
    qkvz: Tensor,
    ba: Tensor,
    weights: DeltaWeights,
    states: States,
    batch: StateBatch,
    out: Tensor | None,
) -> Any:
    sizes = Sizes.of(states)
    return _delta_decode_kernel[(sizes.value_heads, batch.decodes.shape[0])](
        qkvz,
        qkvz.stride(0),
        ba,
        ba.stride(0),
        *weights,
        *states,
        batch.decodes,
        batch.counts,
        out,
        arrival_counts(qkvz.device, states.conv.shape[0] * sizes.key_heads),
        **chained(qkvz.device),
        HAS_DRAFTS=batch.has_drafts,
        KEY_HEADS=sizes.key_heads,
        HEADS=sizes.value_heads,
        KEY_SIZE=sizes.key_size,
        VALUE_SIZE=sizes.value_size,
        CHANNELS=sizes.channels,
        CONV_SIZE=sizes.conv_size,
        BLOCK_KEYS=padded(sizes.key_size),
        BLOCK_VALUES=padded(sizes.value_size),
        BLOCK_TAPS=block_size(sizes.conv_size),
        num_warps=decode_warps(sizes, batch.has_drafts),
    )


@triton.jit(do_not_specialize_on_alignment=["decodes", "counts"])
def _delta_decode_kernel(
    qkvz: tl.tensor,
    token_stride: tl.tensor,
    ba: tl.tensor,
    ba_stride: tl.tensor,
    conv: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    histories: tl.tensor,
    states: tl.tensor,
    decodes: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    arrivals: tl.tensor,
    HAS_DRAFTS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    CONV_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    link(CHAINED)
    head, entry = tl.program_id(0), decodes + tl.program_id(1) * 4
    first_token = tl.load(entry).to(tl.int64)
    length = tl.load(entry + 3) if HAS_DRAFTS else 1
    source, target = tl.load(entry + 1).to(tl.int64), tl.load(entry + 2).to(tl.int64)
    if tl.program_id(1) >= tl.load(counts):
        return

    key_head = head // (HEADS // KEY_HEADS)
    keys, values = tl.arange(0, BLOCK_KEYS), tl.arange(0, BLOCK_VALUES)
    is_key, is_value = keys < KEY_SIZE, values < VALUE_SIZE
    q_channels = key_head * KEY_SIZE + keys
    k_channels = KEY_HEADS * KEY_SIZE + q_channels
    v_channels = 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + values

    # Every load is issued before any is needed, since a lone sequence waits on their latency.
    in_slot = (head * KEY_SIZE + keys[:, None]) * VALUE_SIZE + values[None, :]
    in_state = is_key[:, None] & is_value[None, :]
    slot_size: tl.constexpr = HEADS * KEY_SIZE * VALUE_SIZE
    in_source = in_state & (keys[:, None] < tl.where(source >= 0, BLOCK_KEYS, 0))
    state = tl.load(states + source * slot_size + in_slot, in_source, other=0.0)
    sequence = sequence_at(qkvz, token_stride, first_token, histories, source, CHANNELS, CONV_SIZE)
    q_taps = _load_taps(conv, q_channels, is_key, CONV_SIZE, BLOCK_TAPS)
    k_taps = _load_taps(conv, k_channels, is_key, CONV_SIZE, BLOCK_TAPS)
    v_taps = _load_taps(conv, v_channels, is_value, CONV_SIZE, BLOCK_TAPS)
    in_token = head * VALUE_SIZE + values
    gains = tl.load(gain + values, is_value, other=0.0)
    rate, bias = tl.load(a_log + head), tl.load(dt_bias + head)
    KEEPS_STATE: tl.constexpr = out is None or not HAS_DRAFTS

    for at in range(length):
        token = first_token + at
        q_window = load_window(sequence, at, q_channels, is_key, CHANNELS, CONV_SIZE, BLOCK_TAPS)
        k_window = load_window(sequence, at, k_channels, is_key, CHANNELS, CONV_SIZE, BLOCK_TAPS)
        v_window = load_window(sequence, at, v_channels, is_value, CHANNELS, CONV_SIZE, BLOCK_TAPS)
        if out is not None:
            z = tl.load(qkvz + token * token_stride + CHANNELS + in_token, is_value, other=0.0)
        b = tl.load(ba + token * ba_stride + head).to(tl.float32)
        a = tl.load(ba + token * ba_stride + HEADS + head).to(tl.float32)
        decay = tl.exp(log_decay(a, rate, bias))

        q = unit_length(_convolve(q_window, q_taps)) * KEY_SIZE**-0.5
        k = unit_length(_convolve(k_window, k_taps))
        v = _convolve(v_window, v_taps)

        if KEEPS_STATE and at == length - 1:
            # Several programs read a key head's history, so only the last of them may replace it.
            if arrives_last(arrivals + target * KEY_HEADS + key_head, HEADS // KEY_HEADS):
                store_window(q_window, histories, target, q_channels, is_key, CHANNELS, CONV_SIZE)
                store_window(k_window, histories, target, k_channels, is_key, CHANNELS, CONV_SIZE)
            store_window(v_window, histories, target, v_channels, is_value, CHANNELS, CONV_SIZE)

        predicted, recalled = tl.sum(state * k[:, None], 0), tl.sum(state * q[:, None], 0)
        write = tl.sigmoid(b) * (v - decay * predicted)
        state = state * decay + k[:, None] * write
        if KEEPS_STATE and at == length - 1:
            tl.store(states + target * slot_size + in_slot, state, in_state)
        if out is not None:
            read = decay * recalled + tl.sum(q * k, 0) * write
            normed = gated_norm(read, z, gains, eps, VALUE_SIZE)
            tl.store(out + token * (HEADS * VALUE_SIZE) + in_token, normed, is_value)


@triton.jit
def _load_taps(
    conv: tl.tensor,
    channels: tl.tensor,
    exists: tl.tensor,
    CONV_SIZE: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
) -> tl.tensor:
    taps = tl.arange(0, BLOCK_TAPS)[:, None]
    wanted = (taps < CONV_SIZE) & exists[None, :]
    return tl.load(conv + channels[None, :] * CONV_SIZE + taps, wanted, other=0.0)


@triton.jit
def _convolve(window: tl.tensor, taps: tl.tensor) -> tl.tensor:
    return silu(tl.sum(window.to(tl.float32) * taps.to(tl.float32), 0))
