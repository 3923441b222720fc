"""Runs a plan on the device: towers, embedding, decoder, then logits and sampling.

Nothing here waits for the device. A drawn token stays there for the next step.
"""

import errno
import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import torch

from mmserve.engine.plan import NOT_FINITE, Chunk, Plan
from mmserve.engine.sequence import Sequence
from mmserve.models.layers.forward_batch import ForwardBatch, Rows
from mmserve.models.quantization.layers import quantized_projections
from mmserve.models.spec import EMBEDDING
from mmserve.runner.adapter_pool import AdapterPool
from mmserve.runner.buckets import Buckets, Shape
from mmserve.runner.canary import canary_plan
from mmserve.runner.encoders.encoder import make_encoder
from mmserve.runner.graphs import Graphs
from mmserve.runner.inputs import Inputs
from mmserve.runner.mtp import MtpDrafter
from mmserve.runner.outcome import PendingOutcome
from mmserve.runner.parking import Parking
from mmserve.runner.rows import RowStates
from mmserve.runner.sampler import Sampler
from mmserve.runner.stopwatch import Stopwatch
from mmserve.runner.store import Store
from mmserve.runner.verifier import Verifier
from mmserve_kernels.attention.paged import QUERY_TILE
from mmserve_kernels.embedding import embed
from mmserve_kernels.fallback import trial, uses_twins
from mmserve_kernels.matmul.thin import THIN_SHAPES

log = logging.getLogger(__name__)


