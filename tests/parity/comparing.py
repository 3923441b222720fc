"""Holds a server's answers to those of transformers."""

from typing import NamedTuple

import pytest
import torch
from transformers import BatchFeature

from tests.checkpoints import Oracle, spelt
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


def assert_rounds_like_transformers(answers, inputs, folder, dtype):
    """Compares both errors against fp32, over the answers' top logprobs."""
    exact, rounded = Oracle(folder), Oracle(folder, getattr(torch, dtype), DEVICE)
    our_errors, their_errors = [], []
    for answer, prompt in zip(answers, inputs, strict=True):
        top = answer["meta_info"]["output_top_logprobs"]
        ours = torch.tensor([[entry[0] for entry in entries] for entries in top])
        ids = torch.tensor([[entry[1] for entry in entries] for entries in top])
        truth = exact.logprobs_after(prompt, answer["output_ids"]).gather(1, ids)
        narrowed = BatchFeature(dict(prompt)).to(device=DEVICE, dtype=rounded.dtype)
        theirs = rounded.logprobs_after(narrowed, answer["output_ids"]).gather(1, ids)
        our_errors.append(ours - truth)
        their_errors.append(theirs - truth)
    ours, theirs = (
        torch.cat(errors).square().mean().sqrt() for errors in (our_errors, their_errors)
    )
    print(f"RMS logprob error in {dtype}: ours {ours:.5f}, transformers {theirs:.5f}")
    assert ours <= 1.3 * theirs
