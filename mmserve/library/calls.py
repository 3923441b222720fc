"""One call of the Python API, from its arguments through the validator to its answer."""

import asyncio
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

from mmserve.api.fields.constraints import GrammarFields, Option, one_constraint
from mmserve.api.fields.options import CoreOptions, read_options
from mmserve.api.fields.processing import DetailName, detail_of
from mmserve.api.fields.schema import Count, ListOf, Schema, TopLogprobCount
from mmserve.api.fields.thinking import ThinkingOptions
from mmserve.api.fields.validation import validate
from mmserve.api.openai.messages import Conversation, Messages
from mmserve.api.openai.options import ScoringOptions
from mmserve.api.openai.tools import ChatTools
from mmserve.api.sglang.rows import DEFAULT_MAX_NEW_TOKENS
from mmserve.errors import InvalidRequest
from mmserve.intake.quota import Lease
from mmserve.intake.raw_request import FieldNames, ImageInput, RawRequest, Source, VideoInput
from mmserve.library.answers import Answer, OnText
from mmserve.library.images import image_source, is_image_part, video_source
from mmserve.library.results import Results
from mmserve.library.values import plain
from mmserve.service import Service
from mmserve.settings import Settings
from mmserve.supervisor.cursor import Cursor
from mmserve.supervisor.journal import Call
from mmserve.text.conversation import Chat

_DETAILED_PARTS = ("image_url", "input_image", "file", "input_file")
_MEDIA = {"images", "videos"}
_CHAT_OPTIONS = (*ChatTools.model_fields, *ThinkingOptions.model_fields)


class _Options(CoreOptions, GrammarFields, ScoringOptions):
    adapter: str | None = None
    detail: DetailName = "auto"
    max_tokens: Count | None = None
    choice: ListOf[str] | None = None
    top_logprobs: TopLogprobCount = 0

    @property
    def is_scored(self) -> bool:
        return bool(self.top_logprobs or self.logprob_token_ids) or self.prompt_logprobs is not None

    def all_grammars(self) -> list[Option]:
        return [*self.grammar_options(), ("choice", "choice", self.choice)]


class _Chat(_Options, Conversation):
    messages: Messages


class _Prompt(Schema):
    prompt: str | ListOf[int]


Prepared = tuple[RawRequest, _Options]
Prepare = Callable[[Service, Any, dict[str, Any]], Prepared]


async def answers(
    service: Service, prepare: Prepare, prompt: Any, given: dict[str, Any], on_text: OnText | None
) -> list[Answer]:
    """Cancelling it aborts the requests, and so does the failure of any."""
    with service.lease() as lease:
        call, options = await _submit(service, partial(prepare, service, prompt, given), lease)
        cursors = [Cursor() for _ in call.generations]
        async for generation in call.updates():
            if generation.finish and generation.finish.error:
                raise generation.finish.error
            if on_text and (delta := cursors[generation.index].advance(generation)) and delta.text:
                on_text(generation.index, delta.text)
        tokenizer = service.checkpoint.tokenizer
        results = Results(tokenizer, options.top_logprobs, options.prompt_logprobs)
        made = map(results.answer, call.generations)
        # A million logprobs would hold up every other call's tokens.
        return await asyncio.to_thread(lambda: list(made)) if options.is_scored else list(made)


async def _submit(
    service: Service, prepare: Callable[[], Prepared], lease: Lease
) -> tuple[Call, _Options]:
    raw, options = await asyncio.to_thread(prepare)
    lease.take(size=sum(map(len, _sources(raw))))
    return await service.submit([raw], lease), options


def prepare_generate(service: Service, prompt: Any, given: dict[str, Any]) -> Prepared:
    options, images, videos = _read_options(given, service.settings)
    raw = options.raw_request(
        name=uuid.uuid4().hex,
        fields=_field_names("prompt"),
        prompt=validate(_Prompt, {"prompt": plain(prompt, "prompt")}).prompt,
        images=images,
        videos=videos,
        adapter=options.adapter,
        constraint=one_constraint(options.all_grammars()),
        text_rules=options.text_rules(),
        max_tokens=options.max_tokens,
        default_max_tokens=DEFAULT_MAX_NEW_TOKENS,
        **options.scoring(options.top_logprobs),
    )
    return raw, options


