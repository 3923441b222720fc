"""Command-line flags for the fields of `Settings`."""

import argparse
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Annotated, Any, get_args, get_origin

import msgspec

from mmserve.settings import Settings, flag_of


def add_settings(parser: Any, skip: Collection[str] = ()) -> None:
    """A flag that is not given is absent from the parsed arguments.

    The API key is left to each command, so that `repeat_flags` can never put it on a command line.
    """
    for field in msgspec.structs.fields(Settings):
        if field.name in skip or field.name == "api_key":
            continue
        annotated = field.type if get_origin(field.type) is Annotated else get_args(field.type)[0]
        kind, meta = get_args(annotated)
        options: dict[str, Any] = {"help": meta.description}
        if kind is bool:
            options["action"] = "store_true"
        elif get_origin(kind) is tuple:
            options |= {"action": "extend", "nargs": "+", "metavar": "TEXT"}
        elif choices := get_args(kind):
            options |= {"choices": choices, "type": str.lower}
        else:
            options |= {"type": reader(annotated), "metavar": "TEXT" if kind is str else "N"}
        if field.default:
            options["help"] += f" (default: {field.default})"
        flags = [flag_of(field.name), *meta.extra["aliases"]]
        parser.add_argument(*flags, dest=field.name, default=argparse.SUPPRESS, **options)


def read_settings(arguments: argparse.Namespace) -> Settings:
    return msgspec.convert(_given(arguments), Settings)


def repeat_flags(arguments: argparse.Namespace) -> list[str]:
    """The settings that were given, as flags for a server that this command starts."""
    flags = []
    for name, value in _given(arguments).items():
        values = value if isinstance(value, list) else [value]
        flags += [flag_of(name) if each is True else f"{flag_of(name)}={each}" for each in values]
    return flags


def own_flags(arguments: argparse.Namespace) -> list[str]:
    """A line for each call would bury the command's output, so only --log-level asks for that."""
    return repeat_flags(arguments) + ([] if "log_level" in arguments else ["--no-access-log"])


def _given(arguments: argparse.Namespace) -> dict[str, Any]:
    return {k: v for k, v in vars(arguments).items() if k in Settings.__struct_fields__}


def reader(annotated: Any) -> Callable[[str], Any]:
    """An argparse `type` that checks a value against a msgspec annotation."""

    kind = get_args(annotated)[0]

    def read(text: str) -> Any:
        value: Any = text
        with suppress(ValueError):
            value = kind(text)  # msgspec takes only JSON's spelling of a number, and so not .9
        try:
            return msgspec.convert(value, annotated, strict=False)
        except msgspec.ValidationError as error:
            raise argparse.ArgumentTypeError(f"{text!r}: {_plain(error)}") from None

    return read


def _plain(error: msgspec.ValidationError) -> str:
    expected = str(error).removesuffix(", got `str`").replace("Expected", "expected")
    for name, words in {"int": "a whole number", "float": "a number", "str": "text"}.items():
        expected = expected.replace(f"`{name}`", words)
    return expected


count = reader(Annotated[int, msgspec.Meta(ge=1)])
temperature = reader(Annotated[float, msgspec.Meta(ge=0, le=100)])
