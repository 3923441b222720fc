"""From a request's bytes to its JSON object, within limits."""

import asyncio
import codecs
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from mmserve.api.http.json_pieces import PieceReader
from mmserve.api.http.json_values import JsonParser
from mmserve.api.http.large_bodies import ReadingTurn
from mmserve.errors import BodyTooLarge, InvalidRequest
from mmserve.intake.quota import Lease
from mmserve.settings import Settings

_SMALL_BYTES = 1 << 14  # quick to parse, whatever they hold
_INLINE_BYTES = 8 << 20
_INLINE_VALUES = 2000
_DIGIT_RUN = 512
_SPARSE_MARKS = 32
_PIECE_WEIGHT = 2 << 20  # a piece may take as long as so many bytes of base64
_VALUE_BYTES = 100  # a small value, once parsed and validated

T = TypeVar("T")


async def read_body(
    request: Request, lease: Lease, settings: Settings, interpret: Callable[[dict[str, Any]], T]
) -> T:
    state = request.app.state
    turnstile, origin = state.entrance.after_body, request.scope["origin"]
    parts, size, values = await _receive(request, lease, settings)
    parser = JsonParser(settings.max_json_depth, lambda more: lease.take(size=more))
    if size <= _SMALL_BYTES or _is_quick(parts, size, values):
        await turnstile.enter(origin, size)
        body = b"".join(parts)
        parts.clear()
        return interpret(_object(parser.parse(body.removeprefix(codecs.BOM_UTF8))))

    async def pause() -> None:
        await turnstile.enter(origin, _PIECE_WEIGHT)
        if await request.is_disconnected():
            raise ClientDisconnect

    while len(parts[0]) < len(codecs.BOM_UTF8):
        parts.appendleft(parts.popleft() + parts.popleft())
    parts[0] = parts[0].removeprefix(codecs.BOM_UTF8)
    data = _object(await PieceReader(parts, parser, pause).read())
    return await asyncio.get_running_loop().run_in_executor(state.interpreters, interpret, data)


async def read_small_body(request: Request, settings: Settings) -> dict[str, Any]:
    """It needs no lease, so a server that is full or draining still reads it."""
    _refuse_encoding(request)
    body = b""
    async with request.app.state.uploads.timed(request.scope["origin"]):
        async for part in request.stream():
            if len(body := body + part) > _SMALL_BYTES:
                raise BodyTooLarge(f"is over {_SMALL_BYTES} bytes, the most for this route", "body")
    parser = JsonParser(settings.max_json_depth, lambda _: None)
    return _object(parser.parse(body.removeprefix(codecs.BOM_UTF8)))


async def _receive(
    request: Request, lease: Lease, settings: Settings
) -> tuple[deque[bytes], int, int]:
    """The body's parts, its size and its values."""
    _refuse_encoding(request)
    parts: deque[bytes] = deque()
    size = values = 0
    announced = int(request.headers.get("content-length", 0))
    _check_size(announced, values, settings)
    lease.callback(parts.clear)
    lease.take(size=sum(_VALUE_BYTES + len(k) + len(v) for k, v in request.scope["headers"]))
    async with (
        ReadingTurn(request.app.state.large_bodies, announced) as turn,
        request.app.state.uploads.timed(request.scope["origin"]) as note,
    ):
        async for part in request.stream():
            turn.renew()
            parts.append(part)
            new_values = _count_values(part)
            size, values = size + len(part), values + new_values
            _check_size(size, values, settings)
            # The bytes count once as they were parsed, and once as they were decoded.
            counted = 2 * len(part) + _VALUE_BYTES * (1 + new_values)
            lease.take(size=counted)
            note(len(part), counted)
    return parts, size, values


def _refuse_encoding(request: Request) -> None:
    if (encoding := request.headers.get("content-encoding", "").lower()) not in ("", "identity"):
        raise InvalidRequest("body", f"has Content-Encoding {encoding[:40]}; send it uncompressed")


def _check_size(size: int, values: int, settings: Settings) -> None:
    if size > settings.max_body_bytes:
        raise BodyTooLarge(f"is over {settings.max_body_bytes} bytes (--max-body-bytes)", "body")
    if values > settings.max_json_values:
        raise InvalidRequest(
            "body", f"has over {settings.max_json_values} values (--max-json-values)"
        )


def _count_values(part: bytes) -> int:
    """Never too few. `find` skips through base64 far faster than `count` does."""
    return sum(_count(part, mark) for mark in b",[{")


def _count(part: bytes, mark: int) -> int:
    at = 0
    for found in range(_SPARSE_MARKS):
        if not (at := part.find(mark, at) + 1):
            return found
    return _SPARSE_MARKS + part.count(mark, at)


def _is_quick(parts: deque[bytes], size: int, values: int) -> bool:
    """As a question about a few images is. A long number covers one of the stretches."""
    if size > _INLINE_BYTES or values > _INLINE_VALUES:
        return False
    starts = ((part, at) for part in parts for at in range(0, len(part), _DIGIT_RUN))
    stretches = (part[at : at + _DIGIT_RUN] for part, at in starts)
    return sum(map(len, filter(bytes.isdigit, stretches))) < _DIGIT_RUN


def _object(data: Any) -> dict[str, Any]:
    if not isinstance(data, dict):
        raise InvalidRequest("body", "must be a JSON object")
    return data
