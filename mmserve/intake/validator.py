"""The one way in. Past it, every id is in range, every image decodes, and the request fits."""

import random
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from itertools import takewhile
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from mmserve.errors import InvalidRequest, OverLimit
from mmserve.grammar.kinds import Grammar
from mmserve.grammar.match import GrammarCost, Match
from mmserve.grammar.matchers import Grammars
from mmserve.intake import journal_bytes
from mmserve.intake.adapters import Adapters
from mmserve.intake.checkpoint import Checkpoint
from mmserve.intake.hints import Predicted, read_prediction, read_text_layers, text_layers
from mmserve.intake.limits import check_limits, check_task, fit_answer
from mmserve.intake.media.cache import MediaCache, MediaFile
from mmserve.intake.media.fetcher import Fetcher
from mmserve.intake.media.images import Images
from mmserve.intake.media.local_files import LocalFiles
from mmserve.intake.media.reader import MediaReader
from mmserve.intake.media.videos import Videos
from mmserve.intake.parallel import in_parallel
from mmserve.intake.prepared_request import PreparedRequest
from mmserve.intake.prompt import Prompt, is_longer
from mmserve.intake.quota import Lease
from mmserve.intake.raw_request import RawRequest
from mmserve.intake.sampling import check_thought_can_end, fit_to_model, for_choice, within_allowed
from mmserve.intake.text_rules import fit_rules
from mmserve.intake.threads import Threads
from mmserve.ipc.pool import BadInput, Owner
from mmserve.request import Hint, Image, Request
from mmserve.settings import Settings
from mmserve.text.conversation import Chat
from mmserve.text.output import TextRules
from mmserve_vision.layout import Layout

_INLINE_PROMPT = 2048  # up to here, the work is quicker than handing it to a thread and back
_INLINE_PIECES = 128  # of layouts; a video may have a thousand, half of them text
_CHARACTER_SECONDS, _PIECE_SECONDS = 1e-6, 2e-5
_LENGTHS = [_INLINE_PROMPT * 4**power for power in range(6)]

T = TypeVar("T")


