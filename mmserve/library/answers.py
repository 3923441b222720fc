"""What a call gives back."""

import asyncio
import queue
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, TypeVar

OnText = Callable[[int, str], None]
"""Gets an answer's index, and the next piece of its text."""
FinishReason = Literal["stop", "length", "tool_calls", "repetition"]

Piece = TypeVar("Piece", str, tuple[int, str])


class Logprob(NamedTuple):
    id: int
    text: str
    logprob: float


@dataclass(frozen=True, kw_only=True)
class Answer:
    text: str
    reasoning: str = ""
    tool_calls: list[dict[str, Any]]
    finish_reason: FinishReason
    token_ids: list[int] = field(repr=False)
    logprobs: list[float] = field(repr=False)
    prompt_tokens: int
    image_tokens: int
    cached_tokens: int
    reasoning_tokens: int = 0
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    top_logprobs: list[list[Logprob]] = field(default_factory=list, repr=False)
    """For each token, the likeliest at its place. Like the next three, empty unless asked for."""
    label_logprobs: list[list[Logprob]] = field(default_factory=list, repr=False)
    """For each token, those of `logprob_token_ids`, in their order."""
    prompt_logprobs: list[Logprob | None] = field(default_factory=list, repr=False)
    """For each position of the prompt. The first has None, as have those of images."""
    prompt_top_logprobs: list[list[Logprob]] = field(default_factory=list, repr=False)

    def __str__(self) -> str:
        return self.text


class Stream(Generic[Piece]):
    """Text in pieces, for one `for` or `async for`. With `n`, each is (its answer's index, text).

    The request starts with the loop, and is aborted when the loop is left.
    """

    def __init__(self, start: Callable[[OnText], Future[list[Answer]]], is_indexed: bool) -> None:
        self._start: Callable[[OnText], Future[list[Answer]]] | None = start
        self._is_indexed = is_indexed
        self._answers: list[Answer] | None = None

    @property
    def answers(self) -> list[Answer]:
        """The whole answers, once the loop has run to its end."""
        if self._answers is None:
            raise RuntimeError("the stream has not been read to its end")
        return self._answers

    @property
    def answer(self) -> Answer:
        """The only one of `answers`."""
        if len(self.answers) > 1:
            raise RuntimeError("the stream has several answers; read `answers`")
        return self.answers[0]

    # Only the loop holds these generators, so leaving it closes them even if the stream lives on.

    def __iter__(self) -> Iterator[Piece]:
        pieces: queue.SimpleQueue[Any] = queue.SimpleQueue()
        with self._running(pieces.put):
            yield from iter(pieces.get, None)

    async def __aiter__(self) -> AsyncIterator[Piece]:
        pieces: asyncio.Queue[Any] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def put(piece: object) -> None:
            with suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(pieces.put_nowait, piece)

        with self._running(put):
            while (piece := await pieces.get()) is not None:
                yield piece

    @contextmanager
    def _running(self, put: Callable[[object], None]) -> Iterator[None]:
        """`put` gets each piece, and then None."""
        start, self._start = self._start, None
        if start is None:
            raise RuntimeError("a stream can be read only once")
        future = start(lambda index, text: put((index, text) if self._is_indexed else text))
        try:
            future.add_done_callback(lambda _: put(None))
            yield
            self._answers = future.result()
        finally:
            future.cancel()
