"""OpenAI's `/v1/responses`, without state: each call brings its whole conversation."""

import time
import uuid
from itertools import count
from typing import Annotated, Any, Literal, NoReturn

from pydantic import BeforeValidator, Field

from mmserve.api import choices, wire
from mmserve.api.options import (
    FEW_PARTS,
    GRAMMAR_FIELDS,
    Options,
    PlainFormat,
    Role,
    read_options,
    template_role,
)
from mmserve.errors import InvalidRequest
from mmserve.intake.draft import (
    Chat,
    Count,
    DetailName,
    FieldNames,
    ImageInput,
    ListOf,
    Schema,
    TopLogprobCount,
    Turn,
    detail_of,
    few_keys,
)
from mmserve.service import Service
from mmserve.supervisor.journal import Generation

NO_STATE = "this server stores nothing; send the whole conversation, with its images, in input"

_STATEFUL = (
    *("store", "previous_response_id", "conversation", "background", "prompt"),
    "context_management",
)
_UNSUPPORTED = ("moderation", "chat_template_kwargs", "response_format", *GRAMMAR_FIELDS)
_REPEATED = (
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature"),
    *("tool_choice", "top_logprobs", "top_p", "truncation"),
)
_LOGPROBS = "message.output_text.logprobs"
_STATUS = {"stop": "completed", "length": "incomplete", "abort": "cancelled"}
_FIELDS = FieldNames("input", "input", "max_output_tokens", "min_tokens")


def _refuse_stored(_: Any) -> NoReturn:
    raise ValueError(NO_STATE)


def _refuse_reference(kind: Any) -> Any:
    return _refuse_stored(kind) if kind == "item_reference" else kind


class InputText(Schema):
    type: Literal["input_text", "output_text"]
    text: str


class InputImage(Schema):
    type: Literal["input_image"]
    file_id: Annotated[None, BeforeValidator(_refuse_stored)] = None
    image_url: str
    detail: DetailName = "auto"


class InputMessage(Schema):
    type: Annotated[Literal["message"], BeforeValidator(_refuse_reference)] = "message"
    role: Role
    content: str | ListOf[Annotated[InputText | InputImage, Field(discriminator="type")]]


class TextOptions(Schema):
    format: PlainFormat | None = None


class ResponseRequest(Options):
    input: Annotated[
        Annotated[str, Field(min_length=1)] | Annotated[ListOf[InputMessage], Field(min_length=1)],
        FEW_PARTS,
    ]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    n: Literal[1] = 1
    include: ListOf[str] = Field([])
    top_logprobs: TopLogprobCount = 0
    metadata: Annotated[dict[str, str], few_keys(64)] = Field({})
    text: TextOptions = TextOptions()
    tool_choice: Literal["none", "auto"] = "auto"
    parallel_tool_calls: bool = True
    truncation: Literal["disabled"] = "disabled"


