"""A job of one question about every image in a folder."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from mmserve.batch.rows import MAX_ROW_BYTES, Done, Row, row_id
from mmserve.client import data_url, user_turn


class Question(NamedTuple):
    prompt: str
    detail: str = "auto"
    max_tokens: int = 256
    temperature: float = 0.0
    adapter: str | None = None


class Folder:
    def __init__(self, root: Path, names: list[str], model: str, question: Question) -> None:
        self._root, self._names, self._model, self._question = root, names, model, question
        prompt, detail, max_tokens, temperature, adapter = question
        stated = (model, adapter or "", prompt, detail, str(max_tokens), repr(float(temperature)))
        self._job = [os.fsencode(text) for text in stated]
        self._surveyed: dict[str, str] = {}
        """By name, the id of each image that the output may hold. No other is read twice."""

    def survey(self, done: Done) -> tuple[int, set[str]]:
        answered = set(done.values())
        names = (name for name in self._names if _custom_id(name) in answered)
        self._surveyed = {name: self._read(name)[0].id for name in names}
        return len(self._names), done.keys() & self._surveyed.values()

    def remaining(self, done: Done) -> Iterator[Row]:
        question = self._question
        for name in self._names:
            if self._surveyed.get(name) not in done:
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
