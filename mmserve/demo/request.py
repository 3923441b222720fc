"""From the turns that a visitor sees to the request that the server gets."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain
from typing import Any

import msgspec

from mmserve.client.bodies import data_url, image_part, schema_format, video_part
from mmserve.client.replies import CallFailed, Sight
from mmserve.demo.chat import Options, Seen, Turn, refusals
from mmserve.demo.files import File
from mmserve_vision.formats import BadImage
from mmserve_vision.paging import Spans, read_spans, select

Json = dict[str, Any]

_ABOUT_A_PART = re.compile(r"messages\[(\d+)]\.content\[(\d+)][\w.]*: (.*) \(HTTP 400\)$")


class BadOption(ValueError):
    """The message is for the visitor."""


class Prompt:
    """The part of a request that `/tokenize` takes too. Each `File` stands in for its data."""

    def __init__(self, turns: list[Turn], options: Options) -> None:
        refused, self._pages = refusals(turns), options.pages.strip()
        self._spans = _read_pages(self._pages)
        self.messages: list[Json] = []
        if options.system.strip():
            self.messages.append({"role": "system", "content": options.system})
        self._files: dict[tuple[int, int], File] = {}
        parts: list[Json] = []
        for turn in turns:
            if turn.is_left_out:
                continue
            for file in (file for file in turn.files if file not in refused):
                self._files[len(self.messages), len(parts)] = file
                parts.append(_part(file, options.detail))
            if turn.question:
                # Templates want the roles to alternate, so an unanswered turn joins the next.
                gap = "\n\n" if parts and parts[-1]["type"] == "text" else ""
                parts.append({"type": "text", "text": gap + turn.question})
            if turn.answer or turn is turns[-1]:
                self.messages.append({"role": "user", "content": parts})
                parts = []
            if turn.answer:
                self.messages.append({"role": "assistant", "content": turn.answer})

    @property
    def files(self) -> list[File]:
        return list(self._files.values())

    @property
    def fields(self) -> Json:
        fields: Json = {"messages": self.messages}
        if self._pages and any(file.contents.has_pages for file in self.files):
            fields["mm_processor_kwargs"] = {"pages": self._pages}
        return fields

    def blamed(self, error: CallFailed) -> tuple[File, str] | None:
        """The file that a refusal names, and its reason."""
        found = _ABOUT_A_PART.match(str(error))
        if found and (file := self._files.get((int(found[1]), int(found[2])))):
            return file, found[3].replace("mm_processor_kwargs.pages", "“PDF pages”")
        return None

    def seen(self, sight: Sight | None) -> list[Seen]:
        """In the request's order. The server's word is used only if it fits the files."""
        seen = [Seen(file, page) for file in self.files for page in self._pages_of(file)]
        videos = sum(each.file.contents.kind == "video" for each in seen)
        if not sight or (len(sight.images), len(sight.videos)) != (len(seen) - videos, videos):
            return seen
        images, clips = iter(sight.images), iter(sight.videos)
        return [
            each._replace(video=next(clips))
            if each.file.contents.kind == "video"
            else each._replace(regions=next(images))
            for each in seen
        ]

    def _pages_of(self, file: File) -> Iterable[int]:
        if file.contents.has_pages:
            with suppress(BadImage):  # which is for the server to refuse
                return chain(*select(self._spans, file.contents.pages))
        return [0]


def response_format(schema: str) -> Json:
    try:
        parsed = msgspec.json.decode(schema, type=dict)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise BadOption(f"The JSON schema under Settings cannot be read: {error}") from None
    return schema_format(parsed)


def fill(value: Any, data_of: Callable[[File], Any]) -> Any:
    """A copy of a request, with something else for each `File`."""
    if isinstance(value, dict):
        return {key: fill(each, data_of) for key, each in value.items()}
    if isinstance(value, list):
        return [fill(each, data_of) for each in value]
    return data_of(value) if isinstance(value, File) else value


def with_data(fields: Json) -> Json:
    return fill(fields, lambda file: data_url(file.path.read_bytes(), file.name))


def _part(file: File, detail: str) -> Json:
    return video_part(file) if file.contents.kind == "video" else image_part(file, detail)


def _read_pages(text: str) -> Spans:
    try:
        return read_spans(text) if text else ()
    except ValueError as error:
        raise BadOption(f"PDF pages: {error}.") from None