class Responses:
    rows_fail_alone = False

    def __init__(self, service: Service, data: dict[str, Any]) -> None:
        for name in _STATEFUL:
            if data.get(name):
                raise InvalidRequest(name, NO_STATE)
        self._body = body = read_options(ResponseRequest, service, data, _UNSUPPORTED)
        self._tokenizer, adapter = service.checkpoint.tokenizer, body.adapter(service)
        name, self._item_id = f"resp_{uuid.uuid4().hex}", f"msg_{uuid.uuid4().hex}"
        self._header: dict[str, Any] = {
            "id": name,
            "object": "response",
            "created_at": int(time.time()),
            "model": adapter or service.settings.model_name,
            "error": None,
            "store": False,
            "text": {"format": {"type": "text"}},
            "tools": [],
            **{key: getattr(body, key) for key in _REPEATED},
        }
        chat, images = _conversation(body)
        draft = body.draft(
            adapter,
            _FIELDS,
            name=name,
            prompt=chat,
            images=images,
            max_tokens=body.max_output_tokens,
            top_logprobs=body.top_logprobs,
        )
        self.drafts, self.stream = [draft], body.stream
        body.input = []  # it holds the images as base64
        self._wants_logprobs = _LOGPROBS in body.include or body.top_logprobs > 0
        self._place = {"item_id": self._item_id, "output_index": 0, "content_index": 0}
        self._numbers = count()
        self._characters = self._tokens = 0  # sent so far

    async def reply(self, generations: list[Generation]) -> Any:
        (generation,) = generations
        return self._response(generation, self._item(generation, await self._part(generation)))

    async def events(self, generation: Generation) -> bytes:
        text, is_last = generation.text[self._characters :], generation.finish is not None
        if not text and not is_last:
            return b""
        events = b"" if self._characters else self._opening_events()
        first_token, self._tokens = self._tokens, len(generation.tokens)
        self._characters += len(text)
        if text or self._wants_logprobs:
            logprobs = await self._logprobs(generation, first_token)
            events += self._event("output_text.delta", **self._place, delta=text, logprobs=logprobs)
        return events + await self._final_events(generation) if is_last else events

    def closing_events(self, generations: list[Generation]) -> bytes:
        return b""

    def _opening_events(self) -> bytes:
        state: dict[str, Any] = {"status": "in_progress", "output": [], "usage": None}
        response = self._header | state
        item = self._message("in_progress", [])
        return (
            self._event("created", response=response)
            + self._event("in_progress", response=response)
            + self._event("output_item.added", output_index=0, item=item)
            + self._event("content_part.added", **self._place, part=_text_part("", []))
        )

    async def _final_events(self, generation: Generation) -> bytes:
        part = await self._part(generation)
        item, text, logprobs = self._item(generation, part), part["text"], part["logprobs"]
        return (
            self._event("output_text.done", **self._place, text=text, logprobs=logprobs)
            + self._event("content_part.done", **self._place, part=part)
            + self._event("output_item.done", output_index=0, item=item)
            # Also for a cut answer, since the SDK's get_final_response() raises without it.
            + self._event("completed", response=self._response(generation, item))
        )

    def _event(self, kind: str, **fields: Any) -> bytes:
        kind = f"response.{kind}"
        content = {"type": kind, "sequence_number": next(self._numbers), **fields}
        return b"event: %b\n%b" % (kind.encode(), wire.event(content))

    async def _logprobs(self, generation: Generation, first_token: int) -> Any:
        if not self._wants_logprobs:
            return []
        positions, top = range(first_token, len(generation.tokens)), self._body.top_logprobs
        entries = choices.token_logprobs(self._tokenizer, generation, positions, top)
        return await wire.JsonList().extend(entries)

    async def _part(self, generation: Generation) -> dict[str, Any]:
        return _text_part(generation.text, await self._logprobs(generation, 0))

    def _item(self, generation: Generation, part: dict[str, Any]) -> dict[str, Any]:
        is_whole = _status(generation) == "completed"
        return self._message("completed" if is_whole else "incomplete", [part])

    def _message(self, status: str, content: list[Any]) -> dict[str, Any]:
        fixed = {"id": self._item_id, "type": "message", "role": "assistant"}
        return fixed | {"status": status, "content": content}

    def _response(self, generation: Generation, item: dict[str, Any]) -> dict[str, Any]:
        status, prompt, answer = _status(generation), len(generation.prompt), len(generation.tokens)
        cache = {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0}
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": cache,
            "output_tokens": answer,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": prompt + answer,
        }
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        outcome = {"status": status, "incomplete_details": details}
        return self._header | outcome | {"output": [item], "usage": usage}


def _conversation(body: ResponseRequest) -> tuple[Chat, list[ImageInput]]:
    turns, images = [Turn("system", [body.instructions])] if body.instructions else [], []
    if isinstance(body.input, str):
        return Chat([*turns, Turn("user", [body.input])]), []
    for index, message in enumerate(body.input):
        content = message.content
        parts: list[str | None] = [content] if isinstance(content, str) else []
        for position, part in enumerate([] if isinstance(content, str) else content):
            parts.append(part.text if isinstance(part, InputText) else None)
            if isinstance(part, InputImage):
                field = f"input[{index}].content[{position}].image_url"
                images.append(ImageInput(field, part.image_url, detail_of(part.detail)))
        turns.append(Turn(template_role(message.role), parts or [""]))
    return Chat(turns), images


def _text_part(text: str, logprobs: Any) -> dict[str, Any]:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def _status(generation: Generation) -> str:
    assert generation.finish
    return _STATUS[generation.finish.reason]
