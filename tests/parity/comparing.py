"""Holds a server's answers to those of transformers."""

from typing import NamedTuple

import pytest
import torch

from tests.checkpoints import spelt
from tests.servers import GREEDY, data_url

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = 1e-3


class Case(NamedTuple):
    text: str
    images: tuple = ()


def ask(server, cases, tokens=8, **fields):
    """Sends the cases as one batch."""
    return server.generate(
        [spelt(case.text, server.model_type) for case in cases],
        sampling=GREEDY | {"max_new_tokens": tokens},
        image_data=[[data_url(image) for image in case.images] for case in cases],
        return_logprob=True,
        **fields,
    )


def assert_is_greedy(answer, oracle, inputs):
    """It is if each of its tokens is the best after those before it."""
    ids, meta = answer["output_ids"], answer["meta_info"]
    assert meta["prompt_tokens"] == inputs["input_ids"].numel()
    best = oracle.logprobs_after(inputs, ids)[:, : len(oracle.tokenizer)].max(1)
    assert ids == best.indices.tolist()
    logprobs = [logprob for logprob, _, _ in meta["output_token_logprobs"]]
    assert logprobs == pytest.approx(best.values.tolist(), abs=TOLERANCE)


def assert_matches(server, oracle, *cases, tokens=8, **fields):
    """Returns each answer's meta_info."""
    answers = ask(server, cases, tokens, **fields)
    for case, answer in zip(cases, answers, strict=True):
        assert len(answer["output_ids"]) == tokens
        assert_is_greedy(answer, oracle, oracle.inputs(*case))
    server.assert_everything_came_back()
    return [answer["meta_info"] for answer in answers]
