"""vLLM's `/tokenize` and `/detokenize`."""

import asyncio
import uuid
from functools import partial
from typing import Any

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from mmserve.api.fields.media import refuse_loose_media
from mmserve.api.fields.processing import ProcessorOptions
from mmserve.api.fields.schema import ListOf, Schema
from mmserve.api.fields.validation import UNSUPPORTED_EVERYWHERE, refuse_unsupported, validate
from mmserve.api.http import wire
from mmserve.api.http.body import read_body
from mmserve.api.http.openapi import takes
from mmserve.api.http.query import Work, answer_query
from mmserve.api.openai.messages import Conversation, Messages
from mmserve.errors import InvalidRequest
from mmserve.intake.prompt import out_of_range
from mmserve.intake.quota import Lease
from mmserve.intake.raw_request import FieldNames, RawRequest
from mmserve.service import Service
from mmserve_vision.layout import Layout

_UNSUPPORTED = (*UNSUPPORTED_EVERYWHERE, "chat_template", "documents")


class TokenizeRequest(Conversation):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool = True
    mm_processor_kwargs: ProcessorOptions = ProcessorOptions()
    return_token_strs: bool = False
    """Adds each token's spelling."""
    return_image_regions: bool = False
    """Adds `images`, with each one's `width`, `height`, `tokens`, `views` and `resized`. A view is
    one scale's list of tiles, each as `[left, top, right, bottom]` in the upright image's pixels.
    What no tile covers was cropped. `resized` has each view's width and height, in which
    Qwen2.5-VL's boxes are measured. It also adds `videos`, with each one's `tokens`, `resized` and
    the numbers of its chosen `frames`."""


class DetokenizeRequest(Schema):
    tokens: ListOf[int]


def token_routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/tokenize", **takes(TokenizeRequest))
    async def tokenize(request: Request) -> Response:
        """The ids of a raw prompt, or of a conversation with its images."""
        return await answer_query(request, service, _read_prompt)

    @router.post("/detokenize", **takes(DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        """The text of some ids, with its special tokens."""
        with service.lease(request.scope["origin"]) as lease:
            read = partial(validate, DetokenizeRequest)
            body = await read_body(request, lease, service.settings, read)
            return wire.json_response({"prompt": await _detokenize(service, body.tokens)})

    return router


def _read_prompt(service: Service, data: dict[str, Any]) -> Work:
    refuse_unsupported(data, _UNSUPPORTED)
    refuse_loose_media(data)
    body = validate(TokenizeRequest, data)
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequest("prompt", "give either prompt or messages")
    if body.messages:
        refuse_unsupported(data, ["add_special_tokens"])  # as chat does
    else:
        refuse_unsupported(data, ["tools"])
    tools = body.tool_set()
    text = body.prompt or ""
    prompt, images, videos = body.chat(body.messages, tools) if body.messages else (text, [], [])
    field = "messages" if body.messages else "prompt"
    raw = RawRequest(
        name=f"tokenize-{uuid.uuid4().hex}",
        fields=FieldNames(field, field, "", ""),
        prompt=prompt,
        images=images,
        videos=videos,
        processing=body.mm_processor_kwargs.processing(),
        add_special_tokens=body.add_special_tokens or bool(body.messages),
        max_tokens=0,
    )
    return partial(_tokenize, service, raw, body)


async def _tokenize(service: Service, raw: RawRequest, body: TokenizeRequest, lease: Lease) -> Any:
    checkpoint, names = service.checkpoint, None
    ids, layouts = await service.tokenize(raw, lease)
    if body.return_token_strs:
        names = await wire.JsonList().extend(map(checkpoint.tokenizer.token_name, ids))
    context = service.max_model_len
    reply = {"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": names}
    if body.return_image_regions:
        reply["images"] = [_describe(service, layout) for layout in layouts if not layout.clip]
        reply["videos"] = [
            {"frames": layout.clip.frames, "resized": layout.clip.size, "tokens": layout.tokens}
            for layout in layouts
            if layout.clip
        ]
    return reply


def _describe(service: Service, layout: Layout) -> dict[str, Any]:
    vision, (width, height) = service.checkpoint.spec.vision, layout.size
    assert vision
    return {
        "width": width,
        "height": height,
        "tokens": layout.tokens,
        "views": vision.regions(layout),
        "resized": [view.resizes[-1] for view in layout.views],
    }


async def _detokenize(service: Service, ids: list[int]) -> str:
    tokenizer, spec = service.checkpoint.tokenizer, service.checkpoint.spec
    if len(ids) > spec.context_length:
        raise InvalidRequest(
            "tokens", f"has more than the context's {spec.context_length} (--context-length)"
        )
    for id in set(ids) - tokenizer.ids - {tokenizer.marker_id}:
        if not 0 <= id < spec.decoder.vocab_size:
            raise InvalidRequest("tokens", out_of_range(id, spec.decoder.vocab_size))
    return await asyncio.to_thread(tokenizer.decode, ids)