class ModelRunner:
    def __init__(self, store: Store) -> None:
        self._store, self._decoder, self._device = store, store.model.decoder, store.device
        plan, spec, device = store.plan, store.spec.decoder, store.device
        sizes, pads = (plan.rows, plan.most_tokens, plan.tower_tiles), device.type == "cuda"
        self._buckets = Buckets(*sizes, pads, store.spec.is_fp8, bool(plan.draft_tokens))
        self._graphs = Graphs()
        states = RowStates()
        self._inputs = Inputs(store, self._buckets, states)
        self.adapters = AdapterPool(store) if store.spec.adapter_slots else None
        self._encoder = make_encoder(store, self._buckets, self._graphs, self.adapters)

        self._rows = self._decoder.empty_rows(self._inputs.largest.tokens)
        self._residual = self._rows.residual
        self._parking = Parking(self._rows, self._decoder.empty_rows(plan.rows + 1))
        self._outcome = PendingOutcome(device)
        parts = store, self._inputs, self._buckets, self._graphs
        self._sampler = sampler = Sampler(*parts, states, self._residual, self._rows_at)
        self._verifier = Verifier(store, self._inputs, sampler)
        self._mtp = MtpDrafter(*parts, self._residual, sampler) if spec.has_mtp else None
        self._shape = Shape(0, 0, 0)  # of the last step
        self._has_window = bool(spec.window)

    def launch(self, plan: Plan) -> PendingOutcome:
        with self._failures():
            self._outcome = PendingOutcome(self._device)
            self._launch(plan)
        return self._outcome

    def prepare_draws(self, chunks: list[Chunk]) -> None:
        self._inputs.prepare_draws(chunks)

    def draw(self, plan: Plan, late: Collection[Sequence]) -> None:
        chunks = [chunk for chunk in plan.chunks if chunk.width]
        with self._failures():
            self._inputs.upload_draws(chunks)
            if late:
                self._parking.park(chunks, late)
            self._conclude(chunks)

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, OSError) as error:
            if _is_out_of_memory(error):
                raise MemoryError("out of memory") from error
            raise

    def recover(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()  # raises from now on, if a kernel has faulted
            torch.cuda.empty_cache()

    def run_canary(self, with_image: bool) -> None:
        plan = canary_plan(self._store.spec, with_image)
        if NOT_FINITE in self.launch(plan).wait().tokens:
            raise RuntimeError("the model's logits are not finite even for a built-in prompt")

    def take_over(self) -> None:
        if self._encoder:
            self._encoder.take_over()

    # Start-up. None of it writes memory that a request uses, since another worker may be serving.

    def warm_up(self, with_graphs: bool) -> None:
        """Compiles and launches every kernel, and takes the memory of the largest step."""
        if self._store.plan.narrows_weights:
            self._decoder.narrow()
        if self._device.type != "cuda":
            return
        buckets, graphs = self._buckets, self._graphs
        with trial(self._device):
            self._launch_every_variant()
        torch.cuda.synchronize()
        if with_graphs and not uses_twins():
            # Large ones first, so that the rest fit in the memory that they share.
            graphs.pending += [(self._decoder_stage, shape) for shape in reversed(buckets.shapes)]
            for stage in self._decoder_stage, self._verifier.accept_stage:
                graphs.pending += [(stage, shape) for shape in reversed(buckets.draft_shapes)]
            graphs.pending += [(self._sampler.stage, (0, n)) for n in reversed(buckets.rows)]
            if self._encoder:
                graphs.pending += self._encoder.graph_stages()
            if self._mtp:
                graphs.pending += self._mtp.stages()

    def _launch_every_variant(self) -> None:
        inputs, buckets, sampler = self._inputs, self._buckets, self._sampler
        inputs.upload_padding()
        self._embed(inputs.largest.tokens)
        self._decoder_stage(
            inputs.largest._replace(query_tiles=inputs.largest.tokens // QUERY_TILE + 1)
        )
        for rows in THIN_SHAPES:
            self._decoder_stage(buckets.fit_shape(Shape(min(rows, buckets.max_tokens), 1, 0)))
            sampler.stage((0, min(rows, buckets.rows[-1])))
        self._decoder_stage(buckets.shapes[0])
        for shape in buckets.draft_shapes[:1]:
            self._verifier.place(1)
            self._decoder_stage(shape)
            self._verifier.accept_stage(shape)
        sampler.stage((0, buckets.rows[-1]))
        sampler.stage((0, 1))
        if not sampler.pooler:  # a prompt may be scored in larger slices than any step draws
            sampler.logits_of(sampler.last_tokens.new_zeros(len(sampler.logits)))
        if self._mtp:
            self._mtp.warm_up()
        for projection in quantized_projections(self._decoder):
            projection.warm_up(self._residual)
        self._decoder.warm_up_experts()
        if self._encoder:
            self._encoder.warm_up()

    @property
    def graphs_to_capture(self) -> int:
        return len(self._graphs.pending)

    def capture_graph(self) -> None:
        self._inputs.upload_padding()
        try:
            self._graphs.capture_next()
        except RuntimeError as error:
            self.recover()
            log.warning("A CUDA graph could not be captured, so that size runs slower: %s", error)

    # A step

    def _launch(self, plan: Plan) -> None:
        if self.adapters:
            self.adapters.prepare(plan)
        if plan.encodes:
            with Stopwatch(self._device) as self._outcome.tower:
                self._encode(plan)
        if chunks := [chunk for chunk in plan.chunks if chunk.width]:
            self._shape = shape = self._inputs.upload(chunks, with_draws=not plan.defers_draws)
            if self._inputs.streams:
                self._verifier.place(self._inputs.streams)
                if self._mtp:
                    self._mtp.draft(chunks)
            if any(chunk.end > chunk.start for chunk in chunks):
                self._embed(shape.tokens)
                self._graphs.run(self._decoder_stage, shape)
            self._parking.restore(chunks)
        if plan.defers_draws:
            self._outcome.mark()
        else:
            self._conclude(chunks)

    def _conclude(self, chunks: list[Chunk]) -> None:
        drawn = self._draw(chunks)
        self._agree_on(drawn)
        if len(drawn) > len(chunks):
            self._graphs.run(self._verifier.accept_stage, self._shape)
        if self._mtp and chunks:
            self._mtp.remember(self._shape.tokens)
        self._outcome.finish(drawn)

    def _draw(self, chunks: list[Chunk]) -> torch.Tensor:
        return self._sampler.draw(chunks, self._outcome)

    def _agree_on(self, drawn: torch.Tensor) -> None:
        """With the other ranks, of which there are none here."""

    def _encode(self, plan: Plan) -> None:
        if self._encoder:
            self._encoder.encode(plan.encodes)

    def _embed(self, tokens: int) -> None:
        sources, out = self._inputs.device.sources[:tokens], self._residual[:tokens]
        table, scale = self._decoder.embedding, self._decoder.spec.embedding_scale
        slots = self._inputs.device.adapter_slots[:tokens]
        own = self.adapters.matrices(EMBEDDING, slots) if self.adapters else None
        embed(sources, table, self._store.features[0], self._sampler.last_tokens, out, scale, own)

    def _decoder_stage(self, shape: Shape) -> None:
        sections, n = self._inputs.device, shape.tokens
        rows = self._some_rows(lambda each: each[:n])._replace(slots=sections.pages[0].slots[:n])
        batch = ForwardBatch(
            rows,
            self._inputs.pages(shape),
            self._inputs.states(shape),
            sections.sources[:n],
            self._sampler.last_tokens,
            self._store.features[1:],
            self._verifier.held,
        )
        self._decoder(batch, self._store.caches)
        if self._has_window and shape.query_tiles:
            _fail_with_any_row(rows, sections.last_tokens)

    def _some_rows(self, choose: Callable[[torch.Tensor], torch.Tensor]) -> Rows:
        rows, slots = self._rows, self._inputs.device.adapter_slots
        return Rows(
            choose(rows.residual),
            choose(rows.mixed),
            None if rows.embeddings is None else choose(rows.embeddings),
            self.adapters.of_rows(choose(slots)) if self.adapters else None,
        )

    def _rows_at(self, tokens: torch.Tensor) -> Rows:
        return self._some_rows(lambda each: each.index_select(0, tokens))


def _fail_with_any_row(rows: Rows, last_tokens: torch.Tensor) -> None:
    """The sampler checks only a chunk's last token, which sees no further back than its window."""
    totals = rows.residual.sum(1, dtype=torch.float32) + rows.mixed.sum(1, dtype=torch.float32)
    so_far = totals.isfinite().logical_not_().cumsum(0).index_select(0, last_tokens)
    has_failed = so_far.diff(prepend=so_far.new_zeros(1)) > 0
    poison = torch.where(has_failed, torch.nan, 0.0).to(rows.residual.dtype)
    rows.residual[:, 0].index_add_(0, last_tokens, poison)


def _is_out_of_memory(error: Exception) -> bool:
    signs = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    return getattr(error, "errno", None) == errno.ENOMEM or any(s in str(error) for s in signs)
