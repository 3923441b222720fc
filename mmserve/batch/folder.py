"""A job of one question about every image in a folder."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

import msgspec

from mmserve.batch.rows import MAX_ROW_BYTES, Done, Row, row_id
from mmserve.client import data_url, user_turn
from mmserve.errors import StartupError

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".avif", ".heic", ".heif"),
    *(".hif", ".gif", ".tif", ".tiff", ".bmp"),
)


class Question(NamedTuple):
    prompt: str
    detail: str = "auto"
    max_tokens: int = 256
    temperature: float = 0.0
    adapter: str | None = None


def list_folder(root: Path) -> tuple[list[str], list[str]]:
    """The images at any depth, and what else is there. Hidden files are neither."""

    def refuse(error: OSError) -> NoReturn:
        raise StartupError(f"cannot list {error.filename}: {error.strerror}")

    images: list[str] = []
    others: list[str] = []
    for parent, folders, files in os.walk(root, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        at = Path(parent).relative_to(root)
        others += [str(at / name) for name in folders if Path(parent, name).is_symlink()]
        for name in files:
            if not name.startswith("."):
                (images if name.lower().endswith(_SUFFIXES) else others).append(str(at / name))
    return sorted(images), sorted(others)


class Folder:
    def __init__(self, root: Path, names: list[str], model: str, question: Question) -> None:
        self._root, self._names, self._model, self._question = root, names, model, question
        prompt, detail, max_tokens, temperature, adapter = question
        stated = (model, adapter or "", prompt, detail, str(max_tokens), repr(float(temperature)))
        self._job = [os.fsencode(text) for text in stated]

    def survey(self, done: Done) -> tuple[int, set[str]]:
        answered = set(done.values())
        ids = (self._read(name)[0].id for name in self._names if _custom_id(name) in answered)
        return len(self._names), {id for id in ids if id in done}

    def remaining(self, done: Done) -> Iterator[Row]:
        answered, question = set(done.values()), self._question
        for name in self._names:
            if _custom_id(name) not in answered:
                row, content = self._read(name)
                turn = user_turn([data_url(content, name)], question.prompt, question.detail)
                body = {
                    "model": question.adapter or self._model,
                    "messages": [turn],
                    "max_tokens": question.max_tokens,
                    "temperature": question.temperature,
                }
                yield row._replace(route="chat/completions", body=msgspec.json.encode(body))

    def _read(self, name: str) -> tuple[Row, bytes]:
        path, content, problem = self._root / name, b"", None
        try:
            if path.stat().st_size > MAX_ROW_BYTES:
                problem = f"the file is over {MAX_ROW_BYTES} bytes"
            elif path.is_file():
                content = path.read_bytes()
            else:
                problem = "this is not a regular file"
        except OSError as error:
            problem = f"cannot read the file: {error.strerror}"
        id = row_id(*self._job, os.fsencode(name), content)
        return Row(id, _custom_id(name), problem=problem), content


def _custom_id(name: str) -> str:
    """A name on Linux is any bytes, but JSON takes only Unicode."""
    return os.fsencode(name).decode(errors="backslashreplace")
