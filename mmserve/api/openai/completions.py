"""OpenAI's `/v1/completions`: raw prompts, alone or in a batch."""

import asyncio
import codecs
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from mmserve.api.fields.batches import is_batch, refuse_long_batch
from mmserve.api.fields.constraints import one_constraint
from mmserve.api.fields.options import read_options
from mmserve.api.fields.schema import Count, ListOf, TopLogprobCount, token_limit
from mmserve.api.fields.validation import NOT_SUPPORTED
from mmserve.api.http import wire
from mmserve.api.http.exchange import Reading
from mmserve.api.openai import choices
from mmserve.api.openai.options import ChoiceOptions
from mmserve.errors import InvalidRequest
from mmserve.intake.raw_request import FieldNames, RawRequest
from mmserve.ipc.messages import TopLogprobs
from mmserve.service import Service
from mmserve.supervisor.cursor import Delta
from mmserve.supervisor.journal import Generation

_DEFAULT_MAX_TOKENS = 16
_UNSUPPORTED = ("suffix", "prompt_embeds", "tools", "thinking_token_budget")
_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")

Row = tuple[str, float | None, dict[str, float] | None, int]
"""One token's entry in each of the columns."""


class CompletionRequest(ChoiceOptions):
    prompt: str | ListOf[str] | ListOf[int] | ListOf[ListOf[int]]
    max_tokens: Count | None = token_limit("max_tokens")
    """16 by default. With 0, the prompt is only scored."""
    echo: bool = False
    """Puts the prompt before the text, and its tokens before the logprobs."""
    logprobs: TopLogprobCount | None = None
    """The number of alternatives. Part of a character is named by `bytes:` and its escaped
    bytes."""
    best_of: Count | None = None
    add_special_tokens: bool = True
    """False keeps the tokenizer from adding its BOS."""


@dataclass
class _Place:
    """Where a choice's next token begins. It counts the echo, and text that is held back."""

    offset: int = 0
    decoder: codecs.IncrementalDecoder = field(default_factory=lambda: _Utf8Decoder("replace"))


def read_completion(service: Service, data: dict[str, Any]) -> Reading:
    if has_rows := is_batch(data.get("prompt")):
        refuse_long_batch("prompt", data["prompt"], service.settings)
    body = read_options(CompletionRequest, service, data, _UNSUPPORTED)
    if body.best_of not in (None, body.n):
        raise InvalidRequest("best_of", f"{NOT_SUPPORTED}, unless it equals n")
    body.check_scoring(body.logprobs is not None, body.max_tokens)
    name, adapter = body.name("cmpl-"), body.adapter(service)
    raw = body.raw(
        FieldNames("prompt", "the request", "max_tokens", "min_tokens"),
        name=name,
        prompt=body.prompt,
        add_special_tokens=body.add_special_tokens,
        adapter=adapter,
        constraint=one_constraint(body.all_formats()),
        max_tokens=body.max_tokens,
        default_max_tokens=_DEFAULT_MAX_TOKENS,
        **body.scoring(body.logprobs or 0, body.echo and body.logprobs is not None),
    )
    raws = [_row_of(raw, *row) for row in enumerate(body.prompt)] if has_rows else [raw]
    return raws, CompletionWriter(service, body, name, adapter)


def _row_of(batch: RawRequest, row: int, prompt: Any) -> RawRequest:
    fields = batch.fields._replace(prompt=f"prompt[{row}]")
    return replace(
        batch, name=f"{batch.name}_{row}", batch=batch.name, fields=fields, prompt=prompt
    )


class CompletionWriter(choices.ChoiceWriter):
    reply_object = chunk_object = "text_completion"

    def __init__(
        self, service: Service, body: CompletionRequest, name: str, adapter: str | None
    ) -> None:
        super().__init__(service, body, name, adapter)
        prompts = body.prompt if is_batch(body.prompt) else [body.prompt]
        self._echoed: Any = prompts if body.echo else []
        self._alternatives = body.logprobs
        self._places: defaultdict[int, _Place] = defaultdict(_Place)

    async def _content(self, generation: Generation, delta: Delta) -> dict[str, Any]:
        echo = await self._prompt_text(generation) if delta.is_first and self._echoed else None
        choice: dict[str, Any] = {"text": (echo or "") + delta.text}
        if self._wants_ids:
            choice["prompt_token_ids"] = generation.prompt.tolist() if delta.is_first else None
        if self._alternatives is not None:
            place = self._places[generation.index]
            rows = self._answer_rows(generation, delta.positions, place)
            if echo is not None:
                place.offset, rows = len(echo), chain(self._echo_rows(generation, echo), rows)
            choice["logprobs"] = await _columns(rows)
        if self._prompt_alternatives is not None:
            choice["prompt_logprobs"] = await choices.prompt_logprobs(
                self._tokenizer, generation, self._prompt_alternatives
            )
        return choice

    async def _prompt_text(self, generation: Generation) -> str:
        prompt = self._echoed[generation.index // self._choices]
        if isinstance(prompt, str):
            return prompt
        return await asyncio.to_thread(self._tokenizer.decode, prompt)

    def _echo_rows(self, generation: Generation, echo: str) -> Iterator[Row]:
        decoder, offset = _Utf8Decoder("replace"), 0
        for at, id in enumerate(generation.prompt):
            if score := generation.scores.get(at):
                yield self._row(id, score.logprob, (score.top or [])[: self._alternatives], offset)
            else:
                yield self._name(id), None, None, offset
            piece = decoder.decode(self._tokenizer.token_bytes(id))
            if not echo.startswith(piece, offset):  # a tokenizer may add a BOS or a space
                piece = "" if id in self._tokenizer.special_ids else piece.removeprefix(" ")
            offset = min(offset + len(piece), len(echo))

    def _answer_rows(
        self, generation: Generation, positions: range, place: _Place
    ) -> Iterator[Row]:
        hidden = generation.prepared.text_rules.hidden_ids
        for at in positions:
            id = generation.tokens[at]
            top = choices.alternatives_at(generation, at, self._alternatives)
            yield self._row(id, generation.logprobs[at], top, place.offset)
            if id not in hidden:
                place.offset += len(place.decoder.decode(self._tokenizer.token_bytes(id)))

    def _row(self, id: int, logprob: float, top: TopLogprobs, offset: int) -> Row:
        """The token itself is always among its alternatives."""
        alternatives: dict[str, float] = {}
        for other, value in [*top, (id, logprob)]:
            alternatives.setdefault(self._name(other), wire.finite(value))
        return self._name(id), wire.finite(logprob), alternatives, offset

    def _name(self, id: int) -> str:
        """Names are keys, so the parts of characters cannot all be U+FFFD."""
        if self._names_by_id:
            return choices.name_by_id(id)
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
    return {name: column.encoded() for name, column in columns.items()}
