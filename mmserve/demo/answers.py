"""What the page shows of an answer as it grows. Nothing here knows Gradio."""

import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from mmserve.client import CallFailed, Client, Usage, chat_body


@dataclass(frozen=True)
class Answer:
    text: str = ""
    note: str = ""
    failure: str = ""


@dataclass(frozen=True)
class Backend:
    url: str
    api_key: str | None
    model: str
    device: str | None

    @classmethod
    async def at(cls, url: str, api_key: str | None) -> Self:
        async with Client(url, api_key) as client:
            return cls(url, api_key, await client.model(), await client.device())

    async def answer(
        self, messages: Sequence[dict[str, Any]], image_names: Sequence[str], **sampling: Any
    ) -> AsyncIterator[Answer]:
        """The whole answer so far, again and again. A failure is its last state."""
        answer, usage, is_cut_short = Answer(note="Looking…"), None, False
        yield answer
        start, arrivals = time.perf_counter(), []
        try:
            async with Client(self.url, self.api_key) as client:
                async for delta in client.chat(chat_body(self.model, messages, **sampling)):
                    usage = delta.usage or usage
                    is_cut_short |= delta.finish_reason == "length"
                    if delta.text:
                        arrivals.append(time.perf_counter() - start)
                        yield (answer := Answer((answer.text + delta.text).lstrip()))
        except CallFailed as error:
            yield Answer(answer.text, failure=error.naming(image_names))
        else:
            yield replace(answer, note=_summary(usage, arrivals, is_cut_short))


def _summary(usage: Usage | None, arrivals: list[float], is_cut_short: bool) -> str:
    facts = []
    if usage:
        facts.append(f"{usage.prompt_tokens:,} tokens in, {usage.completion_tokens:,} out")
    if arrivals:
        facts.append(f"first after {arrivals[0]:.2f} s")
    if usage and len(arrivals) > 1:
        facts.append(
            f"{(usage.completion_tokens - 1) / (arrivals[-1] - arrivals[0]):,.0f} a second"
        )
    if is_cut_short:
        facts.append("cut short at the limit")
    return " · ".join(facts)
