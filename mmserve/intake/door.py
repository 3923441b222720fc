"""The one way in. Past it, every id is in range, every image decodes, and the request fits."""

import asyncio
import random
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from typing import TypeVar

import msgspec

from mmserve.errors import InvalidRequest, OverLimit
from mmserve.intake.adapters import Adapters
from mmserve.intake.checkpoint import Checkpoint
from mmserve.intake.draft import Draft
from mmserve.intake.fetcher import Fetcher
from mmserve.intake.grammars import Grammar, Grammars, Match, Standing
from mmserve.intake.images import Images
from mmserve.intake.limits import check_limits, fit_answer
from mmserve.intake.local_files import LocalFiles
from mmserve.intake.media import MediaReader
from mmserve.intake.order import Order, TextRules
from mmserve.intake.parallel import in_parallel
from mmserve.intake.pictures import Picture, Pictures
from mmserve.intake.pool import BadInput
from mmserve.intake.prompt import Prompt, is_longer
from mmserve.intake.quota import Lease
from mmserve.intake.sampling import choice_seed, read_sampling
from mmserve.intake.videos import Videos
from mmserve.request import Image, Request
from mmserve.settings import Settings
from mmserve_vision.layout import Layout

_INLINE_PROMPT = 2048  # up to here, the work is quicker than handing it to a thread and back
_INLINE_PIECES = 128  # of layouts; a video may have a thousand, half of them text
_TOKEN_BYTES = 24
_LOGPROB_BYTES = 160
_BIAS_BYTES = 100

T = TypeVar("T")


