"""A step's inputs, packed into one buffer of int32 words and uploaded in one copy."""

from array import array
from itertools import chain
from typing import Any

import numpy as np
import torch
from msgspec.structs import astuple
from torch import Tensor

from mmserve.engine.plan import Chunk
from mmserve.models.decoder_spec import CacheGroup
from mmserve.runner.buckets import Buckets, Shape
from mmserve.runner.entries import BLOCKS_PER_TILE, ENTRY_WORDS, NO_SLOT
from mmserve.runner.gatherer import Gathered, Gatherer
from mmserve.runner.rows import RowStates
from mmserve.runner.sections import InputLayout
from mmserve.runner.store import Store
from mmserve_kernels.attention.paged import AttentionBatch
from mmserve_kernels.deltanet.batch import StateBatch
from mmserve_kernels.drafts.place import StepInputs
from mmserve_kernels.matmul.lora import NO_ADAPTER
from mmserve_kernels.rope import Places
from mmserve_kernels.rotary import Rotary, rotations
from mmserve_kernels.sampling.sampler import ROW_WORDS


class Inputs:
    def __init__(self, store: Store, buckets: Buckets, states: RowStates) -> None:
        self._buckets = buckets
        decoder, plan = store.spec.decoder, store.plan
        self._groups, self._has_states = decoder.page_groups, decoder.has_states
        self._rotaries = [Rotary(*astuple(each.rope)) for each in self._groups.values()]
        self._layout = layout = InputLayout(store.spec, buckets, plan.rows, plan.most_tokens)
        self._axes, self.largest = layout.axes, layout.largest
        self._gatherer = Gatherer(store, states, layout.axes)

        self._buffer = torch.zeros(layout.words, dtype=torch.int32, device=store.device)
        self.device = layout.split(self._buffer)
        # Two host copies take turns, since the step in flight may still be reading its own.
        on_gpu = store.device.type == "cuda"
        self._hosts = [
            torch.zeros(layout.words, dtype=torch.int32, pin_memory=on_gpu) for _ in range(2)
        ]
        self._host_sections = [layout.split(host.numpy()) for host in self._hosts]
        self._copied = [torch.cuda.Event() for _ in self._hosts] if on_gpu else None
        self._turn, self._gathered = 0, Gathered(self._groups)

    def upload(self, chunks: list[Chunk], with_draws: bool) -> Shape:
        """Returns the room that the step was padded to."""
        self._gathered = gathered = self._gatherer.gather(chunks, with_draws)
        shape = self._buckets.fit_shape(gathered.shape)
        self._send(gathered, shape.tokens)
        return shape

    def prepare_draws(self, chunks: list[Chunk]) -> None:
        self._gatherer.add_draws(self._gathered, chunks)

    def upload_draws(self, chunks: list[Chunk]) -> None:
        """For the last upload, which went without. Only the sampler reads what this changes."""
        self.prepare_draws(chunks)
        self._send_from(self._layout.sampling_start, self._gathered)

    def upload_padding(self) -> None:
        """Inputs with which any stage can run, and writes nothing that a request uses."""
        self._send(Gathered(self._groups), self.largest.tokens)

    def pages(self, shape: Shape) -> dict[CacheGroup, tuple[Places, AttentionBatch]]:
        sections, batches = self.device, {}
        positions = sections.positions[: self._axes * shape.tokens].view(-1, self._axes)
        groups = zip(self._groups.items(), self._rotaries, sections.pages, strict=True)
        for (group, spec), rotary, own in groups:
            places = Places(rotations(rotary, positions), own.slots[: shape.tokens])
            lists = _entries(own.decodes, shape.decodes), _entries(own.tiles, shape.query_tiles)
            ahead = sections.ahead if spec.bidirectional and len(sections.ahead) else None
            queries = self.decode_queries if shape.has_drafts else 1
            batch = AttentionBatch(*lists, own.counts, sections.heap, ahead, queries)
            batches[group] = places, batch
        return batches

    def states(self, shape: Shape) -> StateBatch | None:
        if not self._has_states:
            return None
        own, tiles = self.device.states, shape.query_tiles
        runs = _entries(own.runs, min(tiles, self.largest.decodes))
        blocks = _entries(own.blocks, BLOCKS_PER_TILE * tiles)
        decodes = _entries(own.decodes, shape.decodes)
        return StateBatch(decodes, runs, blocks, own.counts, shape.has_drafts)

    def to_place(self) -> StepInputs:
        sections = self.device
        return StepInputs(
            sections.sources,
            sections.positions.view(-1, self._axes),
            tuple(own.slots for own in sections.pages),
            tuple(own.decodes.view(-1, ENTRY_WORDS) for own in sections.pages),
            sections.sampling.view(-1, ROW_WORDS),
            sections.heap,
        )

    @property
    def decode_queries(self) -> int:
        return self._gatherer.decode_queries

    @property
    def streams(self) -> int:
        """Those of the last upload that have drafts, or follow some."""
        return len(self._gathered.streams)

    def _send(self, gathered: Gathered, tokens: int) -> None:
        self._turn ^= 1
        if self._copied:
            self._copied[self._turn].synchronize()
        host = self._host_sections[self._turn]
        _write(host.sources[:tokens], gathered.sources, 0)
        _write(host.next_sources[:tokens], gathered.next_sources, 0)
        _write(host.positions[: self._axes * tokens], gathered.positions, 0)
        _write(host.adapter_slots[:tokens], gathered.adapter_slots, NO_ADAPTER)
        host.ahead[:tokens] = 0
        for run in gathered.bidirectional:
            host.ahead[run.start : run.stop] = np.arange(len(run))[::-1]
        for own, entries in zip(host.pages, gathered.pages.values(), strict=True):
            own.counts[:] = entries.counts
            _write(own.slots[:tokens], entries.slots, NO_SLOT)
            _write(own.decodes, entries.decodes)
            _write(own.tiles, entries.tiles())
        if self._has_states:
            host.states.counts[:] = gathered.states.counts
            _write(host.states.decodes, gathered.states.decodes)
            _write(host.states.runs, gathered.states.runs)
            _write(host.states.blocks, gathered.states.blocks)
        host.stream_count[0] = len(gathered.streams)
        if gathered.streams:
            _write(host.streams, array("i", chain.from_iterable(gathered.streams)))
        _write(host.last_tokens, gathered.last_tokens, 0)
        self._send_from(0, gathered)

    def _send_from(self, start: int, gathered: Gathered) -> None:
        host = self._host_sections[self._turn]
        _write(host.sampling, gathered.sampling, 0)
        _write(host.heap, gathered.heap)
        used = slice(start, self._layout.heap_start + len(gathered.heap))
        self._buffer[used].copy_(self._hosts[self._turn][used], non_blocking=True)
        if self._copied:
            self._copied[self._turn].record()


def _entries(section: Tensor, count: int) -> Tensor:
    return section[: ENTRY_WORDS * count].view(-1, ENTRY_WORDS)


def _write(section: np.ndarray, content: Any, padding: int | None = None) -> None:
    words = np.frombuffer(content, dtype=np.int32)
    section[: len(words)] = words
    if padding is not None:
        section[len(words) :] = padding
