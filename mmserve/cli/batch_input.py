"""The flags of `mmserve batch` that say what to read, and what to ask about it."""

import argparse
import json
import os
from codecs import BOM_UTF8
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from mmserve.batch.folder import Folder
from mmserve.batch.question import JSON_TOKENS, Question
from mmserve.batch.readers.items import Reader, WholeFiles
from mmserve.batch.readers.pages import Pages
from mmserve.batch.request_file import RequestFile
from mmserve.batch.rows import Source
from mmserve.cli.flags import count, temperature
from mmserve.client.client import ANSWER_TOKENS, THINKING_TOKENS
from mmserve.errors import StartupError
from mmserve.extras import require
from mmserve.image_folder import Kind, head_of, kind_of, list_folder
from mmserve.request import TOKEN_LIMITS
from mmserve.settings import flag_of

_MEDIA: tuple[Kind, ...] = ("image", "PDF", "video")
_SHAPING = {"type", "properties", "items", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"}
_THE_JOBS_OWN = ("model", "messages", "stream", "stream_options")
_FLAGS_OF_FIELDS = {
    **dict.fromkeys(TOKEN_LIMITS, "max_tokens"),
    "temperature": "temperature",
    "response_format": "json_schema",
}


class Input(NamedTuple):
    source_for: Callable[[str], Source]
    """Takes the model's name, which is part of each row's id."""
    left_out: dict[str, str]
    """The reasons, by name."""


def add_question(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("for documents, pictures and Parquet").add_argument
    add("--prompt", metavar="TEXT", help="what to ask about each file, page or cell")
    add("--system", metavar="TEXT", help="a system message")
    add(
        "--json-schema",
        type=_schema,
        metavar="JSON",
        help="the schema of each answer, or a file that holds it",
    )
    add(
        "--extra-body",
        type=_json_object,
        metavar="JSON",
        help="more fields for each request, or a file that holds them",
    )
    add(
        "--per-page",
        action="store_true",
        default=None,
        help="answer each page of a PDF or TIFF as a row",
    )
    add("--image-column", metavar="NAME", help="the Parquet column to read, if there are several")
    add("--detail", choices=("auto", "low"), help="low is one tile of an image (default: auto)")
    add(
        "--max-tokens",
        type=count,
        metavar="N",
        help=f"the most tokens in an answer (default: {ANSWER_TOKENS}, {JSON_TOKENS} with a "
        f"schema, or about {THINKING_TOKENS} for a page's text or a model that thinks)",
    )
    add(
        "--retry-cut-off",
        type=count,
        metavar="N",
        help="do the rows that ran into the token limit again, with N as this run's limit",
    )
    add(
        "--temperature",
        type=temperature,
        metavar="N",
        help="0 gives the likeliest answer (default: 0)",
    )
    add("--adapter", metavar="NAME", help="one of the server's LoRA adapters")


def read_input(arguments: argparse.Namespace, stack: ExitStack) -> Input:
    path: Path = arguments.input
    given = {name: x for name in Question._fields if (x := getattr(arguments, name)) is not None}
    if path.is_dir():
        root, (names, left_out, are_shards) = path, _list(path, arguments)
    elif not path.is_file():
        problem = "is not a folder or a regular file" if path.exists() else "does not exist"
        raise StartupError(f"{path} {problem}")
    elif kind := _kind(path):
        root, names, left_out, are_shards = path.parent, [path.name], {}, kind == "Parquet"
    elif given:
        flag = flag_of(next(iter(given)))
        raise StartupError(f"{flag} is for a folder, but {path} is read as a file of requests")
    else:
        return Input(partial(RequestFile, path), {})
    if "prompt" not in given:
        raise StartupError(f"{path} needs --prompt")
    _check_extra_body(given)
    reader: Reader
    if are_shards:
        reader = _shards(root, names, given)
    elif "image_column" in given:
        raise StartupError(f"--image-column is for Parquet, but {path} has none")
    else:
        reader = stack.enter_context(closing(Pages())) if "per_page" in given else WholeFiles()
    return Input(partial(Folder, root, names, question=Question(**given), reader=reader), left_out)


def _list(root: Path, arguments: argparse.Namespace) -> tuple[list[str], dict[str, str], bool]:
    """Parquet files are read if there is nothing else to read, or if a column is named."""
    written = filter(None, (arguments.output, arguments.export))
    ours = {os.path.relpath(os.path.realpath(path), root.resolve()) for path in written}

    def listed(*kinds: Kind) -> tuple[list[str], dict[str, str]]:
        names, others = list_folder(root, kinds)
        return [x for x in names if x not in ours], {k: others[k] for k in others if k not in ours}

    names, left_out = listed(*_MEDIA)
    if not names or arguments.image_column:
        shards, others = listed("Parquet")
        if shards:
            require("pyarrow", "parquet", "reading Parquet")
            from mmserve.batch.tables.parquet import is_an_export

            tables = {name: "a job exported it" for name in shards if is_an_export(root / name)}
            if shards := [name for name in shards if name not in tables]:
                return shards, others | tables, True
    return names, left_out, False


def _kind(path: Path) -> Kind | None:
    """None for a file of requests, whose first line may well quote the start of a PDF."""
    with suppress(OSError):
        if not (head := head_of(path)).removeprefix(BOM_UTF8).lstrip().startswith(b"{"):
            return kind_of(path.name, head)
    return None


def _shards(root: Path, names: list[str], given: dict[str, Any]) -> Reader:
    if "per_page" in given:
        raise StartupError("--per-page is for files; a Parquet cell is answered whole")
    require("pyarrow", "parquet", "reading Parquet")
    from mmserve.batch.readers.shards import Shards, choose_column

    given["image_column"] = choose_column([root / x for x in names], given.get("image_column"))
    return Shards(root, given["image_column"])


def _check_extra_body(given: dict[str, Any]) -> None:
    extra = given.get("extra_body", {})
    for field in extra:
        if field in _THE_JOBS_OWN:
            raise StartupError(f"--extra-body cannot set {field}, which the job sets itself")
        if (name := _FLAGS_OF_FIELDS.get(field)) and name in given:
            raise StartupError(f"--extra-body has {field}, which {flag_of(name)} sets too")
    options = extra.get("mm_processor_kwargs")
    if "per_page" in given and isinstance(options, dict) and "pages" in options:
        raise StartupError("--extra-body cannot choose pages, since --per-page sends each alone")


def _json_object(text: str) -> dict[str, Any]:
    try:
        data = os.fsencode(text) if text.lstrip()[:1] in "{[" else Path(text).read_bytes()
        return msgspec.json.decode(data.decode(json.detect_encoding(data)), type=dict[str, Any])
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {text}: {error.strerror}") from None
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"this is not a JSON object: {error}") from None


def _schema(text: str) -> dict[str, Any]:
    """An example of an answer is a valid schema too, but one that allows anything."""
    schema = _json_object(text)
    if not _SHAPING & schema.keys() or schema.get("type") == "json_schema":
        raise argparse.ArgumentTypeError(
            'give the schema itself, such as {"type": "object", "properties": {...}}'
        )
    return schema
