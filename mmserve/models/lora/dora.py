"""DoRA scales each output of W + sBA to a magnitude that it has learnt.

The gain that does so is constant, but depends on W as it is served: quantised, and divided among
the ranks. So it is worked out on the device, from |W + sBA|² = |W|² + 2s <W, BA> + s² |BA|². The
ranks' parts of W add up in the first two terms, however they are cut.

That is done in an adapter's first step, since the ranks' sums cannot run beside a step.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mmserve.models.layers.projection import Projection
from mmserve.models.lora.adapter import factors_of
from mmserve.models.model import Model
from mmserve.models.quantization.projection import QuantizedProjection
from mmserve.models.sharding import Share
from mmserve.models.spec import Block
from mmserve_vision.towers.layers import Linear

# A power of two, so it rounds nothing. It lifts the weights clear of a bias that is added to them.
_PROBE = 256.0


class _Part(NamedTuple):
    """One adapted site of a layer, in fp32 on the device, for this rank's outputs."""

    site: int
    outputs: slice
    a: Tensor
    scaled_b: Tensor
    magnitudes: Tensor


def gains(
    model: Model, blocks: tuple[Block, ...], values: Tensor, magnitudes: Tensor, at_once: int
) -> Iterator[tuple[int, Tensor]]:
    """Each site's, for this rank's outputs, from the whole adapter. All ranks must call it.

    It holds a layer's weights for `at_once` inputs at a time.
    """
    adapted, like = {block.site: block for block in blocks if block.rank}, model.decoder.embedding
    for layer in model.linears():
        parts, start = [], 0
        for site, share in enumerate(_shares(layer), layer.sites.first):
            outputs, start = slice(start, start + len(share.outputs)), start + len(share.outputs)
            if block := adapted.get(site):
                whole, magnitudes = magnitudes[: share.whole[0]], magnitudes[share.whole[0] :]
                a, b = factors_of(block, values, *share.whole)
                own = a, b[:, share.rows], whole[share.rows]
                a, b, lengths = (each.to(like.device).float() for each in own)
                parts.append(_Part(site, outputs, a, b * block.scale, lengths))
        if parts:
            yield from _layer_gains(model, layer, parts, at_once)


def _layer_gains(
    model: Model, layer: Projection | Linear, parts: list[_Part], at_once: int
) -> Iterator[tuple[int, Tensor]]:
    like, share = model.decoder.embedding, _shares(layer)[0]  # all have the same inputs
    squares = like.new_zeros(sum(layer.sites.widths), dtype=torch.float32)
    for inputs, weights in _weights(layer, share, like, at_once):
        squares += torch.linalg.vector_norm(weights, dim=0).square()
        for _, outputs, a, b, _ in parts:
            squares[outputs] += 2 * (a[:, inputs] @ weights[:, outputs] * b).sum(0)
        model.progress(squares)
    if isinstance(layer, Projection) and share.is_partial_sum:
        layer.all_reduce(squares)
    for site, outputs, a, b, magnitudes in parts:
        whole = squares[outputs] + (a @ a.T @ b * b).sum(0)
        yield site, torch.where(whole > 0, magnitudes / whole.sqrt(), 1.0)


def _shares(layer: Projection | Linear) -> list[Share]:
    if isinstance(layer, Projection):
        return list(layer.shares.values())
    return [Share((n, layer.inputs), range(n), range(layer.inputs)) for n in layer.sites.widths]


def _weights(
    layer: Projection | Linear, share: Share, like: Tensor, at_once: int
) -> Iterator[tuple[slice, Tensor]]:
    """Runs of the whole layer's inputs, with the [inputs, outputs] weights that this rank has."""
    if not isinstance(layer, QuantizedProjection):
        for index, weights in enumerate(layer.weight.T.split(at_once)):
            start = share.inputs.start + index * at_once
            yield slice(start, start + len(weights)), weights.float()
        return
    # With act-order, a rank holds weights for any of the inputs, so all of them are probed.
    whole, probe = share.whole[1], min(_PROBE, layer.quantization.activation_limit or _PROBE)
    for start in range(0, whole, at_once):
        rows = like.new_zeros(min(at_once, whole - start), layer.inputs)
        rows.diagonal(start - share.inputs.start).fill_(probe)
        weights = layer.multiply(rows).float()
        if layer.bias is not None:
            weights -= layer.bias
        yield slice(start, start + len(rows)), weights.div_(probe)
