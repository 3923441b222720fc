"""Drafts from the checkpoint's head for multi-token prediction.

Every step ends by storing the head's keys and values for its tokens, in the step's own pages, and
by keeping each row's last hidden state. A step with drafts from the head begins with a pass of it
for each draft, which writes that draft among the step's inputs.

A page's last entry also depends on the token after it. So after a prefix hit that one entry may be
another continuation's, which can cost only acceptance.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from msgspec.structs import astuple
from torch import Tensor

from mmserve.engine.drafts import MAX_MTP_DRAFTS
from mmserve.engine.plan import REJECTED, Chunk
from mmserve.runner.buckets import Buckets
from mmserve.runner.entries import NO_SLOT
from mmserve.runner.graphs import Graphs, Stage
from mmserve.runner.inputs import Inputs
from mmserve.runner.sampler import Sampler
from mmserve.runner.store import Store
from mmserve_kernels.attention.paged import AttentionBatch
from mmserve_kernels.drafts.stream import STREAM_WORDS, Stream
from mmserve_kernels.embedding import embed
from mmserve_kernels.matmul.thin import THIN_SHAPES
from mmserve_kernels.rope import Places
from mmserve_kernels.rotary import Rotary, rotations
from mmserve_kernels.sampling.row import DEPTH_WORD, ROW_WORD


class MtpDrafter:
    def __init__(
        self,
        store: Store,
        inputs: Inputs,
        buckets: Buckets,
        graphs: Graphs,
        hidden: Tensor,
        sampler: Sampler,
    ) -> None:
        """`hidden` is where the decoder leaves a step's hidden states."""
        decoder = store.model.decoder
        assert decoder.mtp and store.mtp_cache
        self._decoder, self._head, self._cache = decoder, decoder.mtp, store.mtp_cache
        self._inputs, self._buckets, self._graphs = inputs, buckets, graphs
        self._sections, self._step = inputs.device, inputs.to_place()
        self._hidden, self._logits, self._drawn = hidden, sampler.logits, sampler.drawn
        self._features, self._last_tokens = store.features, sampler.last_tokens
        self._rotary = Rotary(*astuple(decoder.spec.page_groups["full"].rope))
        self._kept = hidden.new_zeros(len(self._last_tokens), hidden.shape[1])
        """By row: the hidden state from which its newest token was drawn."""
        self._fed_back = hidden.new_zeros(len(self._logits), hidden.shape[1])

    def stages(self) -> Iterator[tuple[Stage, int | tuple[int, int]]]:
        shapes = self._buckets.shapes + self._buckets.draft_shapes
        for tokens in sorted({shape.tokens for shape in shapes}, reverse=True):
            yield self._remember_stage, tokens
        for streams in reversed(self._buckets.rows):
            yield from ((self._draft_stage, (streams, depth)) for depth in range(MAX_MTP_DRAFTS))

    def warm_up(self) -> None:
        most = self._inputs.largest.tokens
        for tokens in most, *THIN_SHAPES, 1:
            self._remember_stage(min(tokens, most))
        for streams in reversed(self._buckets.rows):  # experts' kernels have variants by size
            self._draft_stage((streams, 0))

    def draft(self, chunks: list[Chunk]) -> None:
        """Once the step's streams have been placed."""
        for depth in range(max(chunk.drafts * chunk.uses_mtp for chunk in chunks)):
            streams = self._buckets.fit_rows(self._inputs.streams)
            self._graphs.run(self._draft_stage, (streams, depth))

    def remember(self, tokens: int) -> None:
        """Once the step's drafts have been accepted or rejected."""
        self._graphs.run(self._remember_stage, tokens)

    def _remember_stage(self, tokens: int) -> None:
        step, hidden, drawn = self._step, self._hidden[:tokens], self._drawn[:tokens, 0]
        embedded = self._embed(self._sections.next_sources[:tokens], drawn.clamp(min=0))
        places = self._places(step.positions[:tokens], step.slots[0][:tokens])
        self._head.remember(hidden, embedded, places, self._cache)

        draws = step.sampling[: len(drawn)]
        holds = drawn != REJECTED
        is_last = holds & ~(holds & (draws[:, DEPTH_WORD] > 0)).roll(-1)
        rows = draws[:, ROW_WORD].long() * is_last  # the others go to the scratch row
        self._kept.index_copy_(0, rows, hidden[self._sections.last_tokens[: len(drawn)]])

    def _draft_stage(self, size: tuple[int, int]) -> None:
        """Runs the position before each stream's token at this depth, and drafts the one after."""
        (count, depth), step, live = size, self._step, self._sections.stream_count
        words = self._sections.streams.view(-1, STREAM_WORDS)[:count]
        streams = dict(zip(Stream._fields, words.unbind(1), strict=True))
        order = torch.arange(count, dtype=torch.int32, device=words.device)
        drafts = (order < live) & (streams["guess_length"] == 1) & (streams["width"] > depth + 1)
        tokens = (streams["token"] + depth) * drafts
        if depth:
            hidden = self._fed_back[:count]
            slots = step.slots[0][tokens - 1].masked_fill_(~drafts, NO_SLOT)
        else:  # the last step stored this position, perhaps in a page that is shared by now
            hidden, slots = self._kept[streams["row"]], torch.full_like(order, NO_SLOT)
        _, queries, length, pages = step.decodes[0][streams["attention_entry"]].unbind(1)
        length = length - queries + depth * drafts.int()
        decodes = torch.stack([order, torch.ones_like(order), length, pages], dim=1)
        entries = AttentionBatch(decodes, decodes[:0], F.pad(live, (0, 1)), step.heap)
        places = self._places(step.positions[tokens] - 1, slots)
        embedded = self._embed(step.sources[tokens], self._last_tokens)
        hidden = self._head(hidden, embedded, drafts, places, entries, self._cache)
        self._fed_back[:count] = hidden
        guessed = self._decoder.likeliest(hidden, self._logits[:count])
        # Its place holds the 0 that the guess repeats, and other streams add nothing.
        step.sources.index_add_(0, tokens + 1, guessed.int() * drafts)

    def _embed(self, sources: Tensor, sampled: Tensor) -> Tensor:
        table = self._decoder.embedding
        out = table.new_empty(len(sources), table.shape[1])
        embed(sources, table, self._features[0], sampled, out)
        return out

    def _places(self, positions: Tensor, slots: Tensor) -> Places:
        return Places(rotations(self._rotary, positions), slots)
