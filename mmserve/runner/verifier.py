"""The two ends of a step with drafts. Between them it is a step of decodes with more rows."""

import torch
from torch import Tensor, nn

from mmserve.engine.cache.pages import PAGE_SIZE
from mmserve.models.layers.deltanet import DeltaNet
from mmserve.runner.buckets import Shape
from mmserve.runner.inputs import Inputs
from mmserve.runner.sampler import Sampler
from mmserve.runner.store import Store
from mmserve_kernels.drafts.accept import accept
from mmserve_kernels.drafts.place import place
from mmserve_kernels.drafts.stream import STREAM_WORDS, Streams


class Verifier:
    def __init__(self, store: Store, inputs: Inputs, sampler: Sampler) -> None:
        self._history, self._inputs, self._drawn = store.history, inputs, sampler.drawn
        sections, self._step = inputs.device, inputs.to_place()
        entries = sections.streams.view(-1, STREAM_WORDS)
        accepted = torch.zeros_like(sampler.last_tokens)
        self._streams = Streams(entries, sections.stream_count, sampler.last_tokens, accepted)
        layers = zip(store.model.decoder.layers, store.caches, strict=True)
        self._states = {
            layer.mixer: cache for layer, cache in layers if isinstance(layer.mixer, DeltaNet)
        }
        self.held: dict[nn.Module, Tensor] = {
            mixer: mixer.conv.new_zeros(store.plan.draft_tokens, mixer.spec.held_size)
            for mixer in self._states
        }
        """As `ForwardBatch` takes it."""

    def place(self, streams: int) -> None:
        place(self._first(streams), self._step, PAGE_SIZE, self._inputs.decode_queries)

    def accept_stage(self, shape: Shape) -> None:
        batch = self._inputs.states(shape)
        decodes = batch.decodes if batch else None
        accept(self._first(shape.decodes), self._step, self._drawn, self._history, decodes)
        for mixer, cache in self._states.items():
            assert batch
            mixer.absorb(self.held[mixer], batch, cache)

    def _first(self, count: int) -> Streams:
        return self._streams._replace(entries=self._streams.entries[:count])