class Validator:
    def __init__(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        cache: MediaCache,
        adapters: Adapters,
        grammars: Grammars,
    ) -> None:
        self._settings, self._adapters, self._grammars = settings, adapters, grammars
        self._checkpoint = checkpoint
        self._spec = spec = checkpoint.spec
        self._prompts, self._eos_ids = checkpoint.prompts, checkpoint.eos_ids
        self._images = Images(spec.vision, cache) if spec.vision else None
        self._videos = Videos(settings, spec.video, cache) if spec.video else None
        threads, self._decoders = Threads(), cache.decoders.size
        self._media_reader = partial(
            MediaReader, threads, Fetcher(settings), LocalFiles(settings, threads)
        )
        self._seeds = random.Random(settings.random_seed)

    async def admit(
        self, raws: list[RawRequest], lease: Lease, cache_tokens: int
    ) -> list[PreparedRequest]:
        """Gives a request for each choice of each prompt. One invalid prompt refuses them all."""
        for raw in raws:
            check_task(raw.task, self._settings, self._spec)
            check_limits(raw, self._settings, self._spec)
        answers = sum(raw.choices for raw in raws)
        if answers > self._settings.max_batch_size:
            raise OverLimit("body", f"{answers} answers", self._settings, "max_batch_size")
        lease.take(requests=max(0, answers - 1))  # the call has counted as one since it arrived
        # Drawn first, so that the seeds do not depend on which image is decoded sooner.
        seeds = [self._seeds.getrandbits(64) if raw.seed is None else raw.seed for raw in raws]
        media = self._media_reader(lease)
        predicted = await self._predicted(raws[0].prediction, media)
        admit = partial(self._admit, media=media, cache_tokens=cache_tokens, predicted=predicted)
        jobs = (partial(admit, *pair) for pair in zip(raws, seeds, strict=True))
        rows = await in_parallel(jobs, self._decoders)
        if any(raw.constraint for raw in raws):
            await self._constrain(raws, rows, lease)
        return [prepared for choices in rows for prepared in choices]

    async def tokenize(self, raw: RawRequest, lease: Lease) -> tuple[list[int], list[Layout]]:
        """The prompt's ids, also if somewhat too many to answer, and its images' layouts."""
        if isinstance(text := raw.prompt, str):
            encode = partial(self._prompts.encode_raw, raw, text)
            return await _run(self._media_reader(lease), _seconds(text), encode), []
        check_limits(raw, self._settings, self._spec)
        prompt, loaded, _ = await self._build(
            raw, lease.origin.salt(None), self._media_reader(lease)
        )
        layouts = [layout for _, layout in loaded]
        images = map(partial(Image, b""), layouts, prompt.spans)
        return self._prompts.visible_ids(prompt.ids, images), layouts

    async def _admit(
        self,
        raw: RawRequest,
        seed: int,
        media: MediaReader,
        cache_tokens: int,
        predicted: Predicted,
    ) -> list[PreparedRequest]:
        sampling = fit_to_model(raw, self._spec, self._eos_ids)
        lease, adapter = media.lease, None
        if raw.adapter is not None:
            adapter = self._adapters.hold(raw.adapter, raw.fields.adapter, lease)
        salt = lease.origin.salt(raw.cache_salt)
        prompt, loaded, rules = await self._build(raw, salt, media)
        check_thought_can_end(raw, rules.thought)
        layouts = [layout for _, layout in loaded]
        max_tokens = fit_answer(raw, len(prompt.ids), layouts, self._spec, cache_tokens)

        tower = adapter.packed.digest if adapter and adapter.packed.sees_images else b""
        digests = [
            sha256(file.content_hash + msgspec.msgpack.encode((layout, tower))).digest()
            for file, layout in loaded
        ]
        scored = raw.score_from is not None and raw.score_from < len(prompt.ids)
        request = Request(
            prompt=prompt.ids.tobytes(),
            sampling=sampling,
            images=tuple(map(Image, digests, layouts, prompt.spans)),
            adapter=adapter.packed.digest if adapter else b"",
            awaits_masks=bool(
                raw.constraint or (rules.thought and rules.thought.budget is not None)
            ),
            salt=salt,
            top_logprobs=raw.top_logprobs,
            score_from=raw.score_from if scored else None,
            hint=predicted.hint or await self._text_hint(loaded, max_tokens, media),
        )
        size = journal_bytes.at_start(request, max_tokens, self._spec) + len(predicted.spelt)
        lease.take(size=raw.choices * size)
        files = {digest: file for digest, (file, _) in zip(digests, loaded, strict=True)}
        choices = []
        for choice in range(raw.choices):
            own = replace(request, sampling=for_choice(sampling, max_tokens, seed, choice))
            choices.append(
                PreparedRequest(raw.name, own, rules, files, raw.seed, adapter, predicted.spelt)
            )
        return choices

    async def _predicted(self, text: str, media: MediaReader) -> Predicted:
        if not text:
            return Predicted()
        return await _run(media, _seconds(text), partial(read_prediction, text, self._checkpoint))

    async def _text_hint(
        self, loaded: list[tuple[MediaFile, Layout]], max_tokens: int, media: MediaReader
    ) -> Hint | None:
        if not (text := text_layers((file for file, _ in loaded), max_tokens)):
            return None
        return await _run(media, _seconds(text), partial(read_text_layers, text, self._checkpoint))

    async def _build(
        self, raw: RawRequest, salt: bytes, media: MediaReader
    ) -> tuple[Prompt, list[tuple[MediaFile, Layout]], TextRules]:
        seconds = _seconds(raw.prompt)
        marked = await _run(media, seconds, partial(self._prompts.prepare, raw))
        pages = await self._images.load(raw, salt, media) if self._images else []
        loaded = [page for image in pages for page in image]
        if pages:
            counts = [len(image) for image in pages]
            marked = await _run(
                media, seconds, partial(self._prompts.with_pages, raw, marked, counts)
            )
        rules, marked = fit_rules(raw, marked, self._checkpoint)
        if raw.videos:
            assert self._videos and self._prompts.videos
            videos = await self._videos.load(raw, salt, media)
            merge = partial(self._prompts.videos.merge, marked, loaded, videos)
            marked, loaded = await _run(media, seconds, merge)
        layouts = [layout for _, layout in loaded]
        if (pieces := sum(len(layout.pieces) for layout in layouts)) > _INLINE_PIECES:
            seconds += pieces * _PIECE_SECONDS
        prompt = await _run(media, seconds, partial(self._prompts.build, raw, marked, layouts))
        return prompt, loaded, rules

    async def _constrain(
        self, raws: list[RawRequest], rows: list[list[PreparedRequest]], lease: Lease
    ) -> None:
        """Compiles a call's grammars one at a time, so that a slow one warns of the rest."""
        masks: dict[Grammar, bytes] = {}
        checked: set[Grammar] = set()
        grammar_cost = GrammarCost()
        for raw, choices in zip(raws, rows, strict=True):
            if not raw.constraint:
                continue
            field, grammar = raw.constraint
            if grammar not in masks:
                match = Match(grammar, Owner(raw.name, lease.origin.share), grammar_cost)
                try:
                    masks[grammar] = await self._grammars.allowed_tokens(match)
                except BadInput as error:
                    raise InvalidRequest(field, str(error)) from None
                if match.needs_check:
                    checked.add(grammar)
            lease.take(size=len(choices) * len(masks[grammar]))
            sampling = choices[0].request.sampling
            first_mask = within_allowed(masks[grammar], sampling, raw.fields.sampling_prefix)
            for prepared in choices:
                prepared.grammar, prepared.first_mask = grammar, first_mask
                prepared.grammar_cost, prepared.needs_check = grammar_cost, grammar in checked
                if prepared.text_rules.calls == "after text":
                    prepared.call_opening = self._checkpoint.call_opening


def _seconds(prompt: str | list[int] | Chat) -> float:
    """Roughly what it takes to render or tokenise the prompt, or 0 for a short one."""
    exceeded = takewhile(partial(is_longer, prompt), _LENGTHS)
    return 2 * max(exceeded, default=0) * _CHARACTER_SECONDS


async def _run(media: MediaReader, seconds: float, work: Callable[[], T]) -> T:
    return await media.in_thread(seconds, work) if seconds else work()
