"""JSON objects: reading a flag's, merging two, and the schema of one."""

from typing import Any, TypeVar

import msgspec

from mmserve.errors import StartupError

T = TypeVar("T")


def read_object(flag: str, text: str | None, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(text or "{}", type=kind)
    except msgspec.MsgspecError as error:
        raise StartupError(f"{flag} cannot be used: {error}") from None


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """An object within is changed key by key."""
    result = dict(base)
    for key, value in changes.items():
        is_nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if is_nested else value
    return result


def closed_object(**properties: dict[str, Any]) -> dict[str, Any]:
    """The schema of an object that has all of these properties, and no other."""
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}
