"""The body of a chat request, and its parts."""

import mimetypes
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import pybase64

from mmserve_vision.formats import recognise

_MIME_TYPES = {"JPEG 2000": "image/jp2", "PDF": "application/pdf"}


def data_url(content: bytes, name: str) -> str:
    if format := recognise(content):
        kind = _MIME_TYPES.get(format, f"image/{format.lower()}")
    else:
        kind = mimetypes.guess_type(name)[0] or "application/octet-stream"
    return f"data:{kind};base64,{pybase64.b64encode_as_string(content)}"


def valid_unicode(text: str) -> str:
    """A command line's undecodable bytes arrive as surrogates, which UTF-8 cannot carry."""
    return text.encode(errors="replace").decode()


def image_part(url: object, detail: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def video_part(url: object) -> dict[str, Any]:
    return {"type": "video_url", "video_url": {"url": url}}


def schema_format(schema: Mapping[str, Any], name: str = "answer") -> dict[str, Any]:
    """The `response_format` of an answer that follows this schema."""
    return {"type": "json_schema", "json_schema": {"name": name, "schema": schema}}


def user_turn(images: Sequence[str], text: str, detail: str = "auto") -> dict[str, Any]:
    parts = [image_part(url, detail) for url in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": valid_unicode(text)}]}


def chat_body(model: str, messages: Sequence[dict[str, Any]], **fields: Any) -> bytes:
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    return msgspec.json.encode({"model": model, "messages": messages, **streaming, **fields})
