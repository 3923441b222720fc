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
from mmserve.intake.draft import Draft, ImageInput
from mmserve.intake.fetcher import Fetcher
from mmserve.intake.grammars import Grammar, Grammars, Match, Standing
from mmserve.intake.local_files import LocalFiles
from mmserve.intake.media import MediaReader
from mmserve.intake.order import Order, TextRules
from mmserve.intake.parallel import in_parallel
from mmserve.intake.pictures import Picture, Pictures
from mmserve.intake.pool import BadInput
from mmserve.intake.prompt import Prompt, PromptBuilder, is_longer, out_of_range
from mmserve.intake.quota import Lease
from mmserve.intake.videos import Videos
from mmserve.models.spec import ModelSpec
from mmserve.request import Image, Request, Sampling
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
        spec: ModelSpec,
        prompts: PromptBuilder,
        pictures: Pictures,
        adapters: Adapters,
        grammars: Grammars,
        eos_ids: frozenset[int],
    ) -> None:
        self._settings, self._spec, self._eos_ids = settings, spec, eos_ids
        self._prompts, self._pictures, self._adapters = prompts, pictures, adapters
        self._fetcher, self._local_files = Fetcher(settings), LocalFiles(settings)
        self._grammars = grammars
        self._videos = Videos(settings, spec.video, pictures) if spec.video else None
        self._seeds = random.Random(settings.random_seed)

    async def admit(self, drafts: list[Draft], lease: Lease, cache_tokens: int) -> list[Order]:
        """Gives `n` orders for each draft. One invalid draft refuses them all."""
        for draft in drafts:
            self._check_limits(draft)
        answers = sum(draft.sampling.n for draft in drafts)
        if answers > self._settings.max_batch_size:
            raise OverLimit("body", f"{answers} answers", self._settings, "max_batch_size")
        lease.take(requests=max(0, answers - 1))  # the call has counted as one since it arrived
        # Drawn first, so that the seeds do not depend on which image is decoded sooner.
        seeds = [self._seeds.getrandbits(64) if d.seed is None else d.seed for d in drafts]
        media = self._media(lease)
        admit = partial(self._admit, lease=lease, media=media, cache_tokens=cache_tokens)
        orders = await in_parallel(partial(admit, d, s) for d, s in zip(drafts, seeds, strict=True))
        masks: dict[Grammar, bytes] = {}
        standing = Standing()
        for draft, choices in zip(drafts, orders, strict=True):
            await self._constrain(draft, choices, masks, standing, lease)
        return [order for choices in orders for order in choices]

    async def tokenize(self, draft: Draft, lease: Lease) -> tuple[list[int], list[Layout]]:
        """The prompt's ids, also if somewhat too many to answer, and its images' layouts."""
        if isinstance(text := draft.prompt, str):
            encode = partial(self._prompts.encode_raw, draft, text)
            return await _run(len(text) <= _INLINE_PROMPT, encode), []
        self._check_limits(draft)
        prompt, loaded = await self._build(draft, b"", lease, self._media(lease))
        layouts = [layout for _, layout in loaded]
        images = map(partial(Image, b""), layouts, prompt.spans)
        return self._prompts.visible_ids(prompt.ids, images), layouts

    async def _constrain(
        self,
        draft: Draft,
        orders: list[Order],
        masks: dict[Grammar, bytes],
        standing: Standing,
        lease: Lease,
    ) -> None:
        """Compiles a call's grammars one at a time, so that it cannot occupy every matcher."""
        if not draft.constraint:
            return
        field, grammar = draft.constraint
        if len(grammar.text) > self._settings.max_grammar_bytes:
            raise OverLimit(
                field, f"{len(grammar.text)} bytes", self._settings, "max_grammar_bytes"
            )
        if draft.sampling.ignore_eos or draft.min_tokens:
            option = f"ignore_eos or {draft.fields.min_tokens}"
            raise InvalidRequest(
                field, f"decides where the answer ends, so it cannot have {option}"
            )
        if grammar not in masks:
            match = Match(grammar, draft.name, standing)
            try:
                masks[grammar] = await self._grammars.allowed_tokens(match)
            except BadInput as error:
                raise InvalidRequest(field, str(error)) from None
        lease.take(size=len(orders) * len(masks[grammar]))
        for order in orders:
            order.grammar, order.first_mask, order.standing = grammar, masks[grammar], standing

    async def _admit(
        self, draft: Draft, seed: int, lease: Lease, media: MediaReader, cache_tokens: int
    ) -> list[Order]:
        sampling = self._read_sampling(draft)
        adapter = None
        if draft.adapter is not None:
            adapter = self._adapters.hold(draft.adapter, draft.fields.adapter, lease)
        salt = sha256(f"salt {draft.cache_salt}".encode()).digest() if draft.cache_salt else b""
        prompt, loaded = await self._build(draft, salt, lease, media)
        layouts = [layout for _, layout in loaded]
        max_tokens = self._fit(draft, prompt, layouts, cache_tokens)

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
        rules = TextRules(_stops(draft), draft.keep_stop, skips, draft.calls)
        orders = []
        for choice in range(draft.sampling.n):
            own = msgspec.structs.replace(
                sampling, max_new_tokens=max_tokens, seed=_choice_seed(seed, choice)
            )
            own_request = msgspec.structs.replace(request, sampling=own)
            orders.append(Order(draft.name, own_request, rules, pictures, draft.seed, adapter))
        return orders

    async def _build(
        self, draft: Draft, salt: bytes, lease: Lease, media: MediaReader
    ) -> tuple[Prompt, list[tuple[Picture, Layout]]]:
        is_short = not is_longer(draft.prompt, _INLINE_PROMPT)
        prepared = await _run(is_short, partial(self._prompts.prepare, draft))
        loaded = await in_parallel(
            partial(self._load, image, draft, salt, lease, media) for image in draft.images
        )
        if draft.videos:
            assert self._videos and self._prompts.videos
            videos = await self._videos.load(draft, salt, lease, media)
            merge = partial(self._prompts.videos.merge, prepared, loaded, videos)
            prepared, loaded = await _run(is_short, merge)
        layouts = [layout for _, layout in loaded]
        is_short &= sum(len(layout.pieces) for layout in layouts) <= _INLINE_PIECES
        prompt = await _run(is_short, partial(self._prompts.build, draft, prepared, layouts))
        return prompt, loaded

    def _media(self, lease: Lease) -> MediaReader:
        return MediaReader(self._pictures.decoders.size, self._fetcher, self._local_files, lease)

    def _check_limits(self, draft: Draft) -> None:
        settings, prefix, stops = self._settings, draft.fields.sampling_prefix, _stops(draft)
        if draft.images and not self._spec.vision:
            raise InvalidRequest(draft.images[0].field, f"{settings.model_name} takes no images")

        def check(field: str, count: int, unit: str, option: str) -> None:
            if count > getattr(settings, option):
                raise OverLimit(field, f"{count} {unit}", settings, option)

        check(draft.fields.images, len(draft.images), "images", "max_images_per_request")
        if draft.videos:
            check(draft.fields.videos, len(draft.videos), "videos", "max_videos_per_request")
            if not self._videos:
                field = draft.videos[0].field
                raise InvalidRequest(field, f"{settings.model_name} takes no videos")
        check(f"{prefix}n", draft.sampling.n, "choices", "max_choices")
        check(f"{prefix}stop", len(stops), "stop strings", "max_stop_strings")
        check(f"{prefix}stop", max(map(len, stops), default=0), "characters", "max_stop_length")
        if "" in stops:
            raise InvalidRequest(f"{prefix}stop", "a stop string must not be empty")

    def _read_sampling(self, draft: Draft) -> Sampling:
        fields, prefix = draft.sampling, draft.fields.sampling_prefix
        biases = {
            self._token_id(f"{prefix}logit_bias", key): bias
            for key, bias in fields.logit_bias.items()
        }
        stop_ids = {self._token_id(f"{prefix}stop_token_ids", id) for id in fields.stop_token_ids}
        return Sampling(
            max_new_tokens=0,
            min_new_tokens=draft.min_tokens,
            temperature=fields.temperature,
            top_k=fields.top_k if 0 < fields.top_k < self._spec.decoder.vocab_size else 0,
            top_p=fields.top_p,
            min_p=fields.min_p,
            repetition_penalty=fields.repetition_penalty,
            frequency_penalty=fields.frequency_penalty,
            presence_penalty=fields.presence_penalty,
            logit_bias=biases,
            stop_token_ids=frozenset(stop_ids if fields.ignore_eos else stop_ids | self._eos_ids),
        )

    def _token_id(self, field: str, written: int | str) -> int:
        try:
            id = int(written)
        except ValueError:
            raise InvalidRequest(
                field, f"the key {str(written)[:40]!r} is not a token id"
            ) from None
        if not 0 <= id < self._spec.decoder.vocab_size:
            raise InvalidRequest(field, out_of_range(id, self._spec.decoder.vocab_size))
        return id

    async def _load(
        self, image: ImageInput, draft: Draft, salt: bytes, lease: Lease, media: MediaReader
    ) -> tuple[Picture, Layout]:
        assert self._spec.vision
        content_hash, data = await media.read(image)
        # Salted from here on: even a skipped decoding would tell that someone sent this image.
        picture = self._pictures.hold(content_hash + salt, data)
        lease.callback(self._pictures.release, picture)
        try:
            async with media.decoding:
                size = await self._pictures.measure(picture, draft.name)
            sizing = draft.processing.sizing if draft.processing else None
            detail = self._spec.vision.detail_among(len(draft.images), image.detail)
            return picture, self._spec.vision.layout(size, detail, sizing)
        except (BadInput, ValueError) as error:
            error.__traceback__ = None  # it is in a cycle with the decoder's job, and holds images
            raise InvalidRequest(image.field, str(error)) from None

    def _fit(self, draft: Draft, prompt: Prompt, layouts: list[Layout], cache_tokens: int) -> int:
        """The most tokens to generate. Nothing is ever cut to fit."""
        limit, source = self._spec.context_length, "the context holds {} (--context-length)"
        if cache_tokens < limit:
            limit, source = cache_tokens, "the KV cache holds {} (--max-total-tokens)"
        length, image_tokens = len(prompt.ids), sum(layout.tokens for layout in layouts)
        room, max_tokens = limit - length, draft.max_tokens
        if max_tokens is None:
            max_tokens = max(1, min(room, draft.default_max_tokens or room), draft.min_tokens)
        if max_tokens > room:
            raise InvalidRequest(
                draft.fields.max_tokens if room > 0 else draft.fields.prompt,
                f"the prompt has {length} tokens ({length - image_tokens} of text and "
                f"{image_tokens} of images) and the answer needs {max_tokens}, but "
                + source.format(limit),
            )
        if draft.min_tokens > max_tokens:
            raise InvalidRequest(
                draft.fields.min_tokens, f"is more than {draft.fields.max_tokens}, {max_tokens}"
            )
        return max_tokens


def _stops(draft: Draft) -> tuple[str, ...]:
    stop = draft.sampling.stop
    return (stop,) if isinstance(stop, str) else tuple(stop)


def _choice_seed(seed: int, choice: int) -> int:
    return int.from_bytes(sha256(f"{seed} {choice}".encode()).digest()[:8])


def _journal_bytes(request: Request, max_tokens: int) -> int:
    """What a request may come to hold, also if its client stops reading."""
    alternatives = request.top_logprobs * _LOGPROB_BYTES
    scored = request.prompt_length - (request.score_from or request.prompt_length)
    answer = max_tokens * (_TOKEN_BYTES + alternatives)
    prompt = 2 * len(request.prompt) + scored * (_LOGPROB_BYTES + alternatives)
    return prompt + answer + len(request.sampling.logit_bias) * _BIAS_BYTES


async def _run(inline: bool, work: Callable[[], T]) -> T:
    return work() if inline else await asyncio.to_thread(work)
