"""From a request's bytes to a schema, within limits, with errors that name the field."""

import asyncio
import codecs
import json
import re
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any, TypeVar

import pydantic_core
from pydantic import BaseModel, ValidationError
from starlette.requests import Request

from mmserve.api.turns import Turn
from mmserve.errors import BodyTooLarge, InvalidRequest, SlowClient
from mmserve.intake.quota import Lease
from mmserve.settings import Settings

# The parser keeps the interpreter's lock, so a thread helps only the Python that follows it.
_INLINE_BYTES = 8 << 20
_INLINE_VALUES = 2000
_VALUE_BYTES = 100  # a small value, once parsed and validated
_SURROGATE = re.compile("[\ud800-\udfff]")

Path = list[int | str]
S = TypeVar("S", bound=BaseModel)
T = TypeVar("T")


async def read_body(
    request: Request, lease: Lease, settings: Settings, interpret: Callable[[dict[str, Any]], T]
) -> T:
    parts, size, values = [], 0, 0
    announced = int(request.headers.get("content-length", 0))
    _check_size(announced, values, settings)
    async with Turn(request.app.state.large_bodies, announced) as turn:
        async for part in _arrivals(request, settings.client_timeout):
            turn.renew()
            parts.append(part)
            new_values = _count_values(part)
            size, values = size + len(part), values + new_values
            _check_size(size, values, settings)
            # The bytes count once as they were parsed, and once as they were decoded.
            lease.take(size=2 * len(part) + _VALUE_BYTES * new_values)

    def work() -> T:
        body = b"".join(parts)
        parts.clear()
        return interpret(_parse(body, settings.max_json_depth))

    is_small = size <= _INLINE_BYTES and values <= _INLINE_VALUES
    return work() if is_small else await asyncio.to_thread(work)


def validate(schema: type[S], data: Any) -> S:
    try:
        return schema.model_validate(data)
    except ValidationError as failure:
        errors = [(_path(data, error), error) for error in failure.errors(include_url=False)]
    # Of a union's alternatives, the one that got furthest explains best.
    path, error = max(errors, key=lambda pair: [isinstance(s, int) and s for s in pair[0]])
    raise InvalidRequest(_field(path), _explain(error))


def refuse_unsupported(data: dict[str, Any], names: Iterable[str], at: str = "") -> None:
    """An option that would change the answer is never ignored. Left empty, it changes nothing."""
    for name in names:
        if (value := data.get(name)) or type(value) is int:  # prompt_logprobs 0 asks for some
            raise InvalidRequest(at + name, "is not supported by this server")


async def _arrivals(request: Request, patience: float) -> AsyncIterator[bytes]:
    parts = request.stream()
    while True:
        try:
            async with asyncio.timeout(patience):
                part = await anext(parts, None)
        except TimeoutError:
            raise SlowClient("it stopped arriving (--client-timeout)", "body") from None
        if part is None:
            return
        yield part


def _check_size(size: int, values: int, settings: Settings) -> None:
    if size > settings.max_body_bytes:
        raise BodyTooLarge(f"is over {settings.max_body_bytes} bytes (--max-body-bytes)", "body")
    if values > settings.max_json_values:
        raise InvalidRequest(
            "body", f"has over {settings.max_json_values} values (--max-json-values)"
        )


def _count_values(part: bytes) -> int:
    """Never too few. `in` skips through base64 far faster than `count` does."""
    return sum(part.count(mark) for mark in b",[{" if mark in part)


def _parse(body: bytes, max_depth: int) -> dict[str, Any]:
    too_deep = f"nests over {max_depth} deep (--max-json-depth)"
    try:
        data = pydantic_core.from_json(body.removeprefix(codecs.BOM_UTF8), cache_strings="keys")
    except ValueError as error:
        if "recursion limit" in str(error):
            raise InvalidRequest("body", too_deep) from None
        raise _locate_surrogate(body) or InvalidRequest("body", f"is not JSON: {error}") from None
    if not isinstance(data, dict):
        raise InvalidRequest("body", "must be a JSON object")
    level: list[Any] = [data]
    for _ in range(max_depth):
        level = [child for value in level for child in _containers(value)]
        if not level:
            return data
    raise InvalidRequest("body", too_deep)


def _containers(value: Any) -> Iterator[Any]:
    children = value.values() if isinstance(value, dict) else value
    return (child for child in children if isinstance(child, dict | list))


def _locate_surrogate(body: bytes) -> InvalidRequest | None:
    """The standard parser accepts half of a surrogate pair, so it can show where that is."""
    try:
        path = _surrogate_path(json.loads(body)) if b"\\ud" in body or b"\\uD" in body else None
    except (ValueError, RecursionError):
        return None
    if path is None:
        return None
    return InvalidRequest(_field(path), "holds an unpaired surrogate, which is not valid Unicode")


def _surrogate_path(value: Any) -> Path | None:
    if isinstance(value, dict | list):
        for step, child in value.items() if isinstance(value, dict) else enumerate(value):
            if (rest := _surrogate_path(child)) is not None:
                return [step, *rest]
    return [] if isinstance(value, str) and _SURROGATE.search(value) else None


def _path(data: Any, error: Any) -> Path:
    """Follows the location through the data, which leaves out pydantic's names of union members."""
    path, steps = [], list(error["loc"])
    while steps:
        step = steps.pop(0)
        if isinstance(data, list) and isinstance(step, int):
            data = data[step]
            if isinstance(data, dict) and steps[:2] == [data.get("type")] * 2:
                del steps[0]  # a tag, and then a field that is named after it
        elif isinstance(data, dict) and (
            step in data or (not steps and error["type"] == "missing")
        ):
            data = data.get(step)
        else:
            continue
        path.append(step)
    return path


def _field(path: Path) -> str:
    written = "".join(f"[{s}]" if isinstance(s, int) else f".{s[:60]}" for s in path)
    return written.removeprefix(".")[:200].encode(errors="replace").decode() or "body"


def _explain(error: Any) -> str:
    if error["type"] == "missing":
        return "is required"
    if error["type"] == "extra_forbidden":
        return "is not a known field"
    if error["type"] in ("model_type", "model_attributes_type"):
        return "should be an object"
    message = error["msg"][:300].removeprefix("Input ").removeprefix("Value error, ")
    value = error["input"]
    return f"{message}, got {str(value)[:40]}" if isinstance(value, int | float) else message
