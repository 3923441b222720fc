"""OpenAI's `/v1/completions`: raw prompts, alone or in a batch."""

import asyncio
import codecs
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from mmserve.api import choices, wire
from mmserve.api.options import GRAMMAR_FIELDS, ChoiceOptions, PlainFormat, read_options
from mmserve.errors import InvalidRequest, OverLimit
from mmserve.intake.draft import Count, FieldNames, ListOf, TopLogprobCount
from mmserve.ipc.messages import TopLogprobs
from mmserve.service import Service
from mmserve.supervisor.journal import Generation

_DEFAULT_MAX_TOKENS = 16
_UNSUPPORTED = ("suffix", "prompt_embeds", *GRAMMAR_FIELDS)
_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")

Row = tuple[str, float | None, dict[str, float] | None, int]
"""One token's entry in each of the columns."""


class CompletionRequest(ChoiceOptions):
    prompt: str | ListOf[str] | ListOf[int] | ListOf[ListOf[int]]
    max_tokens: Count | None = None
    echo: bool = False
    logprobs: TopLogprobCount | None = None
    best_of: Count | None = None
    add_special_tokens: bool = True
    response_format: PlainFormat | None = None


@dataclass
class _Sent:
    """How much of one choice has been written."""

    characters: int = 0
    tokens: int = 0
    offset: int = 0
    """Where the next token begins. It counts the echo, and text that is held back."""
    decoder: codecs.IncrementalDecoder = field(default_factory=lambda: _Utf8Decoder("replace"))


class Completion:
    rows_fail_alone = False  # the protocol has no finish reason for a failure

    def __init__(self, service: Service, data: dict[str, Any]) -> None:
        _refuse_long_batch(data.get("prompt"), service)
        self._body = body = read_options(CompletionRequest, service, data, _UNSUPPORTED)
        if body.best_of not in (None, body.n):
            raise InvalidRequest("best_of", "is not supported by this server, unless it equals n")
        self._tokenizer, adapter = service.checkpoint.tokenizer, body.adapter(service)
        name, model = f"cmpl-{uuid.uuid4().hex}", adapter or service.settings.model_name
        self._header = {
            "id": name,
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        is_batch = _is_batch(body.prompt)
        self._prompts: Any = body.prompt if is_batch else [body.prompt]
        scoring = body.scoring(body.logprobs or 0, body.echo and body.logprobs is not None)
        self.drafts = [
            body.draft(
                adapter,
                FieldNames(
                    "prompt" + f"[{row}]" * is_batch, "the request", "max_tokens", "min_tokens"
                ),
                name=name + f"_{row}" * is_batch,
                prompt=prompt,
                add_special_tokens=body.add_special_tokens,
                max_tokens=body.max_tokens,
                default_max_tokens=_DEFAULT_MAX_TOKENS,
                **scoring,
            )
            for row, prompt in enumerate(self._prompts)
        ]
        self.stream = body.stream
        self._sent: dict[int, _Sent] = {}

    async def reply(self, generations: list[Generation]) -> Any:
        written = wire.JsonList()
        for generation in generations:
            await written.append(await self._choice(generation))
        usage = choices.usage(generations, self._body.n)
        return self._header | {"choices": written.raw(), "usage": usage}

    async def events(self, generation: Generation) -> bytes:
        sent = self._sent.get(generation.index)
        if len(generation.text) == (sent.characters if sent else 0) and not generation.finish:
            return b""
        wants_usage = self._body.stream_options.continuous_usage_stats
        usage = choices.usage([generation]) if wants_usage else None
        return self._chunk([await self._choice(generation)], usage)

    def closing_events(self, generations: list[Generation]) -> bytes:
        if not self._body.stream_options.include_usage:
            return b""
        return self._chunk([], choices.usage(generations, self._body.n))

    def _chunk(self, written: list[Any], usage: Any) -> bytes:
        return wire.event(self._header | {"choices": written, "usage": usage})

    async def _choice(self, generation: Generation) -> dict[str, Any]:
        """All that has not been written yet."""
        body, is_first = self._body, generation.index not in self._sent
        if is_first:
            self._sent[generation.index] = _Sent()
        sent = self._sent[generation.index]
        choice = choices.choice(generation, body.stop_token_ids)
        choice["text"] = generation.text[sent.characters :]
        positions = range(sent.tokens, len(generation.tokens))
        sent.characters, sent.tokens = len(generation.text), positions.stop
        if body.return_token_ids:
            choice["token_ids"] = generation.tokens[positions.start :].tolist()
            choice["prompt_token_ids"] = generation.prompt.tolist() if is_first else None
        echo = await self._prompt_text(generation) if is_first and body.echo else None
        if echo:
            choice["text"] = echo + choice["text"]
        if body.logprobs is not None:
            rows = self._answer_rows(generation, positions, sent)
            if echo is not None:
                sent.offset, rows = len(echo), chain(self._echo_rows(generation, echo), rows)
            choice["logprobs"] = await _columns(rows)
        if body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = await choices.prompt_logprobs(
                self._tokenizer, generation, body.prompt_logprobs
            )
        return choice

    async def _prompt_text(self, generation: Generation) -> str:
        prompt = self._prompts[generation.index // self._body.n]
        if isinstance(prompt, str):
            return prompt
        return await asyncio.to_thread(self._tokenizer.decode, prompt)

    def _echo_rows(self, generation: Generation, echo: str) -> Iterator[Row]:
        decoder, offset = _Utf8Decoder("replace"), 0
        for at, id in enumerate(generation.prompt):
            if score := generation.scores.get(at):
                yield self._row(id, score.logprob, score.top, offset)
            else:
                yield self._name(id), None, None, offset
            piece = decoder.decode(self._tokenizer.token_bytes(id))
            if not echo.startswith(piece, offset):  # a tokenizer may add a BOS or a space
                piece = "" if id in self._tokenizer.special_ids else piece.removeprefix(" ")
            offset = min(offset + len(piece), len(echo))

    def _answer_rows(self, generation: Generation, positions: range, sent: _Sent) -> Iterator[Row]:
        hidden = self._tokenizer.special_ids if self._body.skip_special_tokens else ()
        for at in positions:
            id, top = generation.tokens[at], generation.top[at] if generation.top else None
            yield self._row(id, generation.logprobs[at], top, sent.offset)
            if id not in hidden:
                sent.offset += len(sent.decoder.decode(self._tokenizer.token_bytes(id)))

    def _row(self, id: int, logprob: float, top: TopLogprobs | None, offset: int) -> Row:
        """The token itself is always among its alternatives."""
        alternatives: dict[str, float] = {}
        for other, value in [*(top or [])[: self._body.logprobs], (id, logprob)]:
            alternatives.setdefault(self._name(other), wire.finite(value))
        return self._name(id), wire.finite(logprob), alternatives, offset

    def _name(self, id: int) -> str:
        """Names are keys, so the parts of characters cannot all be U+FFFD."""
        data = self._tokenizer.token_bytes(id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


async def _columns(rows: Iterator[Row]) -> dict[str, Any]:
    columns = {name: wire.JsonList() for name in _COLUMNS}
    for row in rows:
        for column, value in zip(columns.values(), row, strict=True):
            await column.append(value)
    return {name: column.raw() for name, column in columns.items()}


def _is_batch(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and not isinstance(prompt[0], int)


def _refuse_long_batch(prompt: Any, service: Service) -> None:
    """The door has the same limit, but a million rows are not worth validating first."""
    if _is_batch(prompt) and len(prompt) > service.settings.max_batch_size:
        raise OverLimit("prompt", f"{len(prompt)} entries", service.settings, "max_batch_size")
