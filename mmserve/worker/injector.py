"""A runner that fails on purpose, for drills. The engine cannot tell it from a real fault."""

import numpy as np
import torch

from mmserve.engine.cache.index import KEY_WORDS
from mmserve.engine.plan import Chunk, Plan
from mmserve.faults import Fault, fail_on_host
from mmserve.runner.runner import ModelRunner
from mmserve.runner.store import Store


class FaultyRunner(ModelRunner):
    """It waits for the device in every step, to see the tokens that only the device knows."""

    def __init__(self, store: Store, faults: list[Fault]) -> None:
        super().__init__(store)
        self._faults = faults
        self._plan: Plan | None = None
        self._ids: list[int] = []

    def _launch(self, plan: Plan) -> None:
        is_canary = plan.chunks[0].sequence.id == 0
        self._plan, self._ids = None if is_canary else plan, []
        super()._launch(plan)

    def _encode(self, plan: Plan) -> None:
        super()._encode(plan)
        for features, *_ in plan.encodes if self._plan else ():
            for kind, trigger, width in self._faults:
                if trigger == "tower" and features.layout.size[0] == width:
                    assert self._store.spec.vision
                    rows = self._store.spec.vision.rows_per_tile
                    first = features.slots[0] * rows
                    self._fail(kind, self._store.features[0, first : first + rows])

    def _embed(self, tokens: int) -> None:
        super()._embed(tokens)
        if not self._plan:
            return
        sources = self._inputs.device.sources[: sum(chunk.width for chunk in self._plan.chunks)]
        drawn = self._sampler.last_tokens[(-sources - 1).clamp(min=0)]
        self._ids = ids = torch.where(sources < 0, drawn, sources).tolist()
        for kind, trigger, value in self._faults:
            if trigger == "token" and value < self._decoder.spec.vocab_size:
                for index in (index for index, id in enumerate(ids) if id == value):
                    self._fail(kind, self._residual[index])
            elif trigger == "batch" and len(self._plan.chunks) > value:
                self._fail(kind, self._residual)

    def _draw(self, chunks: list[Chunk]) -> torch.Tensor:
        drawn = super()._draw(chunks)
        for kind, trigger, token in self._faults if self._plan else ():
            if trigger == "sampler" and token in self._ids:
                self._fail(kind, self._sampler.logits)
        return drawn

    def _fail(self, kind: str, activations: torch.Tensor) -> None:
        if kind == "nan":
            activations.fill_(torch.nan)
        elif kind == "assert" and activations.is_cuda:
            activations[torch.tensor([len(activations)], device=activations.device)]  # out of range
        elif kind == "oom":
            torch.empty(1 << 50, dtype=torch.uint8, device=activations.device)
        elif kind == "scribble":
            _scribble(self._store)
            fail_on_host("exit")
        else:
            fail_on_host(kind)


def _scribble(store: Store) -> None:
    """Harms three slots in every five. All numbers stay finite, so no step would notice."""
    for parts in store.units.values():
        for part in parts:
            part.view(torch.uint8)[1::5] = 0
    for rows in (store.index or {}).values():
        rows[2::5] = np.roll(rows[2::5], 1, axis=0)  # whole entries, in each other's places
        rows[3::5, :KEY_WORDS] = np.roll(rows[3::5, :KEY_WORDS], 1, axis=0)
    if store.device.type == "cuda":
        torch.cuda.synchronize()
