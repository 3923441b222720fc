"""OpenAI's `/v1/chat/completions`."""

import time
import uuid
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from mmserve.api import wire
from mmserve.api.body import refuse_unsupported, validate
from mmserve.api.constraints import GrammarFields, ResponseFormat, StructuredOutputs, one_constraint
from mmserve.errors import InvalidRequest
from mmserve.intake.draft import (
    CacheSalt,
    Chat,
    Count,
    DetailName,
    Draft,
    FieldNames,
    ImageInput,
    ListOf,
    SamplingFields,
    Schema,
    Seed,
    TopLogprobCount,
    Turn,
    detail_of,
)
from mmserve.service import Service
from mmserve.supervisor.journal import Generation

_MAX_PARTS = 32768
_UNSUPPORTED = (
    *("tools", "functions", "audio", "web_search_options", "guided_json"),
    *("guided_regex", "guided_choice", "guided_grammar", "bad_words"),
    *("allowed_token_ids", "prompt_logprobs", "chat_template", "chat_template_kwargs", "echo"),
    *("continue_final_message", "mm_processor_kwargs", "use_beam_search"),
    *("truncate_prompt_tokens", "return_token_ids", "custom_logit_processor"),
    *("logits_processors", "documents", "stop_regex", "structural_tag", "add_special_tokens"),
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
    role: Literal["system", "developer", "user", "assistant"]
    content: str | ListOf[Part]
    name: str | None = None
    tool_calls: Annotated[list[Any], Field(max_length=0)] | None = None


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


def _few_parts(messages: Any) -> Any:
    """Counted first, since a million would take seconds to validate."""
    if isinstance(messages, list):
        contents = (each.get("content") for each in messages if isinstance(each, dict))
        parts = sum(len(content) for content in contents if isinstance(content, list))
        if len(messages) + parts > _MAX_PARTS:
            raise ValueError(f"has over {_MAX_PARTS} messages and parts")
    return messages


class ChatRequest(SamplingFields, GrammarFields):
    model: str | None = None
    lora_path: str | None = None
    cache_salt: CacheSalt | None = None
    messages: Annotated[ListOf[ChatMessage], Field(min_length=1), BeforeValidator(_few_parts)]
    max_completion_tokens: Count | None = None
    max_tokens: Count | None = None
    min_tokens: Count = 0
    seed: Seed | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobCount = 0
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False
    add_generation_prompt: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    tool_choice: Literal["none", "auto"] = "none"


class ChatCompletion:
    rows_fail_alone = False  # the protocol has no finish reason for a failure

    def __init__(self, service: Service, data: dict[str, Any]) -> None:
        refuse_unsupported(data, _UNSUPPORTED)
        given = {key: value for key, value in data.items() if value is not None}
        self._body = body = validate(ChatRequest, service.checkpoint.suggested_sampling | given)
        adapter = body.lora_path or _named_adapter(body.model, service)
        model = adapter or service.settings.model_name
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequest("top_logprobs", "needs logprobs to be true")
        self._tokenizer = service.checkpoint.tokenizer
        name = f"chatcmpl-{uuid.uuid4().hex}"
        self._header = {"id": name, "created": int(time.time()), "model": model}
        self._sent: dict[int, tuple[int, int]] = {}  # characters and tokens, by choice
        self.drafts, self.stream = [_draft(name, body, adapter)], body.stream
        body.messages = []

    async def reply(self, generations: list[Generation]) -> Any:
        choices = []
        for generation in generations:
            message = {"role": "assistant", "content": generation.text}
            choices.append(await self._choice(generation, 0) | {"message": message})
        content = {"object": "chat.completion", "choices": choices, "usage": _usage(generations)}
        return self._header | content

    async def events(self, generation: Generation) -> bytes:
        is_first = generation.index not in self._sent
        characters, tokens = self._sent.get(generation.index, (0, 0))
        text = generation.text[characters:]
        if not text and not generation.finish:
            return b""
        self._sent[generation.index] = characters + len(text), len(generation.tokens)
        usage = _usage([generation]) if self._body.stream_options.continuous_usage_stats else None
        choice = await self._choice(generation, tokens)
        choice["delta"] = {"role": "assistant", "content": text} if is_first else {"content": text}
        return self._chunk([choice], usage)

    def closing_events(self, generations: list[Generation]) -> bytes:
        if not self._body.stream_options.include_usage:
            return b""
        return self._chunk([], _usage(generations))

    def _chunk(self, choices: list[Any], usage: Any) -> bytes:
        content = {"object": "chat.completion.chunk", "choices": choices, "usage": usage}
        return wire.event(self._header | content)

    async def _choice(self, generation: Generation, first_token: int) -> dict[str, Any]:
        reason, logprobs = generation.finish and generation.finish.reason, None
        if self._body.logprobs:
            positions = range(first_token, len(generation.tokens))
            entries = (self._entry_with_top(generation, at) for at in positions)
            logprobs = {"content": await wire.JsonList().extend(entries)}
        return {"index": generation.index, "finish_reason": reason, "logprobs": logprobs}

    def _entry_with_top(self, generation: Generation, at: int) -> dict[str, Any]:
        entry = self._entry(generation.tokens[at], generation.logprobs[at])
        top = generation.top[at] if generation.top else ()
        return entry | {"top_logprobs": [self._entry(*pair) for pair in top]}

    def _entry(self, id: int, logprob: float) -> dict[str, Any]:
        return {
            "token": self._tokenizer.token_text(id),
            "bytes": list(self._tokenizer.token_bytes(id)),
            "logprob": wire.finite(logprob),
        }


def _named_adapter(model: str | None, service: Service) -> str | None:
    """With no adapters, any name means the base model. With some, a misspelt one must not."""
    base, adapters = service.settings.model_name, service.adapters
    if not model or model == base:
        return None
    if model in adapters:
        return model
    for prefix in (f"{base}:", "base:"):
        if model.startswith(prefix):
            return model.removeprefix(prefix)
    return model if adapters.are_enabled else None


def _draft(name: str, body: ChatRequest, adapter: str | None) -> Draft:
    turns, images = [], []
    for index, message in enumerate(body.messages):
        content = message.content
        parts: list[str | None] = [content] if isinstance(content, str) else []
        for position, part in enumerate([] if isinstance(content, str) else content):
            parts.append(part.text if isinstance(part, TextPart) else None)
            if isinstance(part, ImagePart):
                field, image = f"messages[{index}].content[{position}].image_url", part.image_url
                images.append(ImageInput(field, image.url, detail_of(image.detail)))
        role = "system" if message.role == "developer" else message.role
        turns.append(Turn(role, parts or [""], message.name))
    legacy = body.max_completion_tokens is None and body.max_tokens is not None
    return Draft(
        name=name,
        fields=FieldNames(
            prompt="messages",
            images="messages",
            max_tokens="max_tokens" if legacy else "max_completion_tokens",
            min_tokens="min_tokens",
            adapter="lora_path" if body.lora_path else "model",
        ),
        prompt=Chat(turns, body.add_generation_prompt),
        images=images,
        adapter=adapter,
        constraint=one_constraint(
            [
                body.response_format.option("response_format"),
                *body.structured_outputs.options("structured_outputs"),
                *body.grammar_options(),
            ]
        ),
        cache_salt=body.cache_salt,
        sampling=body,
        max_tokens=body.max_tokens if legacy else body.max_completion_tokens,
        min_tokens=body.min_tokens,
        seed=None if body.seed == -1 else body.seed,
        keep_stop=body.include_stop_str_in_output or body.no_stop_trim,
        top_logprobs=body.top_logprobs,
    )


def _usage(generations: list[Generation]) -> dict[str, Any]:
    first = generations[0]
    completion = sum(len(generation.tokens) for generation in generations)
    return {
        "prompt_tokens": len(first.prompt),
        "completion_tokens": completion,
        "total_tokens": len(first.prompt) + completion,
        "prompt_tokens_details": {
            "cached_tokens": first.cached_tokens,
            "image_tokens": first.image_tokens,
        },
    }