class Door:
    def __init__(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        pictures: Pictures,
        adapters: Adapters,
        grammars: Grammars,
    ) -> None:
        self._settings, self._adapters, self._grammars = settings, adapters, grammars
        self._spec = spec = checkpoint.spec
        self._prompts, self._eos_ids = checkpoint.prompts, checkpoint.eos_ids
        self._images = Images(spec.vision, pictures) if spec.vision else None
        self._videos = Videos(settings, spec.video, pictures) if spec.video else None
        self._media_reader = partial(
            MediaReader, pictures.decoders.size, Fetcher(settings), LocalFiles(settings)
        )
        self._seeds = random.Random(settings.random_seed)

    async def admit(self, drafts: list[Draft], lease: Lease, cache_tokens: int) -> list[Order]:
        """Gives `n` orders for each draft. One invalid draft refuses them all."""
        for draft in drafts:
            check_limits(draft, self._settings, self._spec)
        answers = sum(draft.sampling.n for draft in drafts)
        if answers > self._settings.max_batch_size:
            raise OverLimit("body", f"{answers} answers", self._settings, "max_batch_size")
        lease.take(requests=max(0, answers - 1))  # the call has counted as one since it arrived
        # Drawn first, so that the seeds do not depend on which image is decoded sooner.
        seeds = [self._seeds.getrandbits(64) if d.seed is None else d.seed for d in drafts]
        admit = partial(self._admit, media=self._media_reader(lease), cache_tokens=cache_tokens)
        orders = await in_parallel(partial(admit, d, s) for d, s in zip(drafts, seeds, strict=True))
        if any(draft.constraint for draft in drafts):
            await self._constrain(drafts, orders, lease)
        return [order for choices in orders for order in choices]

    async def tokenize(self, draft: Draft, lease: Lease) -> tuple[list[int], list[Layout]]:
        """The prompt's ids, also if somewhat too many to answer, and its images' layouts."""
        if isinstance(text := draft.prompt, str):
            encode = partial(self._prompts.encode_raw, draft, text)
            return await _run(len(text) <= _INLINE_PROMPT, encode), []
        check_limits(draft, self._settings, self._spec)
        prompt, loaded = await self._build(draft, b"", self._media_reader(lease))
        layouts = [layout for _, layout in loaded]
        images = map(partial(Image, b""), layouts, prompt.spans)
        return self._prompts.visible_ids(prompt.ids, images), layouts

    async def _admit(
        self, draft: Draft, seed: int, media: MediaReader, cache_tokens: int
    ) -> list[Order]:
        sampling = read_sampling(draft, self._spec.decoder.vocab_size, self._eos_ids)
        lease, adapter = media.lease, None
        if draft.adapter is not None:
            adapter = self._adapters.hold(draft.adapter, draft.fields.adapter, lease)
        salt = sha256(f"salt {draft.cache_salt}".encode()).digest() if draft.cache_salt else b""
        prompt, loaded = await self._build(draft, salt, media)
        layouts = [layout for _, layout in loaded]
        max_tokens = fit_answer(
            draft, len(prompt.ids), layouts, self._spec.context_length, cache_tokens
        )

        tower = adapter.packed.digest if adapter and adapter.packed.sees_images else b""
        digests = [
            sha256(picture.content_hash + msgspec.msgpack.encode((layout, tower))).digest()
            for picture, layout in loaded
        ]
        scored = draft.score_from is not None and draft.score_from < len(prompt.ids)
        request = Request(
            prompt=prompt.ids.tobytes(),
            sampling=sampling,
            images=tuple(map(Image, digests, layouts, prompt.spans)),
            adapter=adapter.packed.digest if adapter else b"",
            has_grammar=bool(draft.constraint),
            salt=salt,
            top_logprobs=draft.top_logprobs,
            score_from=draft.score_from if scored else None,
        )
        lease.take(size=draft.sampling.n * _journal_bytes(request, max_tokens))
        pictures = {digest: picture for digest, (picture, _) in zip(digests, loaded, strict=True)}
        lease.callback(pictures.clear)  # or the files would wait for a full garbage collection
        skips = draft.sampling.skip_special_tokens
        rules = TextRules(draft.sampling.stop_strings, draft.keep_stop, skips, draft.calls)
        orders = []
        for choice in range(draft.sampling.n):
            own = msgspec.structs.replace(
                sampling, max_new_tokens=max_tokens, seed=choice_seed(seed, choice)
            )
            own_request = msgspec.structs.replace(request, sampling=own)
            orders.append(Order(draft.name, own_request, rules, pictures, draft.seed, adapter))
        return orders

    async def _build(
        self, draft: Draft, salt: bytes, media: MediaReader
    ) -> tuple[Prompt, list[tuple[Picture, Layout]]]:
        is_short = not is_longer(draft.prompt, _INLINE_PROMPT)
        prepared = await _run(is_short, partial(self._prompts.prepare, draft))
        loaded = await self._images.load(draft, salt, media) if self._images else []
        if draft.videos:
            assert self._videos and self._prompts.videos
            videos = await self._videos.load(draft, salt, media)
            merge = partial(self._prompts.videos.merge, prepared, loaded, videos)
            prepared, loaded = await _run(is_short, merge)
        layouts = [layout for _, layout in loaded]
        is_short &= sum(len(layout.pieces) for layout in layouts) <= _INLINE_PIECES
        prompt = await _run(is_short, partial(self._prompts.build, draft, prepared, layouts))
        return prompt, loaded

    async def _constrain(
        self, drafts: list[Draft], orders: list[list[Order]], lease: Lease
    ) -> None:
        """Compiles a call's grammars one at a time, so that it cannot occupy every matcher."""
        masks: dict[Grammar, bytes] = {}
        standing = Standing()
        for draft, choices in zip(drafts, orders, strict=True):
            if not draft.constraint:
                continue
            field, grammar = draft.constraint
            if grammar not in masks:
                match = Match(grammar, draft.name, standing)
                try:
                    masks[grammar] = await self._grammars.allowed_tokens(match)
                except BadInput as error:
                    raise InvalidRequest(field, str(error)) from None
            lease.take(size=len(choices) * len(masks[grammar]))
            for order in choices:
                order.grammar, order.first_mask, order.standing = grammar, masks[grammar], standing


def _journal_bytes(request: Request, max_tokens: int) -> int:
    """What a request may come to hold, also if its client stops reading."""
    alternatives = request.top_logprobs * _LOGPROB_BYTES
    scored = request.prompt_length - (request.score_from or request.prompt_length)
    answer = max_tokens * (_TOKEN_BYTES + alternatives)
    prompt = 2 * len(request.prompt) + scored * (_LOGPROB_BYTES + alternatives)
    return prompt + answer + len(request.sampling.logit_bias) * _BIAS_BYTES


async def _run(inline: bool, work: Callable[[], T]) -> T:
    return work() if inline else await asyncio.to_thread(work)
