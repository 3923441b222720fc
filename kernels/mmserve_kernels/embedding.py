"""The decoder's input rows, gathered from token ids, image features and sampled tokens."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve_kernels.chain import chained, link
from mmserve_kernels.fallback import kernel_or_twin
from mmserve_kernels.matmul.lora_matrices import OwnMatrices

_BLOCK = 1024


def embed(
    sources: Tensor,
    table: Tensor,
    features: Tensor,
    last_tokens: Tensor,
    out: Tensor,
    scale: float | None = None,
    own: OwnMatrices | None = None,
) -> None:
    """Fill each row of `out` from its source s. With V rows in `table`, that is

        table[s]                      for 0 <= s < V
        features[s - V]               for s >= V
        table[last_tokens[-s - 1]]    for s < 0, a token that the host has not yet read

    Rows of `table` are multiplied by `scale`, which is first rounded to their dtype, as in
    transformers. A row that has a matrix in `own` uses it for `table`. All tensors are contiguous.
    """
    implementation = kernel_or_twin(embed_triton, embed_torch, out)
    implementation(sources, table, features, last_tokens, out, scale, own)


def embed_torch(
    sources: Tensor,
    table: Tensor,
    features: Tensor,
    last_tokens: Tensor,
    out: Tensor,
    scale: float | None = None,
    own: OwnMatrices | None = None,
) -> None:
    vocabulary = table.shape[0]
    is_sampled, is_feature = sources < 0, sources >= vocabulary
    tokens = sources.masked_fill(is_feature, 0)
    tokens[is_sampled] = last_tokens[-sources[is_sampled] - 1]
    torch.index_select(table, 0, tokens, out=out)
    if own:
        starts = own.starts[own.slots]
        out[starts > 0] = own.pool[(starts + tokens)[starts > 0]]
    if scale:
        out.mul_(_rounded(scale, out.dtype))
    out[is_feature] = features[sources[is_feature] - vocabulary]


def embed_triton(
    sources: Tensor,
    table: Tensor,
    features: Tensor,
    last_tokens: Tensor,
    out: Tensor,
    scale: float | None = None,
    own: OwnMatrices | None = None,
) -> None:
    vocabulary, width = table.shape
    grid = (sources.shape[0], (width + _BLOCK - 1) // _BLOCK)
    operands = sources, table, features, last_tokens, out, scale and _rounded(scale, out.dtype)
    _embed_kernel[grid](*operands, *(own or [None] * 3), vocabulary, width, _BLOCK)


@cache
def _rounded(number: float, dtype: torch.dtype) -> float:
    return float(torch.tensor(number).to(dtype))


@triton.jit(do_not_specialize_on_alignment=["sources", "last_tokens", "starts", "slots"])
def _embed_kernel(
    sources: tl.tensor,
    table: tl.tensor,
    features: tl.tensor,
    last_tokens: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    pool: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_row = columns < WIDTH

    source = tl.load(sources + token).to(tl.int64)
    if source >= VOCABULARY:
        row = tl.load(features + (source - VOCABULARY) * WIDTH + columns, in_row)
    else:
        if source < 0:
            source = tl.load(last_tokens + (-source - 1)).to(tl.int64)
        row = tl.load(table + source * WIDTH + columns, in_row)
        if pool is not None:
            start = tl.load(starts + tl.load(slots + token))
            if start > 0:
                row = tl.load(pool + (start + source) * WIDTH + columns, in_row)
        if scale is not None:
            row = (row.to(tl.float32) * scale).to(row.dtype)
    tl.store(out + token * WIDTH + columns, row, in_row)


def add_features(sources: Tensor, vocabulary: int, features: Tensor, stream: Tensor) -> None:
    """Add its row of `features` to each row of `stream` whose source is a feature."""
    implementation = kernel_or_twin(add_features_triton, add_features_torch, stream)
    implementation(sources, vocabulary, features, stream)


def add_features_torch(sources: Tensor, vocabulary: int, features: Tensor, stream: Tensor) -> None:
    is_feature = sources >= vocabulary
    stream[is_feature] += features[sources[is_feature] - vocabulary]


def add_features_triton(sources: Tensor, vocabulary: int, features: Tensor, stream: Tensor) -> None:
    tokens, width = stream.shape
    grid = tokens, triton.cdiv(width, _BLOCK)
    _add_features_kernel[grid](
        sources, features, stream, vocabulary, width, _BLOCK, **chained(stream.device)
    )


@triton.jit(do_not_specialize_on_alignment=["sources"])
def _add_features_kernel(
    sources: tl.tensor,
    features: tl.tensor,
    stream: tl.tensor,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    link(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(sources + token).to(tl.int64) - VOCABULARY
    if row >= 0:
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        in_row, target = columns < WIDTH, stream + token * WIDTH + columns
        addend = tl.load(features + row * WIDTH + columns, in_row)
        tl.store(target, tl.load(target, in_row) + addend, in_row)
