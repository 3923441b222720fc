"""OpenAI's `/v1/chat/completions`."""

import time
import uuid
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from mmserve.api import choices, wire
from mmserve.api.constraints import GrammarFields, ResponseFormat, StructuredOutputs, one_constraint
from mmserve.api.options import FEW_PARTS, ChoiceOptions, Role, read_options, template_role
from mmserve.errors import InvalidRequest
from mmserve.intake.draft import (
    Chat,
    Count,
    DetailName,
    Draft,
    FieldNames,
    ImageInput,
    ListOf,
    Schema,
    TopLogprobCount,
    Turn,
    Variable,
    detail_of,
    few_keys,
)
from mmserve.service import Service
from mmserve.supervisor.journal import Generation

_UNSUPPORTED = (
    *("audio", "web_search_options", "chat_template", "documents", "echo"),
    "add_special_tokens",
)


class TextPart(Schema):
    type: Literal["text"]
    text: str


class ImageUrl(Schema):
    url: str
    detail: DetailName = "auto"

    @model_validator(mode="before")
    @classmethod
    def _from_string(cls, data: Any) -> Any:
        return {"url": data} if isinstance(data, str) else data


class ImagePart(Schema):
    type: Literal["image_url"]
    image_url: ImageUrl


Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]


class ChatMessage(Schema):
    role: Role
    content: str | ListOf[Part]
    name: str | None = None
    tool_calls: Annotated[list[Any], Field(max_length=0)] | None = None


Messages = Annotated[ListOf[ChatMessage], Field(min_length=1), FEW_PARTS]


class Conversation(Schema):
    """How the chat template is to write the messages."""

    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Annotated[dict[str, Variable], few_keys(64)] = Field({})

    def chat(self, messages: list[ChatMessage]) -> tuple[Chat, list[ImageInput]]:
        continues, opens = self.continue_final_message, self.add_generation_prompt
        if continues and opens:
            raise InvalidRequest("continue_final_message", "needs add_generation_prompt false")
        turns, images = [], []
        for index, message in enumerate(messages):
            content = message.content
            parts: list[str | None] = [content] if isinstance(content, str) else []
            for position, part in enumerate([] if isinstance(content, str) else content):
                parts.append(part.text if isinstance(part, TextPart) else None)
                if isinstance(part, ImagePart):
                    field = f"messages[{index}].content[{position}].image_url"
                    image = part.image_url
                    images.append(ImageInput(field, image.url, detail_of(image.detail)))
            turns.append(Turn(template_role(message.role), parts or [""], message.name))
        if continues and turns[-1].parts[-1] is None:
            raise InvalidRequest("continue_final_message", "needs the last message to end in text")
        opens = not continues if opens is None else opens
        return Chat(turns, opens, continues, tuple(self.chat_template_kwargs.items())), images


class ChatRequest(Conversation, ChoiceOptions, GrammarFields):
    messages: Messages
    max_completion_tokens: Count | None = None
    max_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobCount = 0
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    tool_choice: Literal["none", "auto"] = "none"


class ChatCompletion:
    rows_fail_alone = False  # the protocol has no finish reason for a failure

    def __init__(self, service: Service, data: dict[str, Any]) -> None:
        self._body = body = read_options(ChatRequest, service, data, _UNSUPPORTED)
        adapter = body.adapter(service)
        model = adapter or service.settings.model_name
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequest("top_logprobs", "needs logprobs to be true")
        self._tokenizer, self._prompts = service.checkpoint.tokenizer, service.checkpoint.prompts
        name = f"chatcmpl-{uuid.uuid4().hex}"
        self._header = {"id": name, "created": int(time.time()), "model": model}
        self._sent: dict[int, tuple[int, int]] = {}  # characters and tokens, by choice
        self.drafts, self.stream = [_draft(name, body, adapter)], body.stream
        body.messages = []

    async def reply(self, generations: list[Generation]) -> Any:
        written, first = [], generations[0]
        for generation in generations:
            message = {"role": "assistant", "content": generation.text}
            written.append(await self._choice(generation, 0) | {"message": message})
        usage = choices.usage(generations, self._body.n)
        content: dict[str, Any] = {"object": "chat.completion", "choices": written, "usage": usage}
        if (top := self._body.prompt_logprobs) is not None:
            content["prompt_logprobs"] = await choices.prompt_logprobs(self._tokenizer, first, top)
        return self._header | content | self._prompt_ids(first)

    async def events(self, generation: Generation) -> bytes:
        is_first = generation.index not in self._sent
        characters, tokens = self._sent.get(generation.index, (0, 0))
        text = generation.text[characters:]
        if not text and not generation.finish:
            return b""
        opening = {} if self._sent else self._prompt_ids(generation)
        self._sent[generation.index] = characters + len(text), len(generation.tokens)
        wants_usage = self._body.stream_options.continuous_usage_stats
        usage = choices.usage([generation]) if wants_usage else None
        choice = await self._choice(generation, tokens)
        choice["delta"] = {"role": "assistant", "content": text} if is_first else {"content": text}
        return self._chunk([choice], usage, **opening)

    def closing_events(self, generations: list[Generation]) -> bytes:
        if not self._body.stream_options.include_usage:
            return b""
        return self._chunk([], choices.usage(generations, self._body.n))

    def _chunk(self, written: list[Any], usage: Any, **more: Any) -> bytes:
        content = {"object": "chat.completion.chunk", "choices": written, "usage": usage, **more}
        return wire.event(self._header | content)

    def _prompt_ids(self, generation: Generation) -> dict[str, Any]:
        if not self._body.return_token_ids:
            return {}
        return {"prompt_token_ids": self._prompts.visible_ids(generation.prompt)}

    async def _choice(self, generation: Generation, first_token: int) -> dict[str, Any]:
        body = self._body
        choice = choices.choice(generation, body.stop_token_ids)
        if body.return_token_ids:
            choice["token_ids"] = generation.tokens[first_token:].tolist()
        if body.logprobs:
            positions, top = range(first_token, len(generation.tokens)), body.top_logprobs
            entries = choices.token_logprobs(self._tokenizer, generation, positions, top)
            choice["logprobs"] = {"content": await wire.JsonList().extend(entries)}
        return choice


def _draft(name: str, body: ChatRequest, adapter: str | None) -> Draft:
    chat, images = body.chat(body.messages)
    legacy = body.max_completion_tokens is None and body.max_tokens is not None
    cap = "max_tokens" if legacy else "max_completion_tokens"
    return body.draft(
        adapter,
        FieldNames("messages", "messages", cap, "min_tokens"),
        name=name,
        prompt=chat,
        images=images,
        constraint=one_constraint(
            [
                body.response_format.option("response_format"),
                *body.structured_outputs.options("structured_outputs"),
                *body.grammar_options(),
            ]
        ),
        max_tokens=getattr(body, cap),
        **body.scoring(body.top_logprobs),
    )
