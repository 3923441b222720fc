"""OpenAI's `/v1/responses`, without state: each call brings its whole conversation."""

import time
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from mmserve.api.fields.constraints import TextFormat
from mmserve.api.fields.options import Options, read_options
from mmserve.api.fields.parts import (
    FEW_PARTS,
    NO_STATE,
    Content,
    Media,
    by_kind,
    null_is_empty,
    read_parts,
)
from mmserve.api.fields.schema import Count, ListOf, Schema, TopLogprobCount, few_keys, token_limit
from mmserve.api.fields.sizes import refuse_large
from mmserve.api.fields.thinking import ThinkingOptions
from mmserve.api.fields.tool_set import ToolSet
from mmserve.api.http.exchange import Reading
from mmserve.api.openai.messages import Role, Said
from mmserve.api.openai.response_writer import ResponseWriter
from mmserve.api.openai.tools import ResponseTools
from mmserve.errors import InvalidRequest
from mmserve.intake.raw_request import FieldNames, ImageInput, VideoInput
from mmserve.service import Service
from mmserve.text.conversation import Chat, PastCall, Turn

_STATEFUL = (
    *("store", "previous_response_id", "conversation", "background", "prompt"),
    "context_management",
)
_UNSUPPORTED = (
    *("moderation", "messages", "system", "response_format"),
    *("logprob_token_ids", "return_tokens_as_token_ids"),
)
_REPEATED = (
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature"),
    *("top_logprobs", "top_p", "truncation"),
)
_AS_WRITTEN = {"text": {"format": {"type": "text"}}, "tools": [], "tool_choice": "auto"}
_TYPED_ITEMS = ("reasoning", "function_call", "function_call_output")
_LOGPROBS = "message.output_text.logprobs"
_FIELDS = FieldNames("input", "input", "max_output_tokens", "min_tokens", videos="input")


def _refuse_other_items(kind: Any) -> Any:
    if kind == "item_reference":
        raise ValueError(NO_STATE)
    if kind != "message":
        raise ValueError(
            "should be 'message', 'reasoning', 'function_call' or 'function_call_output'"
        )
    return kind


def _item_tag(item: Any) -> Any:
    """A message needs no type."""
    kind = item.get("type") if isinstance(item, dict) else None
    return kind if kind in _TYPED_ITEMS else "message"


class MessageType(Schema):
    type: Annotated[Literal["message"], BeforeValidator(_refuse_other_items)] = "message"


class InputMessage(Said, MessageType):
    """The type is checked first, which tells most about an item of another one."""

    role: Role


class ReasoningText(Schema):
    text: str


class ReasoningItem(Schema):
    type: Literal["reasoning"]
    content: ListOf[ReasoningText] = Field([])
    summary: ListOf[ReasoningText] = Field([])

    def text(self) -> str:
        return "\n\n".join(part.text for part in self.content or self.summary)


class FunctionCall(Schema):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class FunctionCallOutput(Schema):
    type: Literal["function_call_output"]
    call_id: str
    output: Content

    _null_is_empty = null_is_empty("output")


Item = Annotated[
    Annotated[InputMessage, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[FunctionCall, Tag("function_call")]
    | Annotated[FunctionCallOutput, Tag("function_call_output")],
    Discriminator(_item_tag),
]


class TextOptions(Schema):
    format: TextFormat = TextFormat(type="text")


class ResponseRequest(Options, ResponseTools, ThinkingOptions):
    input: Annotated[
        Annotated[str, Field(min_length=1)] | Annotated[ListOf[Item], Field(min_length=1)],
        FEW_PARTS,
    ]
    instructions: str | None = None
    max_output_tokens: Count | None = token_limit("max_output_tokens")
    n: Literal[1] = 1
    include: ListOf[str] = Field([])
    top_logprobs: TopLogprobCount = 0
    metadata: Annotated[dict[str, str], few_keys(64)] = Field({})
    text: TextOptions = TextOptions()
    truncation: Literal["disabled"] = "disabled"


def read_response(service: Service, data: dict[str, Any]) -> Reading:
    for name in _STATEFUL:
        if data.get(name):
            raise InvalidRequest(name, NO_STATE)
    for name in "metadata", *_AS_WRITTEN:  # the reply repeats them
        refuse_large(name, data.get(name))
    body = read_options(ResponseRequest, service, data, _UNSUPPORTED)
    name, adapter, tools = body.name("resp_"), body.adapter(service), body.tool_set()
    formats = body.formats(body.text.format.option("text.format"))
    constraint, calls = tools.constrain(formats, service.checkpoint.tool_format)
    wants_logprobs = _LOGPROBS in body.include or body.top_logprobs > 0
    if wants_logprobs and calls:
        field = "top_logprobs" if body.top_logprobs else "include"
        raise InvalidRequest(field, "a function call has no place for logprobs; use chat")
    chat, images, videos = _conversation(body, tools)
    raw = body.raw(
        _FIELDS,
        calls,
        name=name,
        prompt=chat,
        images=images,
        videos=videos,
        adapter=adapter,
        constraint=constraint,
        max_tokens=body.max_output_tokens,
        top_logprobs=body.top_logprobs,
    )
    header = {
        "id": name,
        "object": "response",
        "created_at": int(time.time()),
        "model": adapter or service.settings.model_name,
        "error": None,
        "store": False,
        "reasoning": {"effort": body.effort, "summary": None},
        **{key: data.get(key) or default for key, default in _AS_WRITTEN.items()},
        **{key: getattr(body, key) for key in _REPEATED},
    }
    alternatives = body.top_logprobs if wants_logprobs else None
    return [raw], ResponseWriter(header, service.checkpoint.tokenizer, alternatives, body.stream)


def _conversation(
    body: ResponseRequest, tools: ToolSet
) -> tuple[Chat, list[ImageInput], list[VideoInput]]:
    """A thought, a message and calls that follow each other are one turn of the assistant's."""
    turns = [Turn("system", [body.instructions])] if body.instructions else []
    media: Media = []
    calls: list[PastCall] = []  # those of the last turn, if it is the assistant's
    if isinstance(body.input, str):
        turns.append(Turn("user", [body.input]))
    previous = None
    for index, item in enumerate([] if isinstance(body.input, str) else body.input):
        field = f"input[{index}]"
        if isinstance(item, ReasoningItem):
            turns.append(Turn("assistant", [""], calls=(calls := []), reasoning=item.text()))
        elif isinstance(item, FunctionCall):
            if not turns or turns[-1].role != "assistant":
                turns.append(Turn("assistant", [""], calls=(calls := [])))
            calls.append(PastCall(item.call_id, item.name, item.arguments))
        elif isinstance(item, FunctionCallOutput):
            parts = read_parts(item.output, f"{field}.output", media)
            turns.append(Turn("tool", parts, call_id=item.call_id))
        else:
            turn = item.turn(field, media)
            if item.role == "assistant" and isinstance(previous, ReasoningItem):
                turns[-1] = turns[-1]._replace(parts=turn.parts)
            else:
                turns.append(turn._replace(calls=(calls := [])))
        previous = item
    kinds, images, videos = by_kind(media)
    variables, budget = body.variables(), body.thought_budget()
    chat = Chat(turns, True, False, variables, tools.definitions, kinds, budget)
    return chat, images, videos
