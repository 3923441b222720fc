"""Talks to the server: what it serves now, and the answer to a turn."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from mmserve.client.bodies import chat_body
from mmserve.client.client import Client, Connect
from mmserve.client.replies import CallFailed, Sight, Usage
from mmserve.demo.chat import Options, Turn
from mmserve.demo.failures import OUR_FAULT, Failure, explain, unreadable
from mmserve.demo.request import BadOption, Json, Prompt, response_format, with_data

_CUTS = {"length": "cut short at Most tokens", "repetition": "cut short in a loop"}


class Served(NamedTuple):
    model: str
    adapters: list[str]
    device: str | None
    url: str


class Backend:
    """It remembers nothing of the server, which may be restarted with another model."""

    def __init__(self, connect: Connect) -> None:
        self._connect = connect

    async def served(self) -> Served:
        async with self._connect() as client:
            model, *adapters = await client.models()
            return Served(model, adapters, (await client.server_info()).device, client.url)

    async def answer(self, turns: list[Turn], options: Options, touch: Callable[[], None]) -> None:
        """Fills in the last turn. However this ends, the turn says so."""
        turn = turns[-1]
        try:
            for file in (file for each in turns for file in each.files):
                await file.preview()  # which tells what it is; an earlier turn may not have waited
            async with self._connect() as client:
                await _answer(client, turns, options, touch)
        except BadOption as error:
            turn.failure = Failure(str(error))
        except CallFailed as error:
            turn.failure = explain(error, is_first=all(each.is_left_out for each in turns[:-1]))
        except Exception:
            logging.exception("an answer failed")
            turn.failure = Failure(OUR_FAULT)


async def _answer(
    client: Client, turns: list[Turn], options: Options, touch: Callable[[], None]
) -> None:
    turn = turns[-1]
    settings = await _settings(client, options, options.schema.strip() or turn.own_schema)
    turn.model_type = (await client.model_info()).model_type
    known = set(turn.refused)
    prompt, sight = await _look(client, turns, options)
    if turn.refused.keys() == known:
        turn.body, turn.seen = settings | prompt.fields, prompt.seen(sight)
        touch()
        try:
            body = await asyncio.to_thread(lambda: chat_body(**with_data(settings | prompt.fields)))
            await _stream(client, body, turn, touch)
        except CallFailed as error:
            if not (blamed := prompt.blamed(error)):
                raise
            turn.refused.update([blamed])
    if new := [f"{file.name}: {why}" for file, why in turn.refused.items() if file not in known]:
        turn.failure = unreadable(new, bool(turn.question or set(turn.files) - set(turn.refused)))


async def _settings(client: Client, options: Options, schema: str) -> Json:
    settings = {
        "model": options.adapter or await client.model(),
        "max_tokens": options.max_tokens or await client.default_max_tokens(),
        "temperature": options.temperature,
        "top_p": options.top_p,
    }
    return settings | ({"response_format": response_format(schema)} if schema else {})


async def _look(client: Client, turns: list[Turn], options: Options) -> tuple[Prompt, Sight | None]:
    """Finds every bad file, though a server names only the first."""
    refused = turns[-1].refused
    while (prompt := Prompt(turns, options)).files:
        try:
            if sight := await client.sight(await asyncio.to_thread(with_data, prompt.fields)):
                return prompt, sight
        except CallFailed as error:
            if blamed := prompt.blamed(error):
                refused.update([blamed])
                continue
        # This server does not say, so the previews' decoders judge.
        refused |= {file: file.contents.refusal for file in prompt.files if file.contents.refusal}
        break
    return prompt, None


async def _stream(client: Client, body: bytes, turn: Turn, touch: Callable[[], None]) -> None:
    start, arrivals, usage, cut = time.perf_counter(), [], None, None
    async for delta in client.chat(body):
        usage = delta.usage or usage
        cut = _CUTS.get(delta.finish_reason or "", cut)
        if delta.text or delta.thought:
            arrivals.append(time.perf_counter() - start)
            turn.thought = (turn.thought + delta.thought).lstrip()
            turn.answer = (turn.answer + delta.text).lstrip()
            touch()
    turn.facts = _facts(usage, arrivals, cut)


def _facts(usage: Usage | None, arrivals: list[float], cut: str | None) -> list[str]:
    facts = []
    if usage:
        facts.append(f"{usage.prompt_tokens:,} tokens in, {usage.completion_tokens:,} out")
    if arrivals:
        facts.append(f"first after {arrivals[0]:.2f} s")
    if usage and len(arrivals) > 1:
        speed = (usage.completion_tokens - 1) / (arrivals[-1] - arrivals[0])
        facts.append(f"{speed:,.1f} tokens/s")
    if cut:
        facts.append(cut)
    return facts
