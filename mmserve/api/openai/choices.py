"""What OpenAI's routes write in the same way."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from mmserve.api.http import wire
from mmserve.api.openai.options import ChoiceOptions
from mmserve.ipc.messages import Score, TopLogprobs
from mmserve.request import IMAGE_SLOT
from mmserve.service import Service
from mmserve.supervisor.cursor import Cursor, Delta
from mmserve.supervisor.journal import Generation
from mmserve.text.tokenizer import Tokenizer


class ChoiceWriter(ABC):
    """Writes a reply, or chunks, that hold `choices`."""

    rows_fail_alone = False  # the protocol has no finish reason for a failure
    reply_object: str
    chunk_object: str

    def __init__(
        self, service: Service, body: ChoiceOptions, name: str, adapter: str | None
    ) -> None:
        self._tokenizer, model = (
            service.checkpoint.tokenizer,
            adapter or service.settings.model_name,
        )
        self._header = {"id": name, "created": int(time.time()), "model": model}
        self.stream, self._stream_options = body.stream, body.stream_options
        self._choices, self._stop_ids = body.n, body.stop_token_ids
        self._wants_ids, self._prompt_alternatives = body.return_token_ids, body.prompt_logprobs
        self._names_by_id = body.return_tokens_as_token_ids
        self._cursors: defaultdict[int, Cursor] = defaultdict(Cursor)
        self._has_begun = False

    async def reply(self, generations: list[Generation]) -> Any:
        written = wire.JsonList()
        for generation in generations:
            delta = Cursor().advance(generation)
            assert delta
            await written.append(await self._choice(generation, delta))
        total = _usage(generations, self._choices)
        content = {"object": self.reply_object, "choices": written.encoded(), "usage": total}
        return self._header | content | await self._about_the_prompt(generations[0])

    async def events(self, generation: Generation) -> bytes:
        if not (delta := self._cursors[generation.index].advance(generation)):
            return b""
        wants_usage = self._stream_options.continuous_usage_stats
        own = _usage([generation]) if wants_usage else None
        choice = await self._choice(generation, delta)
        opening = {} if self._has_begun else await self._about_the_prompt(generation)
        self._has_begun = True
        return self._chunk([choice], own, **opening)

    def closing_events(self, generations: list[Generation]) -> bytes:
        if not self._stream_options.include_usage:
            return b""
        return self._chunk([], _usage(generations, self._choices))

    @abstractmethod
    async def _content(self, generation: Generation, delta: Delta) -> dict[str, Any]:
        """The route's own fields of a choice."""

    async def _about_the_prompt(self, generation: Generation) -> dict[str, Any]:
        """Further fields of the reply, or of the first chunk."""
        return {}

    async def _choice(self, generation: Generation, delta: Delta) -> dict[str, Any]:
        """`stop_reason` names the client's own stop string or token, and not the model's."""
        reason = finish_reason(generation)
        choice: dict[str, Any] = {"index": generation.index, "finish_reason": reason}
        if finish := generation.finish:
            matched = finish.matched
            is_own = isinstance(matched, str) or matched in self._stop_ids
            choice["stop_reason"] = matched if is_own else None
        if self._wants_ids:
            choice["token_ids"] = generation.tokens[delta.positions.start :].tolist()
        return choice | {"logprobs": None} | await self._content(generation, delta)

    def _chunk(self, written: list[Any], usage: Any, **more: Any) -> bytes:
        content = {"object": self.chunk_object, "choices": written, "usage": usage, **more}
        return wire.event(self._header | content)


def finish_reason(generation: Generation) -> str | None:
    if not generation.finish:
        return None
    calls, reason = generation.tool_calls, generation.finish.reason
    return "tool_calls" if reason == "stop" and calls and calls[-1].is_whole else reason


def _usage(generations: list[Generation], choices: int = 1) -> dict[str, Any]:
    """A prompt counts once, however many choices it has."""
    firsts = generations[::choices]
    prompt = sum(len(first.prompt) for first in firsts)
    completion = sum(len(generation.tokens) for generation in generations)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "completion_tokens_details": {
            "reasoning_tokens": sum(generation.reasoning_tokens for generation in generations),
            "accepted_prediction_tokens": sum(each.prediction.accepted for each in generations),
            "rejected_prediction_tokens": sum(each.prediction.rejected for each in generations),
        },
        "prompt_tokens_details": {
            "cached_tokens": sum(first.cached_tokens for first in firsts),
            "image_tokens": sum(first.image_tokens for first in firsts),
        },
    }


def name_by_id(id: int) -> str:
    return f"token_id:{id}"


def alternatives_at(generation: Generation, at: int, count: int | None) -> TopLogprobs:
    """As in vLLM, labels take the place of the likeliest, and follow the token that was drawn."""
    if generation.labels:
        drawn, labels = generation.tokens[at], dict(generation.read_labels(generation.labels[at]))
        labels.pop(drawn, None)
        return [(drawn, generation.logprobs[at]), *labels.items()]
    return generation.top[at][:count] if generation.top else []


def token_logprobs(
    tokenizer: Tokenizer,
    generation: Generation,
    positions: range,
    alternatives: int,
    names_by_id: bool = False,
) -> Iterator[dict[str, Any]]:
    def entry(id: int, logprob: float) -> dict[str, Any]:
        return {
            "token": name_by_id(id) if names_by_id else tokenizer.token_text(id),
            "bytes": list(tokenizer.token_bytes(id)),
            "logprob": wire.finite(logprob),
        }

    for at in positions:
        top = alternatives_at(generation, at, alternatives)
        chosen = entry(generation.tokens[at], generation.logprobs[at])
        yield chosen | {"top_logprobs": [entry(*pair) for pair in top]}


async def prompt_logprobs(
    tokenizer: Tokenizer, generation: Generation, alternatives: int
) -> wire.Encoded:
    """vLLM's form. The first position has no entry, nor has one that an image fills."""

    def entry(id: int, logprob: float, rank: int | None) -> dict[str, Any]:
        text = tokenizer.token_text(id)
        return {"logprob": wire.finite(logprob), "rank": rank, "decoded_token": text}

    def entries(own: int, score: Score) -> dict[int, Any]:
        top = enumerate((score.top or [])[:alternatives], start=1)
        best = {id: entry(id, logprob, rank) for rank, (id, logprob) in top}
        return {own: entry(own, score.logprob, None)} | best

    scores = generation.scores
    return await wire.JsonList().extend(
        entries(id, scores[at]) if at in scores and id != IMAGE_SLOT else None
        for at, id in enumerate(generation.prompt)
    )
