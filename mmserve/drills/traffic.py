"""The drill's requests, and the innocent streams whose fate it measures."""

import asyncio
import io
import json
import random
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from itertools import pairwise
from typing import Any

import httpx
from msgspec import Struct
from PIL import Image

from mmserve.client.bodies import data_url
from mmserve.client.replies import event_data

CHAT = "/v1/chat/completions"
TOKENS_AROUND_A_FAULT = 16
_PHOTO_SIZE = (1024, 768)
_FILLER, _SAMPLE_WORDS = " the", 64
_TOKENS_TO_COME = 368  # with no limit, the streams would wait for each other's room in the KV cache
_LETTER = 70  # in common vocabularies, this id is a whole character
# Drafts would race through an answer of one letter, many tokens to an event.
_UNGUESSABLE: dict[str, Any] = {
    "logit_bias": {str(_LETTER + offset): 100 for offset in range(16)},
    "temperature": 2,
}


class Streams(Struct, frozen=True):
    count: int
    prompt_tokens: int = 0
    """Text fills each prompt up to about so many."""
    answer_tokens: int = TOKENS_AROUND_A_FAULT
    """How far each is into its answer when a fault strikes."""


def question(
    token: int = _LETTER, image: str | None = None, preface: str = "", **fields: Any
) -> dict[str, Any]:
    """Its answer repeats one token whatever the weights, so it meets no poison by chance."""
    content: list[dict[str, Any]] = [{"type": "text", "text": f"{preface}Describe what you see."}]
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


async def bystanders_bodies(
    http: httpx.AsyncClient, streams: Streams, has_tower: bool
) -> list[dict[str, Any]]:
    """Each has a photo of its own, and no page in common with another."""
    images = [photo(_PHOTO_SIZE, seed) if has_tower else None for seed in range(streams.count)]

    def body(number: int, words: int) -> dict[str, Any]:
        preface = f"{number}{_FILLER * words}. " if streams.prompt_tokens else ""
        length = streams.answer_tokens + _TOKENS_TO_COME
        return question(image=images[number], preface=preface, max_tokens=length, **_UNGUESSABLE)

    async def tokens_with(words: int) -> int:
        reply = await http.post("/tokenize", json={"messages": body(0, words)["messages"]})
        return int(reply.raise_for_status().json()["count"])

    words = 0
    if streams.prompt_tokens:
        least, more = await tokens_with(0), await tokens_with(_SAMPLE_WORDS)
        words = (streams.prompt_tokens - least) * _SAMPLE_WORDS // (more - least)
    return [body(number, words) for number in range(streams.count)]


class Bystander:
    """Streams one answer after another, and notes when their tokens arrive."""

    def __init__(self, body: dict[str, Any]) -> None:
        self._body = json.dumps(body | {"stream": True})
        self.arrivals: list[float] = []
        self.beginnings: set[float] = set()
        """The arrivals that were the first of their answers."""
        self.loss: str | None = None

    async def listen(self, http: httpx.AsyncClient) -> None:
        try:
            while not self.loss:
                self.loss = await self._stream(http)
        except httpx.HTTPError as error:
            self.loss = repr(error)

    def gaps(self) -> Iterator[tuple[float, float]]:
        return pairwise(self.arrivals)

    def longest_pause(self, since: float) -> float:
        return max((b - a for a, b in self.gaps() if b > since), default=0)

    async def _stream(self, http: httpx.AsyncClient) -> str | None:
        async with http.stream("POST", CHAT, content=self._body) as response:
            if response.is_error:
                return (await response.aread()).decode()
            first = len(self.arrivals)
            async for data in event_data(response):
                if data == b"[DONE]":
                    return None
                if data.startswith(b'{"error"'):
                    return data.decode()
                self.arrivals.append(time.monotonic())
                self.beginnings.add(self.arrivals[first])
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


async def more_tokens(bystanders: list[Bystander], count: int = TOKENS_AROUND_A_FAULT) -> None:
    """Waits until each has received so many more, or is lost."""
    for bystander, goal in [(each, len(each.arrivals) + count) for each in bystanders]:
        while len(bystander.arrivals) < goal and not bystander.loss:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
