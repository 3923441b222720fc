"""The masks that a matcher works out ahead of an answer."""

import json
from math import inf
from random import Random

import pytest

from mmserve.grammar.compiler import Compiler, Vocabulary
from mmserve.text.tokenizer import Tokenizer
from tests.grammar.test_matchers import SCHEMA


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return Tokenizer(checkpoint("qwen2"), None)


@pytest.fixture(scope="module")
def compiler(tokenizer):
    original = tokenizer.original
    words = len(tokenizer.ids), original.eos_token_id, tokenizer.special_ids, frozenset()
    return Compiler(original.backend_tokenizer.to_str(), Vocabulary(*words))


@pytest.mark.parametrize(
    ("guess", "text", "forced"),
    [("", "no: ", "no: "), ("no: 7x", "no: 7 end", "no:  end"), ("yes", "no: ", "no: ")],
)
def test_a_path_follows_an_allowed_guess_and_what_is_forced(
    compiler, tokenizer, guess, text, forced
):
    matcher, _ = compiler.start("regex", rb"no: \d end")
    path = compiler.look_ahead(matcher, tokenizer.encode(guess, False), inf).path
    assert tokenizer.decode([ahead.token for ahead in path]) == text
    assert tokenizer.decode([ahead.token for ahead in path if ahead.is_forced]) == forced


def test_a_paths_masks_are_those_of_a_matcher_that_never_looked_ahead(compiler, tokenizer):
    random, grammar, checked = Random(0), json.dumps(SCHEMA).encode(), 0

    def mask_after(answer):
        fresh, _ = compiler.start("json_schema", grammar)
        fresh.consume_tokens(answer)
        return compiler.mask(fresh)

    for _ in range(10):
        (matcher, _), answer = compiler.start("json_schema", grammar), []
        while not matcher.is_accepting():
            mask, path, scout = compiler.look_ahead(matcher, answer[-3:], inf)
            assert mask == mask_after(answer)
            ahead = list(answer)
            for token, _, bits in path:
                ahead.append(token)
                assert bits == mask_after(ahead)
                checked += 1
            assert compiler.mask(scout) == mask_after(ahead)
            answer.append(random.choice([t for t in tokenizer.ids if mask[t // 8] >> t % 8 & 1]))
            matcher.consume_token(answer[-1])
    assert checked > 100
