"""What a server sends back: its records, its stream of events and its errors."""

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import httpx
import msgspec

_QUOTED_CHARACTERS = 300


class CallFailed(Exception):
    """There is no complete answer. The message says why, for a person."""

    def naming(self, *turns: Sequence[str]) -> str:
        """The message, with these names for the images of each of a conversation's turns."""
        message = str(self)
        for turn, images in enumerate(turns):
            for position, image in enumerate(images):
                message = message.replace(f"messages[{turn}].content[{position}].image_url", image)
        return message


class Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class Delta(NamedTuple):
    text: str
    finish_reason: str | None
    usage: Usage | None
    thought: str = ""


class ModelInfo(msgspec.Struct, frozen=True):
    """What mmserve tells of its model. Other servers leave the defaults."""

    weights_fingerprint: str | None = None
    adapter_fingerprints: dict[str, str] = {}
    reasoning_parser: str | None = None
    model_type: str | None = None


class ServerInfo(msgspec.Struct, frozen=True):
    device: str | None = None
    context_length: int | None = None
    max_total_num_tokens: int | None = None


class ImageRegions(msgspec.Struct):
    width: int
    height: int
    tokens: int
    views: list[list[tuple[int, int, int, int]]]
    resized: list[tuple[int, int]] = []


class VideoFrames(msgspec.Struct):
    frames: list[int]
    resized: tuple[int, int]
    tokens: int


class Sight(msgspec.Struct):
    images: list[ImageRegions]
    videos: list[VideoFrames] = []


class _Content(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct):
    delta: _Content | None = None
    finish_reason: str | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    object: str | None = None


class ModelCard(msgspec.Struct):
    id: str
    root: str | None = None
    parent: str | None = None

    def is_alias_of(self, model: "ModelCard") -> bool:
        """A gateway may list an adapter with neither field."""
        return bool(self.root) and self.root == model.root and not self.parent


class ModelList(msgspec.Struct):
    data: list[ModelCard]


_read_event = msgspec.json.Decoder(_Event).decode


async def event_data(response: httpx.Response) -> AsyncIterator[bytes]:
    # httpx's own lines would also end at U+2028 and its like, which JSON leaves unescaped.
    rest = b""
    async for block in response.aiter_bytes():
        *lines, rest = (rest + block).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                yield line[5:].strip()


def read_delta(data: bytes) -> Delta:
    try:
        event = _read_event(data)
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise CallFailed(f"the stream holds an unreadable event: {error}") from None
    if event.error or event.object == "error":
        raise CallFailed(f"{error_reason(data)} (during the stream)")
    choice = event.choices[0] if event.choices else _Choice()
    if choice.finish_reason in ("abort", "error"):  # how vLLM and SGLang end a failed request
        raise CallFailed(f"the server ended the answer with '{choice.finish_reason}'")
    new = choice.delta or _Content()
    thought = new.reasoning_content or new.reasoning or ""
    return Delta(new.content or "", choice.finish_reason, event.usage, thought)


def error_reason(body: bytes) -> str:
    """Servers put it under `error`, `message` or `detail`, or one in another."""
    reason: Any = body.decode(errors="replace")
    with suppress(ValueError):
        reason = msgspec.json.decode(reason)
    for key in ("error", "message", "detail"):
        if isinstance(reason, dict):
            reason = reason.get(key) or reason
    return " ".join(str(reason).split())[:_QUOTED_CHARACTERS]
