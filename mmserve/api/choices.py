"""What OpenAI's routes write in the same way."""

from collections.abc import Iterator
from typing import Any

import msgspec

from mmserve.api import wire
from mmserve.intake.tokenizer import Tokenizer
from mmserve.ipc.messages import Score
from mmserve.request import IMAGE_SLOT
from mmserve.supervisor.journal import Generation


def usage(generations: list[Generation], choices: int = 1) -> dict[str, Any]:
    """A prompt counts once, however many choices it has."""
    firsts = generations[::choices]
    prompt = sum(len(first.prompt) for first in firsts)
    completion = sum(len(generation.tokens) for generation in generations)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {
            "cached_tokens": sum(first.cached_tokens for first in firsts),
            "image_tokens": sum(first.image_tokens for first in firsts),
        },
    }


def choice(generation: Generation, stop_token_ids: list[int]) -> dict[str, Any]:
    """`stop_reason` names the client's own stop string or token, and not the model's."""
    if (finish := generation.finish) is None:
        return {"index": generation.index, "finish_reason": None, "logprobs": None}
    is_own = isinstance(finish.matched, str) or finish.matched in stop_token_ids
    return {
        "index": generation.index,
        "finish_reason": finish.reason,
        "logprobs": None,
        "stop_reason": finish.matched if is_own else None,
    }


def token_logprobs(
    tokenizer: Tokenizer, generation: Generation, positions: range, alternatives: int
) -> Iterator[dict[str, Any]]:
    def entry(id: int, logprob: float) -> dict[str, Any]:
        return {
            "token": tokenizer.token_text(id),
            "bytes": list(tokenizer.token_bytes(id)),
            "logprob": wire.finite(logprob),
        }

    for at in positions:
        top = generation.top[at][:alternatives] if generation.top else ()
        chosen = entry(generation.tokens[at], generation.logprobs[at])
        yield chosen | {"top_logprobs": [entry(*pair) for pair in top]}


async def prompt_logprobs(
    tokenizer: Tokenizer, generation: Generation, alternatives: int
) -> msgspec.Raw:
    """vLLM's form. The first position has no entry, nor has one that an image fills."""

    def entry(id: int, logprob: float, rank: int | None) -> dict[str, Any]:
        text = tokenizer.token_text(id)
        return {"logprob": wire.finite(logprob), "rank": rank, "decoded_token": text}

    def entries(own: int, score: Score) -> dict[int, Any]:
        top = enumerate((score.top or [])[:alternatives], start=1)
        best = {id: entry(id, logprob, rank) for rank, (id, logprob) in top}
        return {own: entry(own, score.logprob, None)} | best

    scores = generation.scores
    return await wire.JsonList().extend(
        entries(id, scores[at]) if at in scores and id != IMAGE_SLOT else None
        for at, id in enumerate(generation.prompt)
    )
