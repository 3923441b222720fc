"""The drill's requests, and the innocent streams whose fate it measures."""

import asyncio
import io
import json
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import pairwise
from typing import Any

import httpx
from PIL import Image

from mmserve.client import data_url, event_data

CHAT = "/v1/chat/completions"
PHOTO_SIZE = (1024, 768)
_ANSWER_TOKENS = 384  # with no limit, the streams would wait for each other's room in the KV cache
_LETTER = 70  # in common vocabularies, this id is a whole character


def question(token: int = _LETTER, image: str | None = None, **fields: Any) -> dict[str, Any]:
    """Its answer repeats one token whatever the weights, so it meets no poison by chance."""
    content: list[dict[str, Any]] = [{"type": "text", "text": "Describe what you see."}]
    if image:
        content.insert(0, {"type": "image_url", "image_url": {"url": image}})
    return {
        "messages": [{"role": "user", "content": content}],
        "logit_bias": {str(token): 100},
        "temperature": 0,
        "repetition_penalty": 1,
        "ignore_eos": True,
        "skip_special_tokens": False,
        **fields,
    }


def photo(size: tuple[int, int], seed: int) -> str:
    """A JPEG, as a data URL. No two seeds share a cache entry."""
    colours = Image.frombytes("RGB", (128, 96), random.Random(seed).randbytes(3 * 128 * 96))
    file = io.BytesIO()
    colours.resize(size, Image.Resampling.BICUBIC).save(file, "JPEG")
    return data_url(file.getvalue(), "photo.jpg")


class Bystander:
    """Streams one answer after another, and notes when their tokens arrive."""

    def __init__(self, body: dict[str, Any]) -> None:
        self._body = json.dumps(body | {"stream": True, "max_tokens": _ANSWER_TOKENS})
        self.arrivals: list[float] = []
        self.loss: str | None = None

    async def listen(self, http: httpx.AsyncClient) -> None:
        try:
            while not self.loss:
                self.loss = await self._stream(http)
        except httpx.HTTPError as error:
            self.loss = repr(error)

    def longest_pause(self, since: float) -> float:
        return max((b - a for a, b in pairwise(self.arrivals) if b > since), default=0)

    async def _stream(self, http: httpx.AsyncClient) -> str | None:
        async with http.stream("POST", CHAT, content=self._body) as response:
            if response.is_error:
                return (await response.aread()).decode()
            async for data in event_data(response):
                if data == b"[DONE]":
                    return None
                if data.startswith(b'{"error"'):
                    return data.decode()
                self.arrivals.append(time.monotonic())
        return "the stream ended without [DONE]"


@asynccontextmanager
async def streaming(http: httpx.AsyncClient, bystanders: list[Bystander]) -> AsyncIterator[None]:
    tasks = [asyncio.create_task(bystander.listen(http)) for bystander in bystanders]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def more_tokens(bystanders: list[Bystander], count: int) -> None:
    """Waits until each has received so many more, or is lost."""
    for bystander, goal in [(each, len(each.arrivals) + count) for each in bystanders]:
        while len(bystander.arrivals) < goal and not bystander.loss:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
