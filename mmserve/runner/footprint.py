"""The memory that a server needs apart from its caches of sequences, for given sizes."""

from math import prod
from typing import NamedTuple

import torch

from mmserve.models.decoder_spec import DeltaNetSpec
from mmserve.models.lora.adapter import slot_elements
from mmserve.models.model import Model
from mmserve.models.quantization.layers import quantized_projections
from mmserve.models.spec import ModelSpec
from mmserve.request import MAX_WHOLE_PIXELS
from mmserve.runner.buckets import MAX_GRAPH_SQUARES, MAX_GRAPH_TOKENS, Buckets
from mmserve.runner.sections import InputLayout
from mmserve.settings import MIB, Settings
from mmserve_kernels.matmul import lora
from mmserve_kernels.matmul.shapes import SPLIT_SCRATCH_BYTES
from mmserve_vision.families.whole import WholeFamily

NARROWED = "16-bit copy of the decoder"

_CUDA_CONTEXT_BYTES = 640 * MIB
_CUDA_LIBRARY_BYTES = 640 * MIB  # kernels, workspaces and graphs of a worker
_NCCL_BYTES = 768 * MIB  # a guess at its buffers, on the generous side
_PYTHON_PROCESS_BYTES = 300 * MIB
_MOST_NARROWED_BYTES = 2048 * MIB  # which take a new worker 15 s to make
_SAMPLER_BYTES = 5  # for each logit
_FRAGMENTATION = 2  # a step takes and frees blocks of many sizes


class Sizes(NamedTuple):
    """What a plan may lower in order to fit."""

    rows: int
    step_tokens: int
    tower_tiles: int
    cached_tiles: int
    staging_bytes: int
    has_standby: bool
    tokens: int
    """Of the longest sequence, and so of the largest image that the tower takes whole."""


def feature_shape(spec: ModelSpec, tiles: int) -> tuple[int, int, int]:
    """Levels of rows, with the canary's tile first and the newline row last."""
    vision, width = spec.vision, spec.decoder.hidden_size
    if not vision:
        return 1, 1, width
    return vision.feature_levels, (tiles + 1) * vision.rows_per_tile + 1, width


