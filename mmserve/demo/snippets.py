"""A request as a program, which reads the files by name and the API key from the environment."""

import json
import re
import secrets
import shlex
from itertools import count
from pathlib import PurePath
from typing import NamedTuple

from rich.pretty import pretty_repr

from mmserve.client.bodies import data_url
from mmserve.client.client import api_root
from mmserve.demo.files import File
from mmserve.demo.request import Json, fill
from mmserve.settings import KEY_VARIABLE
from mmserve_vision.formats import HEAD_BYTES

_PYTHON = """\
import base64
import os
from pathlib import Path

from openai import OpenAI


def encoded(name):
    return base64.b64encode(Path(name).read_bytes()).decode()


key = os.environ.get({variable!r}, "unused")
client = OpenAI(base_url={root!r}, api_key=key)
request = {request}
reply = client.chat.completions.create(**request)
print(reply.choices[0].message.content)
"""


class Snippets(NamedTuple):
    curl: str
    python: str


class _Expression:
    def __init__(self, file: File, name: str) -> None:
        self._source = f"{_prefix(file)!r} + encoded({name!r})"

    def __repr__(self) -> str:
        return self._source


def snippets(url: str, body: Json) -> Snippets:
    root, names = str(api_root(url)), _names(body)
    return Snippets(_curl(root, body, names), _python(root, body, names))


def _names(body: Json) -> dict[File, str]:
    """Files that differ get names that differ: a browser calls every pasted one image.png."""
    files: list[File] = []
    fill(body, files.append)
    names: dict[File, str] = {}
    digests: dict[str, bytes] = {}
    for file in files:
        path, numbers, name = PurePath(file.name), count(2), file.name
        while digests.setdefault(name, file.digest) != file.digest:
            name = f"{path.stem}-{next(numbers)}{path.suffix}"
        names[file] = name
    return names


def _curl(root: str, body: Json, names: dict[File, str]) -> str:
    commands: dict[str, str] = {}

    def placeholder(file: File) -> str:
        mark = secrets.token_hex()
        commands[mark] = f"$(base64 < {shlex.quote(names[file])} | tr -d '\\n')"
        return _prefix(file) + mark

    # The shell expands what follows, and a picture may have dictated an answer in it.
    text = json.dumps(fill(body, placeholder), indent=2, ensure_ascii=False)
    text = re.sub(r"[\\$`]", r"\\\g<0>", text)
    for mark, command in commands.items():
        text = text.replace(mark, command)
    return (
        f"curl {shlex.quote(f'{root}/chat/completions')} \\\n"
        f'  -H "Authorization: Bearer ${KEY_VARIABLE}" \\\n'
        '  -H "Content-Type: application/json" \\\n'
        f"  --data-binary @- <<END\n{text}\nEND\n"
    )


def _python(root: str, body: Json, names: dict[File, str]) -> str:
    request = fill(body, lambda file: _Expression(file, names[file]))
    if options := request.pop("mm_processor_kwargs", None):
        request["extra_body"] = {"mm_processor_kwargs": options}
    return _PYTHON.format(variable=KEY_VARIABLE, root=root, request=pretty_repr(request))


def _prefix(file: File) -> str:
    with file.path.open("rb") as opened:
        return data_url(opened.read(HEAD_BYTES), file.name).partition(",")[0] + ","
