"""What a job asks about each of its files, pages or cells."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from mmserve.client.bodies import data_url, image_part, schema_format, valid_unicode, video_part
from mmserve.request import TOKEN_LIMITS

JSON_TOKENS = 1024
"""The least default length for JSON, which is worth nothing if cut short."""

_DEFAULT_LENGTH_IN_IDS = 256  # whatever length is then sent, as stored outputs have it


class Media(NamedTuple):
    content: bytes
    name: str = ""
    is_video: bool = False

    def part(self, detail: str) -> dict[str, Any]:
        url = data_url(self.content, self.name)
        return video_part(url) if self.is_video else image_part(url, detail)


class Question(NamedTuple):
    prompt: str
    detail: str = "auto"
    max_tokens: int | None = None
    temperature: float = 0.0
    adapter: str | None = None
    retry_cut_off: int | None = None
    """This run's own limit. It is no part of the job, so the answers that are whole stand."""
    system: str | None = None
    json_schema: dict[str, Any] | None = None
    extra_body: dict[str, Any] | None = None
    per_page: bool = False
    image_column: str | None = None

    def identity(self, model: str) -> list[bytes]:
        """All that decides an answer, apart from the media. Stored ids depend on every byte."""
        length = str(self.max_tokens or _DEFAULT_LENGTH_IN_IDS)
        first = (model, self.adapter or "", self.prompt, self.detail, length)
        # An option that is not given adds nothing, so a new one leaves the stored ids as they are.
        later = [
            msgspec.json.encode({name: os.fsencode(value) if isinstance(value, str) else value})
            for name in self._fields[self._fields.index("system") :]
            if (value := getattr(self, name))
        ]
        return [*map(os.fsencode, (*first, repr(float(self.temperature)))), *later]

    def body(self, model: str, media: Sequence[Media], default_max_tokens: int | None) -> bytes:
        text = {"type": "text", "text": valid_unicode(self.prompt)}
        turn = {"role": "user", "content": [*(each.part(self.detail) for each in media), text]}
        system = [{"role": "system", "content": valid_unicode(self.system)}] if self.system else []
        body: dict[str, Any] = {"model": self.adapter or model, "messages": [*system, turn]}
        if self.json_schema:
            body["response_format"] = schema_format(self.json_schema)
        if default_max_tokens and self.json_schema:
            default_max_tokens = max(default_max_tokens, JSON_TOKENS)
        extra = self.extra_body or {}
        limit = next((name for name in TOKEN_LIMITS if name in extra), "max_tokens")
        body |= {limit: self.max_tokens or default_max_tokens, "temperature": self.temperature}
        body |= extra
        if self.retry_cut_off:
            body[limit] = self.retry_cut_off
        return msgspec.json.encode(body)