def prepare_chat(service: Service, messages: Any, given: dict[str, Any]) -> Prepared:
    fields = {key: plain(given[key], key) for key in _CHAT_OPTIONS if key in given}
    others = {key: value for key, value in given.items() if key not in fields}
    options, loose_images, loose_videos = _read_options(others, service.settings)
    fields |= options.model_dump(exclude_unset=True)
    fields["messages"] = _read_messages(messages, options, service.settings)
    body = read_options(_Chat, service, fields)
    tools = body.tool_set()
    chat, images, videos = body.chat(body.messages, tools)
    constraint, calls = tools.constrain(body.all_grammars(), service.checkpoint.tool_format)
    raw = body.raw_request(
        name=uuid.uuid4().hex,
        fields=_field_names("messages"),
        prompt=chat,
        images=images,
        videos=videos,
        adapter=body.adapter,
        constraint=constraint,
        text_rules=body.text_rules(calls=calls),
        max_tokens=body.max_tokens,
        **body.scoring(body.top_logprobs),
    )
    if loose_images or loose_videos:
        _put_before_the_question(raw, loose_images, loose_videos)
    return raw, body


def _read_messages(messages: Any, options: _Options, settings: Settings) -> Any:
    """As the chat route takes them, with each image object read."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, list | tuple) or not all(isinstance(m, dict) for m in messages):
        raise InvalidRequest("messages", "should be a string, or a list of dictionaries")

    def read_part(part: Any, field: str) -> Any:
        if is_image_part(part, field):
            return _image(part, field, options, settings)
        return _with_detail(part, options.detail)

    turns = []
    for at, message in enumerate(messages):
        if is_image_part(content := message.get("content"), f"messages[{at}].content"):
            content = [content]
        if isinstance(content, list | tuple):
            parts = [read_part(p, f"messages[{at}].content[{i}]") for i, p in enumerate(content)]
            message = message | {"content": parts}
        if isinstance(images := message.get("images"), list | tuple):
            own = (
                {"type": "image_url", "image_url": x} if isinstance(x, str) else x for x in images
            )
            message = message | {"images": [_with_detail(each, options.detail) for each in own]}
        turns.append(message)
    return plain(turns, "messages")


def _with_detail(part: Any, detail: DetailName) -> Any:
    """For an image or a file that states none, in the part or beside its URL."""
    if not isinstance(part, dict) or part.get("type") not in _DETAILED_PARTS:
        return part
    inner = part.get("image_url") or part.get("file")
    return part if isinstance(inner, dict) and inner.get("detail") else {"detail": detail} | part


def _put_before_the_question(
    raw: RawRequest, images: list[ImageInput], videos: list[VideoInput]
) -> None:
    """Not into the messages, where they would shift the parts that an error names."""
    chat = cast(Chat, raw.prompt)
    last = max((at for at, turn in enumerate(chat.turns) if turn.role == "user"), default=None)
    if last is None:
        field = "images" if images else "videos"
        raise InvalidRequest(field, "there is no user message to put them in")
    earlier = chat.media[: sum(turn.parts.count(None) for turn in chat.turns[:last])]
    kinds = ["image"] * len(images) + ["video"] * len(videos)
    chat.turns[last].parts[:0] = [None] * len(kinds)
    raw.prompt = chat._replace(media=[*earlier, *kinds, *chat.media[len(earlier) :]])
    first_image, first_video = earlier.count("image"), earlier.count("video")
    raw.images[first_image:first_image] = images
    raw.videos[first_video:first_video] = videos


def _read_options(
    given: dict[str, Any], settings: Settings
) -> tuple[_Options, list[ImageInput], list[VideoInput]]:
    if unknown := given.keys() - _Options.model_fields.keys() - _MEDIA:
        raise InvalidRequest(min(unknown), "is not an option of this call")
    options = validate(_Options, {k: plain(v, k) for k, v in given.items() if k not in _MEDIA})
    images = [_image(each, at, options, settings) for at, each in _listed(given, "images")]
    videos = [
        VideoInput(at, video_source(each, at, settings)) for at, each in _listed(given, "videos")
    ]
    return options, images, videos


def _listed(given: dict[str, Any], name: str) -> list[tuple[str, object]]:
    """Each with its field. One may stand for a list of one."""
    items = given.get(name)
    if not isinstance(items, list | tuple):
        items = [] if items is None else [items]
    return [(f"{name}[{at}]", item) for at, item in enumerate(items)]


def _sources(raw: RawRequest) -> Iterator[Source]:
    yield from (image.source for image in raw.images)
    for _, source in raw.videos:
        yield from [source] if isinstance(source, Source) else source


def _image(image: object, field: str, options: _Options, settings: Settings) -> ImageInput:
    return ImageInput(field, image_source(image, field, settings), detail_of(options.detail))


def _field_names(prompt: str) -> FieldNames:
    return FieldNames(
        prompt, "images", "max_tokens", "min_tokens", adapter="adapter", videos="videos"
    )
