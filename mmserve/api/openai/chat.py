"""OpenAI's `/v1/chat/completions`."""

from typing import Any

from mmserve.api.fields.options import read_options
from mmserve.api.fields.schema import Count, TopLogprobCount, token_limit
from mmserve.api.http import wire
from mmserve.api.http.exchange import Reading
from mmserve.api.openai import choices
from mmserve.api.openai.messages import Conversation, Messages
from mmserve.api.openai.options import ChoiceOptions
from mmserve.api.openai.tools import written_call
from mmserve.errors import InvalidRequest
from mmserve.intake.raw_request import FieldNames
from mmserve.service import Service
from mmserve.supervisor.cursor import CallDelta, Delta
from mmserve.supervisor.journal import Generation

_UNSUPPORTED = (
    *("audio", "web_search_options", "chat_template", "documents", "echo"),
    *("add_special_tokens", "system", "instructions"),
)


class ChatRequest(Conversation, ChoiceOptions):
    messages: Messages
    max_completion_tokens: Count | None = None
    """Overrides `max_tokens`. By default, or if it equals the context's length, all that fit."""
    max_tokens: Count | None = token_limit("max_tokens")
    logprobs: bool = False
    top_logprobs: TopLogprobCount = 0
    include_reasoning: bool = True
    """False leaves the thought out of the reply."""
    separate_reasoning: bool = True


def read_chat(service: Service, data: dict[str, Any]) -> Reading:
    body = read_options(ChatRequest, service, data, _UNSUPPORTED)
    name, adapter = body.name("chatcmpl-"), body.adapter(service)
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("top_logprobs", "needs logprobs to be true")
    if service.checkpoint.thoughts and not body.separate_reasoning:
        raise InvalidRequest("separate_reasoning", "is the server's: see --reasoning-parser none")
    tools = body.tool_set()
    chat, images, videos = body.chat(body.messages, tools)
    constraint, calls = tools.constrain(body.all_formats(), service.checkpoint.tool_format)
    legacy = body.max_completion_tokens is None and body.max_tokens is not None
    cap = "max_tokens" if legacy else "max_completion_tokens"
    body.check_scoring(body.logprobs, getattr(body, cap))
    raw = body.raw(
        FieldNames("messages", "messages", cap, "min_tokens"),
        calls,
        name=name,
        prompt=chat,
        images=images,
        videos=videos,
        adapter=adapter,
        constraint=constraint,
        max_tokens=getattr(body, cap),
        **body.scoring(body.top_logprobs),
    )
    return [raw], ChatWriter(service, body, name, adapter)


class ChatWriter(choices.ChoiceWriter):
    reply_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatRequest, name: str, adapter: str | None) -> None:
        super().__init__(service, body, name, adapter)
        self._prompts = service.checkpoint.prompts
        self._alternatives = body.top_logprobs if body.logprobs else None
        self._shows_thought = body.include_reasoning and body.shows_thought

    async def _content(self, generation: Generation, delta: Delta) -> dict[str, Any]:
        said: dict[str, Any] = {"role": "assistant"} if delta.is_first else {}
        said["content"] = delta.text or (None if generation.tool_calls else "")
        if delta.reasoning and self._shows_thought:
            said["reasoning_content"] = said["reasoning"] = delta.reasoning
        if delta.calls:
            said["tool_calls"] = [self._call(each) for each in delta.calls]
        content = {"delta" if self.stream else "message": said}
        if (top := self._alternatives) is not None:
            entries = choices.token_logprobs(
                self._tokenizer, generation, delta.positions, top, self._names_by_id
            )
            content["logprobs"] = {"content": await wire.JsonList().extend(entries)}
        return content

    def _call(self, delta: CallDelta) -> dict[str, Any]:
        index: dict[str, Any] = {"index": delta.number} if self.stream else {}
        if delta.is_first:
            return index | written_call(delta.call, delta.arguments)
        return index | {"function": {"arguments": delta.arguments}}

    async def _about_the_prompt(self, generation: Generation) -> dict[str, Any]:
        about: dict[str, Any] = {}
        if self._wants_ids:
            about["prompt_token_ids"] = self._prompts.visible_ids(
                generation.prompt, generation.prepared.request.images
            )
        if (top := self._prompt_alternatives) is not None:
            scores = await choices.prompt_logprobs(self._tokenizer, generation, top)
            about["prompt_logprobs"] = scores
        return about