class Footprint:
    def __init__(
        self, settings: Settings, spec: ModelSpec, model: Model, dtype: torch.dtype, on_gpu: bool
    ) -> None:
        self._spec, self._model, self._dtype, self._on_gpu = spec, model, dtype, on_gpu
        self._itemsize = dtype.itemsize
        self._has_graphs = on_gpu and not settings.disable_cuda_graph
        self._drafts = not (settings.disable_speculation or spec.pooled_size)
        self._weight_bytes = model.weight_bytes(dtype)
        self._pixel_bytes = 3 * min(settings.max_image_pixels, MAX_WHOLE_PIXELS)

    def table(self, sizes: Sizes) -> dict[str, int]:
        spec, worker = self._spec, self._worker(sizes)
        features = prod(feature_shape(spec, self.feature_tiles(sizes))) * self._itemsize
        slot = slot_elements(self._model, spec.adapter_rank) * self._itemsize
        process = _CUDA_CONTEXT_BYTES if self._on_gpu else _PYTHON_PROCESS_BYTES
        return {
            "weights": self._weight_bytes,
            "image features": features if spec.vision else 0,
            "pixels awaiting the tower": self.staging_bytes(sizes),
            "adapters": spec.adapter_slots * slot,
            "penalty history": (sizes.rows + 1) * spec.decoder.vocab_size * 4,
            "scratch": self._scratch(sizes),
            **worker,
            "standby worker": (sum(worker.values()) + self._warm_up(sizes)) * sizes.has_standby,
            "keeper": process * sizes.has_standby,
            "spare worker": 0 if self._on_gpu else _PYTHON_PROCESS_BYTES * sizes.has_standby,
        }

    def feature_tiles(self, sizes: Sizes) -> int:
        if not (vision := self._spec.vision):
            return 0
        least = vision.max_tiles
        if isinstance(vision, WholeFamily):
            least = min(least, -(-sizes.tokens // vision.rows_per_tile))
        return max(sizes.cached_tiles, least)

    def draft_tokens(self, sizes: Sizes) -> int:
        return self._buckets(sizes).draft_tokens

    def staging_bytes(self, sizes: Sizes) -> int:
        if not (vision := self._spec.vision):
            return 0
        largest = vision.most_staged_bytes(self._itemsize) * vision.pass_share(sizes.tokens)
        return max(sizes.staging_bytes, self._pixel_bytes, int(largest))

    def _worker(self, sizes: Sizes) -> dict[str, int]:
        """What a worker keeps to itself for as long as it lives."""
        spec, logits = self._spec, self._logits(sizes)
        layout = InputLayout(spec, self._buckets(sizes), sizes.rows, self._most_tokens(sizes))
        row = 2 * spec.decoder.hidden_size + spec.decoder.layers[-1].mixer.output_size
        mixers = (layer.mixer for layer in spec.decoder.layers)
        held = sum(mixer.held_size for mixer in mixers if isinstance(mixer, DeltaNetSpec))
        fed_back = sizes.rows + 1 + self._buckets(sizes).head_rows if spec.decoder.has_mtp else 0
        drafts, graphs = self.draft_tokens(sizes) * held + fed_back * spec.decoder.hidden_size, 0
        if self._has_graphs:  # which share one pool, and the tower's have buffers beside it
            step = self._step(sizes._replace(step_tokens=min(sizes.step_tokens, MAX_GRAPH_TOKENS)))
            graphs = step + self._graph_tower(sizes) + _SAMPLER_BYTES * logits
        runtime = _CUDA_CONTEXT_BYTES + _CUDA_LIBRARY_BYTES
        return {
            NARROWED: 0 if self._on_gpu else self._narrowed(),
            "inputs and logits": 4 * (layout.words + sizes.rows * spec.pooled_size)
            + ((layout.largest.tokens + sizes.rows + 1) * row + logits) * self._itemsize,
            "drafts": drafts * self._itemsize,
            "CUDA graphs": graphs,
            "NCCL": _NCCL_BYTES if self._on_gpu and spec.shard else 0,
            "runtime": runtime if self._on_gpu else _PYTHON_PROCESS_BYTES,
        }

    def _scratch(self, sizes: Sizes) -> int:
        """The stages of a step run one after another."""
        resized = 2 * self._pixel_bytes if self._spec.vision else 0
        scores = 12 * self._logits(sizes)  # logprobs take two float copies, and labels a third
        kept = self._model.tower.kept_bytes(self._itemsize) if self._model.tower else 0
        return kept + max(resized, self._tower(sizes), self._step(sizes), scores)

    def _warm_up(self, sizes: Sizes) -> int:
        """A standby's scratch. It runs the largest step, and once each stage that has a graph."""
        sampler = _SAMPLER_BYTES * self._logits(sizes)
        return max(self._step(sizes), self._graph_tower(sizes), sampler)

    def _logits(self, sizes: Sizes) -> int:
        return self._buckets(sizes).head_rows * self._spec.decoder.vocab_size

    def _step(self, sizes: Sizes) -> int:
        decoder, tokens = self._model.decoder, self._most_tokens(sizes)
        size = decoder.scratch_bytes(tokens, self._itemsize)
        size += lora.scratch_bytes(tokens, 3, self._spec.adapter_rank)
        if quantized := quantized_projections(decoder):
            size += max(each.scratch_bytes(tokens, self._dtype, self._on_gpu) for each in quantized)
            size += self._on_gpu * SPLIT_SCRATCH_BYTES
        return _FRAGMENTATION * size

    def _tower(self, sizes: Sizes) -> int:
        spec, tower = self._spec, self._model.tower
        if not (tower and spec.vision):
            return 0
        size = tower.scratch_bytes(sizes.tower_tiles, self._itemsize)
        if spec.adapter_slots:
            size += lora.scratch_bytes(tower.pass_rows(sizes.tower_tiles), 3, spec.adapter_rank)
        return int(size * spec.vision.pass_share(sizes.tokens))

    def _graph_tower(self, sizes: Sizes) -> int:
        return self._tower(sizes._replace(tokens=MAX_GRAPH_SQUARES))

    def _narrowed(self) -> int:
        spec = self._spec
        if self._dtype != torch.float32 or spec.quantization or spec.saved_dtype == "float32":
            return 0
        weights = sum(each.weight.numel() for each in self._model.decoder.linears())
        size = 2 * (weights + spec.decoder.vocab_size * spec.decoder.hidden_size)
        return size if size <= _MOST_NARROWED_BYTES else 0

    def _most_tokens(self, sizes: Sizes) -> int:
        return sizes.step_tokens + self._spec.bidirectional_rows

    def _buckets(self, sizes: Sizes) -> Buckets:
        most = sizes.rows, self._most_tokens(sizes), sizes.tower_tiles
        return Buckets(*most, self._on_gpu, self._spec.is_fp8, self._drafts)
