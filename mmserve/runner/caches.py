"""The tensors in which the layers remember sequences, by cache group."""

from collections import Counter
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from mmserve.engine.cache.pages import PAGE_SIZE
from mmserve.models.decoder_spec import AttentionSpec, CacheGroup, DecoderSpec
from mmserve.models.layers.forward_batch import Cache


class CachePart(NamedTuple):
    """Half of a layer's `Cache`."""

    group: CacheGroup
    shape: tuple[int, ...]
    """Of one unit: a page, or a state's slot."""
    dtype: torch.dtype


def cache_parts(decoder: DecoderSpec, dtype: torch.dtype, fp8: bool) -> Iterator[CachePart]:
    narrow = torch.float8_e4m3fn if fp8 else dtype
    for layer in decoder.cached_layers:
        mixer = layer.mixer
        if not isinstance(mixer, AttentionSpec):
            matrices = mixer.value_heads, mixer.key_size, mixer.value_size
            yield CachePart("state", (mixer.conv_size - 1, mixer.channels), dtype)
            yield CachePart("state", matrices, torch.float32)
        elif mixer.kv_source is None:
            page = mixer.kv_heads, PAGE_SIZE, mixer.head_size
            yield CachePart(mixer.group, page, dtype if mixer.has_biased_keys else narrow)
            yield CachePart(mixer.group, page, narrow)


def unit_bytes(decoder: DecoderSpec, dtype: torch.dtype, fp8: bool) -> Counter[CacheGroup]:
    """What a page or a slot of each group takes, over all its layers."""
    sizes: Counter[CacheGroup] = Counter()
    for part in cache_parts(decoder, dtype, fp8):
        sizes[part.group] += prod(part.shape) * part.dtype.itemsize
    return sizes


def layer_caches(decoder: DecoderSpec, parts: list[Tensor]) -> list[Cache]:
    """From a tensor for each of `cache_parts`."""
    caches: list[Cache] = []
    own = zip(parts[::2], parts[1::2], strict=True)
    for layer in decoder.layers:
        source = layer.mixer.kv_source if isinstance(layer.mixer, AttentionSpec) else None
        caches.append(next(own) if source is None else caches[source])
    return caches
