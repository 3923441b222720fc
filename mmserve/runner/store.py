"""What outlives a worker: the weights, and the pools of KV, features, history and adapters."""

from collections.abc import Sequence
from math import prod

import numpy as np
import torch
from torch import Tensor

from mmserve.engine.cache.features import Features
from mmserve.engine.cache.index import ROW_WORDS
from mmserve.ipc.channel import Channel
from mmserve.ipc.messages import Boot, Loading, MemoryPlan, SharedStore
from mmserve.models.loading.weights import load_weights
from mmserve.models.lora.adapter import slot_elements
from mmserve.models.model import Model
from mmserve.models.spec import ModelSpec
from mmserve.runner import shared_memory
from mmserve.runner.caches import cache_parts, layer_caches
from mmserve.runner.footprint import feature_shape
from mmserve.runner.memory import plan_memory

_ALIGNMENT = 1024


class Store:
    """Views of two blocks of memory. At a takeover, all is garbage that `index` cannot prove."""

    def __init__(
        self, spec: ModelSpec, plan: MemoryPlan, model: Model, blocks: list[Tensor]
    ) -> None:
        self.spec, self.plan, self.model = spec, plan, model
        self.device, self.dtype = torch.device(plan.device), getattr(torch, plan.dtype)
        self._weights, self.pool = blocks
        self._checksum = 0
        model.bind(self._weights, self.dtype)
        pools = _pools(spec, plan, model)
        parts = self.pool.split([_padded_bytes(shape, dtype) for shape, dtype in pools])
        *caches, self.features, self.history, self.adapters = (
            part.view(dtype)[: prod(shape)].view(shape)
            for part, (shape, dtype) in zip(parts, pools, strict=True)
        )
        self.caches = layer_caches(spec.decoder, caches)
        self.units: dict[str, list[Tensor]] = {name: [] for name in _slots(plan)}
        """For each pool that has an index, the tensors whose first axis is its slots."""
        for part, cache in zip(cache_parts(spec.decoder, self.dtype, False), caches, strict=True):
            self.units[part.group].append(cache)
        if spec.vision:
            tiles = self.features[:, :-1].unflatten(1, (-1, spec.vision.rows_per_tile))
            self.units["features"] += tiles.unbind()
        self.index: dict[str, np.ndarray] | None = None
        """The rows of each, in the host's memory. None unless a keeper has the store."""
        self.mtp_cache = (caches[-2], caches[-1]) if spec.decoder.has_mtp else None

    @classmethod
    def load(cls, boot: Boot, channel: Channel) -> "Store":
        """Loads the weights into memory of this process's own."""
        model = Model(boot.spec)
        plan = plan_memory(boot.settings, boot.spec, model, boot.budget_bytes)
        sizes = _block_sizes(boot.spec, plan, model)
        weights = torch.zeros(sizes[0], dtype=torch.uint8, device=plan.device)
        pool = torch.empty(sizes[1], dtype=torch.uint8, device=plan.device)
        store = cls(boot.spec, plan, model, [weights, pool])
        store._fill(channel)
        return store

    @classmethod
    def load_shared(cls, boot: Boot, channel: Channel) -> tuple[SharedStore, list[int]]:
        """Loads the weights into memory that lives as long as this process, for others to map."""
        model = Model(boot.spec)
        plan = plan_memory(boot.settings, boot.spec, model, boot.budget_bytes)
        sizes, device = _block_sizes(boot.spec, plan, model), torch.device(plan.device)
        descriptors = [shared_memory.allocate(size, device) for size in sizes]
        weights = shared_memory.map_block(descriptors[0], sizes[0], device).zero_()
        pool = shared_memory.map_block(descriptors[1], sizes[1], device)
        store = cls(boot.spec, plan, model, [weights, pool])
        store._fill(channel)
        index_bytes = 8 * ROW_WORDS * sum(_slots(plan).values())
        descriptors.append(shared_memory.allocate_host(index_bytes, "mmserve-index"))
        return SharedStore(plan, store._checksum), descriptors

    @classmethod
    def attach(cls, spec: ModelSpec, shared: SharedStore, descriptors: Sequence[int]) -> "Store":
        model, plan = Model(spec), shared.plan
        sizes, device = _block_sizes(spec, plan, model), torch.device(plan.device)
        weights = shared_memory.map_block(descriptors[0], sizes[0], device, writable=False)
        pool = shared_memory.map_block(descriptors[1], sizes[1], device)
        store = cls(spec, plan, model, [weights, pool])
        store._checksum = shared.checksum
        slots = _slots(plan)
        rows = shared_memory.map_host(descriptors[2]).view(torch.uint64).view(-1, ROW_WORDS)
        parts = rows.split(list(slots.values()))
        store.index = {name: part.numpy() for name, part in zip(slots, parts, strict=True)}
        return store

    def weights_are_intact(self) -> bool:
        return self._sum_weights() == self._checksum

    def _fill(self, channel: Channel) -> None:
        def report(done: int, total: int) -> None:
            channel.send(Loading("Loading weights", done, total))

        load_weights(self.model, self.spec.weight_files, report, self.spec.tower_files)
        self._checksum = self._sum_weights()
        torch.cuda.empty_cache()  # repacking quantised weights takes memory that no plan has

    def _sum_weights(self) -> int:
        return int(self._weights.view(torch.int64).sum())


def pool_rows(image: Features, rows_per_slot: int) -> np.ndarray:
    """The rows of `Store.features` that an image's slots hold, in order."""
    return (np.array(image.slots)[:, None] * rows_per_slot + np.arange(rows_per_slot)).ravel()


def _slots(plan: MemoryPlan) -> dict[str, int]:
    """With the canary's."""
    sizes = {"full": plan.pages, "window": plan.window_pages, "state": plan.state_slots}
    return {name: size + 1 for name, size in (sizes | {"features": plan.feature_tiles}).items()}


def _pools(
    spec: ModelSpec, plan: MemoryPlan, model: Model
) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """All but the last keep index 0 for the canary or for padding."""
    decoder, dtype = spec.decoder, getattr(torch, plan.dtype)
    caches, slots = cache_parts(decoder, dtype, plan.fp8_cache), _slots(plan)
    return [
        *(((slots[part.group], *part.shape), part.dtype) for part in caches),
        (feature_shape(spec, plan.feature_tiles), dtype),
        ((plan.rows + 1, decoder.vocab_size), torch.int32),
        ((spec.adapter_slots, slot_elements(model, spec.adapter_rank)), dtype),
    ]


def _padded_bytes(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    size = prod(shape) * dtype.itemsize
    return size + -size % _ALIGNMENT


def _block_sizes(spec: ModelSpec, plan: MemoryPlan, model: Model) -> tuple[int, int]:
    pool = sum(_padded_bytes(shape, dtype) for shape, dtype in _pools(spec, plan, model))
    return model.weight_bytes(getattr(torch, plan.dtype)), pool
