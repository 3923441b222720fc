"""From a request's bytes to a schema, within limits, with errors that name the field."""

import asyncio
import codecs
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import pydantic_core
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect, Request

from mmserve.errors import BodyTooLarge, InvalidRequest, SlowClient
from mmserve.intake.quota import Lease
from mmserve.settings import Settings

_INLINE_BYTES = 1 << 20
_SURROGATE = re.compile("[\ud800-\udfff]")

S = TypeVar("S", bound=BaseModel)


async def read_json(request: Request, lease: Lease, settings: Settings) -> dict[str, Any]:
    body = await _read(request, lease, settings)
    if len(body) <= _INLINE_BYTES:
        return _parse(body, settings)
    return await asyncio.to_thread(_parse, body, settings)


def validate(schema: type[S], data: Any, at: str = "") -> S:
    try:
        return schema.model_validate(data)
    except ValidationError as failure:
        # Of a union's alternatives, the one that matched furthest explains best.
        errors = [(_path(data, e["loc"], e["type"], at), e) for e in failure.errors()[:16]]
        field, error = max(errors, key=lambda pair: len(pair[0]) * pair[0].startswith(errors[0][0]))
        raise InvalidRequest(field or "body", _explain(error)) from None


def refuse_unsupported(data: dict[str, Any], names: Iterable[str], at: str = "") -> None:
    """An option that would change the answer is never ignored. Left empty, it changes nothing."""
    for name in names:
        if data.get(name):
            raise InvalidRequest(at + name, "is not supported by this server")


async def _read(request: Request, lease: Lease, settings: Settings) -> bytes:
    def check(size: int) -> None:
        if size > settings.max_body_bytes:
            raise BodyTooLarge(
                f"is over {settings.max_body_bytes} bytes (--max-body-bytes)", "body"
            )

    check(int(request.headers.get("content-length", 0)))
    parts, size, more = [], 0, True
    while more:
        try:
            async with asyncio.timeout(settings.client_timeout):
                message = await request.receive()
        except TimeoutError:
            raise SlowClient("it stopped arriving (--client-timeout)", "body") from None
        if message["type"] != "http.request":
            raise ClientDisconnect
        parts.append(message.get("body", b""))
        size, more = size + len(parts[-1]), message.get("more_body", False)
        check(size)
        lease.take(size=2 * len(parts[-1]))  # once as it was parsed, and once as it was decoded
    return b"".join(parts)


def _parse(body: bytes, settings: Settings) -> dict[str, Any]:
    # Parsed, a small value takes thirty times its bytes, so they are counted first.
    if len(body) > settings.max_json_values and _count_values(body) > settings.max_json_values:
        raise InvalidRequest(
            "body", f"has over {settings.max_json_values} values (--max-json-values)"
        )
    body = body.removeprefix(codecs.BOM_UTF8)
    too_deep = InvalidRequest(
        "body", f"nests over {settings.max_json_depth} deep (--max-json-depth)"
    )
    try:
        data = pydantic_core.from_json(body, cache_strings="keys")
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep from None
        raise _locate_surrogate(body) or InvalidRequest("body", f"is not JSON: {error}") from None
    if not isinstance(data, dict):
        raise InvalidRequest("body", "must be a JSON object")
    level: list[Any] = [data]
    for _ in range(settings.max_json_depth):
        level = [child for value in level for child in _containers(value)]
        if not level:
            return data
    raise too_deep


def _count_values(body: bytes) -> int:
    """Never too few. `find` skips through megabytes of base64 far faster than `count` does."""
    total, step = 0, 1 << 16
    for start in range(0, len(body), step):
        for mark in b",[{":
            if body.find(mark, start, start + step) >= 0:
                total += body.count(mark, start, start + step)
    return total


def _containers(value: Any) -> Iterator[Any]:
    children = value.values() if isinstance(value, dict) else value
    return (child for child in children if isinstance(child, dict | list))


def _locate_surrogate(body: bytes) -> InvalidRequest | None:
    """The standard parser accepts half of a surrogate pair, so it can show where that is."""
    try:
        pending = [("", json.loads(body))] if b"\\ud" in body.lower() else []
    except (ValueError, RecursionError):
        return None
    while pending:
        path, value = pending.pop()
        if isinstance(value, str) and _SURROGATE.search(value):
            field = ascii(path.lstrip(".")[:200])[1:-1] or "body"
            return InvalidRequest(field, "holds an unpaired surrogate, which is not valid Unicode")
        if isinstance(value, dict):
            pending += [(f"{path}.{key}", child) for key, child in value.items()]
        elif isinstance(value, list):
            pending += [(f"{path}[{i}]", c) for i, c in enumerate(value) if not isinstance(c, int)]
    return None


def _path(data: Any, location: tuple[int | str, ...], kind: str, path: str) -> str:
    """Follows the location through the data, which leaves out pydantic's names of union members."""
    for index, step in enumerate(location):
        if isinstance(step, int) and isinstance(data, list):
            path, data = f"{path}[{step}]", data[step]
        elif isinstance(data, dict) and step in data and data.get("type") != step:
            path, data = f"{path}.{str(step)[:60]}", data[step]
        elif (
            isinstance(data, dict)
            and index == len(location) - 1
            and (kind == "missing" or step in data)
        ):
            path = f"{path}.{step}"
    return path.lstrip(".")


def _explain(error: Any) -> str:
    if error["type"] == "missing":
        return "is required"
    if error["type"] == "extra_forbidden":
        return "is not a known field"
    if error["type"] in ("model_type", "model_attributes_type"):
        return "should be an object"
    message = error["msg"].removeprefix("Input ").removeprefix("Value error, ")
    value = error["input"]
    return f"{message}, got {str(value)[:40]}" if isinstance(value, int | float) else message
