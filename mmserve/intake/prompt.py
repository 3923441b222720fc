"""Builds a prompt's ids, with a span in the place of each image's feature rows."""

import logging
from array import array
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain
from typing import NamedTuple, NoReturn

from mmserve.errors import ContextOverflow, InvalidRequest
from mmserve.intake.raw_request import RawRequest
from mmserve.intake.video_markers import VideoMarkers
from mmserve.models.spec import ModelSpec
from mmserve.request import IMAGE_SLOT, Image
from mmserve.text.conversation import Chat
from mmserve.text.template import ChatTemplate
from mmserve.text.tokenizer import Tokenizer
from mmserve_vision.layout import Layout

Spans = tuple[tuple[int, int], ...]

_SLICE = 1 << 15  # the characters that are tokenised at a time, of a text that may not fit

log = logging.getLogger(__name__)


class Prompt(NamedTuple):
    ids: "array[int]"
    spans: list[Spans]
    """Those of each image."""


class PromptBuilder:
    """Works in two parts, so that a bad prompt is refused before any image is decoded."""

    def __init__(self, spec: ModelSpec, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._vocab_size, self._vision = spec.decoder.vocab_size, spec.vision
        self._context = spec.context_length
        self._marker_in_ids = tokenizer.marker_id
        if spec.vision and not tokenizer.has_marker:
            self._marker_in_ids = spec.vision.marker_id
        elif spec.vision and tokenizer.marker_id != spec.vision.marker_id:
            log.warning(
                "The tokenizer gives %s the id %d, and the config %d. The tokenizer's is used.",
                *(spec.vision.marker, tokenizer.marker_id, spec.vision.marker_id),
            )
        self._placeholder_id = self._marker_in_ids
        if spec.vision and spec.vision.placeholder != spec.vision.marker:
            self._placeholder_id = tokenizer.special_id(spec.vision.placeholder)
        if extra := sum(id >= self._vocab_size for id in tokenizer.ids - {tokenizer.marker_id}):
            log.warning("%d tokens have no embedding. Text that yields one is refused.", extra)
        self.videos = None
        if spec.vision and spec.video:
            image = spec.vision.marker, self._marker_in_ids or 0
            self.videos = VideoMarkers(spec.video, tokenizer, *image)

    def prepare(self, raw: RawRequest) -> str | list[int]:
        """The prompt with one marker for each image and video."""
        prompt, field = raw.prompt, raw.fields.prompt
        if not prompt:
            raise InvalidRequest(field, "must not be empty")
        self._refuse_hopeless(prompt, field)
        if isinstance(prompt, Chat):
            prompt = self._template.render(prompt, field)
        if self.videos:
            videos = len(raw.videos)
            if (found := _count(prompt, self.videos.marker, self.videos.id)) != videos:
                has = f"{raw.fields.videos} has {videos} video(s)"
                _refuse_markers(raw, "video", found, self.videos.marker, self.videos.id, has)
        # More markers than images may be for pages, which are not counted yet.
        if self._vision and (not raw.images or self._image_markers(prompt) < len(raw.images)):
            self._check_pages(raw, prompt, len(raw.images))
        return prompt

    def with_pages(
        self, raw: RawRequest, marked: str | list[int], counts: list[int]
    ) -> str | list[int]:
        """The prompt with one marker for each page, given how many each image has."""
        if isinstance(raw.prompt, Chat) and sum(counts) > len(counts):
            marked = self._template.render(raw.prompt.with_pages(counts), raw.fields.prompt)
        self._check_pages(raw, marked, sum(counts))
        return marked

    def _image_markers(self, prompt: str | list[int]) -> int:
        assert self._vision
        return _count(prompt, self._vision.placeholder, self._placeholder_id)

    def _check_pages(self, raw: RawRequest, prompt: str | list[int], pages: int) -> None:
        assert self._vision
        if (found := self._image_markers(prompt)) != pages:
            has = f"{raw.fields.images} has {len(raw.images)} image(s)"
            has += f" of {pages} pages, and a page counts as an image" * (pages > len(raw.images))
            _refuse_markers(
                raw, "image", found, self._vision.placeholder, self._placeholder_id, has
            )

    def build(self, raw: RawRequest, marked: str | list[int], layouts: list[Layout]) -> Prompt:
        if isinstance(marked, str):
            # A processor adds the tokenizer's BOS to a chat; a tokenizer leaves it to the template.
            add_special_tokens = bool(self._vision) or not isinstance(raw.prompt, Chat)
            add_special_tokens &= raw.add_special_tokens
            ids = self._tokenizer.encode(self._expand_text(marked, layouts), add_special_tokens)
            marker = self._tokenizer.marker_id
        else:
            ids, marker = self._expand_ids(marked, layouts), self._marker_in_ids
        if not ids:
            raise InvalidRequest(raw.fields.prompt, "yields no token")
        self._check_ids(raw, set(ids) - {marker})
        return _fill_spans(raw, ids, marker, layouts)

    def encode_raw(self, raw: RawRequest, text: str) -> list[int]:
        """The ids that stand for this text in a request: an image's marker stays one id."""
        self._refuse_hopeless(text, raw.fields.prompt)
        ids = self._tokenizer.encode(text, raw.add_special_tokens)
        return self.visible_ids(self._with_slots(ids))

    def visible_ids(self, ids: Iterable[int], images: Iterable[Image] = ()) -> list[int]:
        """As a processor writes them, with the marker's id wherever an image is."""
        marker = self._marker_in_ids or 0  # a text model has none, and no slots
        visible = [marker if id == IMAGE_SLOT else id for id in ids]
        if self.videos:
            self.videos.show(visible, images)
        return visible

    def _with_slots(self, ids: list[int]) -> Iterator[int]:
        return (IMAGE_SLOT if id == self._tokenizer.marker_id else id for id in ids)

    def _refuse_hopeless(self, prompt: str | list[int] | Chat, field: str) -> None:
        if self.cannot_fit(prompt):
            limit = f"the context's {self._context} tokens (--context-length)"
            raise ContextOverflow(field, f"is longer than {limit}", self._context)

    def cannot_fit(self, prompt: str | list[int] | Chat) -> bool:
        """Spares a hopeless text its tokenising, which takes a hundred times its size in memory."""
        if isinstance(prompt, list):
            return len(prompt) > self._context
        if is_longer(prompt, self._context * self._tokenizer.longest_token):
            return True
        if not is_longer(prompt, max(self._context, _SLICE)):
            return False
        text = "".join(_texts(prompt))
        slices = (text[start : start + _SLICE] for start in range(0, len(text), _SLICE))
        counts = accumulate(len(self._tokenizer.encode(each, False)) for each in slices)
        return any(count > 2 * self._context for count in counts)  # a cut adds a few tokens

    def _expansion(self, layout: Layout) -> str:
        """The image's text, with one marker for each run of feature rows."""
        marker = self._vision.marker if self._vision else ""
        return "".join(piece if isinstance(piece, str) else marker for piece in layout.pieces)

    def _expand_text(self, text: str, layouts: list[Layout]) -> str:
        if not self._vision:
            return text
        first, *rest = text.split(self._vision.placeholder)
        expansions = map(self._expansion, layouts)
        return first + "".join(map(str.__add__, expansions, rest))

    def _expand_ids(self, ids: list[int], layouts: list[Layout]) -> list[int]:
        expanded, remaining = [], iter(layouts)
        for id in ids:
            if id != self._placeholder_id:
                expanded.append(id)
                continue
            inner = self._tokenizer.encode(self._expansion(next(remaining)), False)
            expanded += self.visible_ids(self._with_slots(inner))
        return expanded

    def _check_ids(self, raw: RawRequest, ids: set[int]) -> None:
        if self._vision and (audio := self._vision.audio_marker_id) in ids:
            raise InvalidRequest(
                raw.fields.prompt, f"has the audio marker (id {audio}), but audio is not supported"
            )
        for id in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= id < self._vocab_size:
                typed = (
                    "" if isinstance(raw.prompt, list) else f" ({self._tokenizer.decode([id])!r})"
                )
                raise InvalidRequest(
                    raw.fields.prompt, out_of_range(f"{id}{typed}", self._vocab_size)
                )


def out_of_range(id: object, vocab_size: int) -> str:
    return f"token id {str(id)[:80]} is outside the model's vocabulary, 0 to {vocab_size - 1}"


def is_longer(prompt: str | list[int] | Chat, length: int) -> bool:
    """In ids or characters. An empty part of a chat counts as one."""
    if isinstance(prompt, list):
        return len(prompt) > length
    return any(total > length for total in accumulate(len(text) or 1 for text in _texts(prompt)))


def _texts(prompt: str | Chat) -> Iterator[str]:
    if isinstance(prompt, str):
        return iter([prompt])
    said = (
        text or ""
        for turn in prompt.turns
        for text in (*turn.parts, turn.name, turn.call_id, turn.reasoning, *chain(*turn.calls))
    )
    variables = (value for _, value in prompt.variables if isinstance(value, str))
    return chain(said, variables, prompt.tools)


def _count(prompt: str | list[int], marker: str, id: int | None) -> int:
    return prompt.count(marker) if isinstance(prompt, str) else sum(each == id for each in prompt)


def _refuse_markers(
    raw: RawRequest, kind: str, found: int, marker: str, id: int | None, has: str
) -> NoReturn:
    named = f"{marker}, id {id}" if isinstance(raw.prompt, list) else marker
    raise InvalidRequest(
        raw.fields.prompt,
        f"the prompt has {found} {kind} marker(s) ({named}), but {has}; "
        f"each {kind} needs exactly one marker, which the server expands",
    )


def _fill_spans(
    raw: RawRequest, ids: list[int], marker: int | None, layouts: list[Layout]
) -> Prompt:
    runs = [[piece for piece in layout.pieces if isinstance(piece, int)] for layout in layouts]
    if sum(id == marker for id in ids) != sum(map(len, runs)):
        raise InvalidRequest(raw.fields.prompt, "yields the image marker's id where no image is")
    prompt, spans, copied = array("i"), [], 0
    for lengths in runs:
        image_spans = []
        for length in lengths:
            at = ids.index(marker or 0, copied)
            prompt.extend(ids[copied:at])
            image_spans.append((len(prompt), length))
            prompt.extend(array("i", [IMAGE_SLOT]) * length)
            copied = at + 1
        spans.append(tuple(image_spans))
    prompt.extend(ids[copied:])
    return Prompt(prompt, spans)
