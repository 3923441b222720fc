"""From JSON to a schema, with errors that name the field."""

from collections.abc import Iterable
from typing import Any, NoReturn, TypeVar

from pydantic import BaseModel, BeforeValidator, ValidationError

from mmserve.api.fields.schema import FIELD_NAMES
from mmserve.errors import InvalidRequest

NOT_SUPPORTED = "is not supported by this server"
UNSUPPORTED_EVERYWHERE = (
    *("custom_logit_processor", "session_params", "watermark", "return_hidden_states"),
    *("return_routed_experts", "return_sampling_mask", "images_config"),
    *("max_dynamic_patch", "min_dynamic_patch"),
    *("video_config", "use_audio_in_video", "media_io_kwargs"),
)
_AUDIO_PARTS = "audio", "audio_url", "input_audio", "output_audio"

Path = list[int | str]
S = TypeVar("S", bound=BaseModel)


def validate(schema: type[S], data: Any) -> S:
    try:
        return schema.model_validate(data)
    except ValidationError as failure:
        errors = [(_path(data, error), error) for error in failure.errors(include_url=False)]
    # Of a union's alternatives, the one that got furthest explains best.
    path, error = max(errors, key=lambda pair: _progress(pair[0]))
    refusal = InvalidRequest(field_name(path), _explain(error))
    refusal.logged_field = field_name(
        [step if isinstance(step, int) or step in FIELD_NAMES else "*" for step in path]
    )
    raise refusal


def refuse_unsupported(data: dict[str, Any], names: Iterable[str], at: str = "") -> None:
    """An option that would change the answer is never ignored. Left empty, it changes nothing."""
    for name in names:
        if (value := data.get(name)) or type(value) is int:  # a budget of 0 is not empty
            raise InvalidRequest(at + name, NOT_SUPPORTED)


def refused(reason: str) -> BeforeValidator:
    """For a field of a nested object that can only be left out."""

    def refuse(_: Any) -> NoReturn:
        raise ValueError(reason)

    return BeforeValidator(refuse)


def field_name(path: Path) -> str:
    written = "".join(f"[{s}]" if isinstance(s, int) else f".{s[:60]}" for s in path)
    return written.removeprefix(".")[:200].encode(errors="replace").decode() or "body"


def _path(data: Any, error: Any) -> Path:
    """Follows the location through the data, which leaves out pydantic's names of union members."""
    path, steps = [], list(error["loc"])
    while steps:
        step = steps.pop(0)
        if isinstance(data, list) and isinstance(step, int):
            data = data[step]
            if _begins_with_tag(steps, data, error["input"]):
                del steps[0]
        elif isinstance(data, dict) and (
            step in data or (not steps and error["type"] == "missing")
        ):
            data = data.get(step)
        else:
            continue
        path.append(step)
    return path


def _progress(path: Path) -> list[int]:
    """A later item counts for more, and then a deeper field."""
    return [step if isinstance(step, int) else 0 for step in path]


def _begins_with_tag(steps: Path, item: Any, bad_value: Any) -> bool:
    """A part such as `image_url` has a field of its tag's name. The fault is in it or beside it."""
    if not isinstance(item, dict) or len(steps) < 2 or steps[0] != item.get("type"):
        return False
    return steps[1] == steps[0] or item.get(steps[1]) is bad_value


def _explain(error: Any) -> str:
    if error["type"] == "missing":
        return "is required"
    if error["type"] == "extra_forbidden":
        return "is not a known field"
    if error["type"] in ("model_type", "model_attributes_type"):
        return "should be an object"
    if error["type"] == "union_tag_invalid" and (kind := error["ctx"]["tag"]) in _AUDIO_PARTS:
        return f"is {kind}, but audio is not supported"
    message = error["msg"][:300].removeprefix("Input ").removeprefix("Value error, ")
    value = error["input"]
    return f"{message}, got {str(value)[:40]}" if isinstance(value, int | float) else message
