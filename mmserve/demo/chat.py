"""Visitors' conversations. They outlive a connection and a page, and nothing here knows Gradio."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import msgspec

from mmserve.client.replies import ImageRegions, VideoFrames
from mmserve.demo.failures import Failure
from mmserve.demo.files import File

_UNWATCHED_SECONDS = 120  # long enough for a reload, or a train's tunnel
_KEPT_SECONDS = 3600
_MOST_CHATS = 1000


class Options(msgspec.Struct, frozen=True):
    """Named as the page's controls are. The server judges their values."""

    detail: str = "auto"
    pages: str = ""
    adapter: str = ""
    system: str = ""
    schema: str = ""
    max_tokens: int = 0
    temperature: float = 0
    top_p: float = 1


class Seen(NamedTuple):
    """A picture, a page or a video of a request, with what the server told of it."""

    file: File
    page: int = 0
    regions: ImageRegions | None = None
    video: VideoFrames | None = None


@dataclass
class Turn:
    question: str
    files: list[File]
    own_schema: str = ""
    """An example's. The page does not show it, so it goes only with the example's question."""
    refused: dict[File, str] = field(default_factory=dict)
    """The files, also of earlier turns, that are not sent from this turn on, and why."""
    replaced: list["Turn"] = field(default_factory=list)
    """What an edit has taken out of the chat."""

    body: dict[str, Any] | None = None
    """Its request, once that is on its way, with each `File` in place of its data."""
    seen: list[Seen] = field(default_factory=list)
    model_type: str | None = None
    thought: str = ""
    answer: str = ""
    facts: list[str] = field(default_factory=list)
    failure: Failure | None = None

    @property
    def is_left_out(self) -> bool:
        """Any other turn is sent again as the chat shows it, whether it was answered or not."""
        return bool(self.failure and self.failure.would_recur)

    @property
    def is_json(self) -> bool:
        return bool(self.body and "response_format" in self.body)


Answer = Callable[[list[Turn], Options, Callable[[], None]], Awaitable[None]]
"""Fills in the last turn, and calls back at each change."""


class Chat:
    def __init__(self, answer: Answer, address: str = "") -> None:
        self.address = address
        self.turns: list[Turn] = []
        self.options: Options | None = None
        """The latest question's, for a page that is reloaded."""
        self.failed_retry: Failure | None = None
        self.version = 0
        self.watched = time.monotonic()
        self._answer, self._changed = answer, asyncio.Event()
        self._answering: asyncio.Task[None] | None = None

    @property
    def is_busy(self) -> bool:
        return self._answering is not None

    @property
    def refused(self) -> dict[File, str]:
        return refusals(self.turns)

    @property
    def first_model(self) -> str | None:
        return next((turn.body["model"] for turn in self.turns if turn.body), None)

    @property
    def last_sent(self) -> Turn | None:
        sent = (each for each in self.turns[::-1] if each.answer or not each.failure)
        return next((turn for turn in sent if turn.body), None)

    async def ask(self, turn: Turn, options: Options) -> None:
        await self.stop()
        self._start([*self.turns, turn], options)

    async def edit(self, index: int, question: str, options: Options) -> None:
        await self.stop()
        old = self.turns[index]
        schema = old.own_schema if question == old.question else ""
        turn = Turn(question, old.files, schema, replaced=self.turns[index:])
        self._start([*self.turns[:index], turn], options)

    async def undo_edit(self) -> None:
        await self.stop()
        if replaced := self.turns[-1].replaced:
            self.turns[-1:], self.failed_retry = replaced, None
            self._touch()

    async def retry(self, options: Options, without_refused: bool) -> None:
        await self.stop()
        *earlier, old = self.turns
        refused = dict(old.refused) if without_refused or not old.failure else {}
        turn = Turn(old.question, old.files, old.own_schema, refused, old.replaced)
        self._start([*earlier, turn], options, fallback=old if old.answer else None)

    async def stop(self) -> None:
        """Hangs up on the server, which then drops the request."""
        while answering := self._answering:
            answering.cancel()
            await asyncio.wait([answering], timeout=1)

    async def wait_for_change(self, version: int | None, seconds: float) -> None:
        if self.is_busy and version == self.version:
            self._changed.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), seconds)

    def _start(self, turns: list[Turn], options: Options, fallback: Turn | None = None) -> None:
        turn = turns[-1]

        def finish(task: asyncio.Task[None]) -> None:
            if task.cancelled():
                turn.facts.append("stopped")
            if fallback and (turn.failure or (task.cancelled() and not turn.answer)):
                turns[-1], self.failed_retry = fallback, turn.failure
            self._answering = None
            self._touch()

        self.turns, self.options, self.failed_retry = turns, options, None
        self._answering = asyncio.ensure_future(self._answer(turns, options, self._touch))
        self._answering.add_done_callback(finish)
        self._touch()

    def _touch(self) -> None:
        self.version += 1
        self._changed.set()


def refusals(turns: list[Turn]) -> dict[File, str]:
    return {file: why for turn in turns for file, why in turn.refused.items()}


class Chats:
    """By the secret that a browser's tab has made up for its chat."""

    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._chats: dict[str, Chat] = {}

    def find(self, secret: str) -> Chat | None:
        if chat := self._chats.get(secret):
            chat.watched = time.monotonic()
        return chat

    def open(self, secret: str, address: str) -> Chat:
        return self._chats.setdefault(secret, Chat(self._answer, address))

    async def forget(self, secret: str) -> None:
        if chat := self._chats.pop(secret, None):
            await chat.stop()

    async def tidy(self, now: float) -> None:
        latest_first = sorted(self._chats.items(), key=lambda item: -item[1].watched)
        # Of too many chats, those go whose address has the most.
        places: defaultdict[str, Iterator[int]] = defaultdict(count)
        ranked = sorted(latest_first, key=lambda item: next(places[item[1].address]))
        for rank, (secret, chat) in enumerate(ranked):
            if now - chat.watched > _KEPT_SECONDS or rank >= _MOST_CHATS:
                await self.forget(secret)
            elif now - chat.watched > _UNWATCHED_SECONDS:
                await chat.stop()
