"""Guesses, judged by the steps that an answer would take with them."""

import random
import time
from array import array

import pytest

from mmserve.engine.lookup import Lookup
from mmserve.request import IMAGE_SLOT, Hint, Request, Sampling, Source

MOST = 15
PROMPT = [1, IMAGE_SLOT, IMAGE_SLOT, 2]


def words(count, seed=0):
    return random.Random(seed).choices(range(1000, 200_000), k=count)


def lookup_for(prompt, hint):
    packed = Hint(Source.PREDICTION, array("i", hint).tobytes()) if hint else None
    return Lookup(Request(prompt=array("i", prompt).tobytes(), sampling=Sampling(), hint=packed))


def steps(answer, hint=(), prompt=PROMPT):
    lookup, tokens, count = lookup_for(prompt, hint), array("i", prompt), 0
    left = answer[::-1]
    while left:
        guess = lookup.guess(tokens, MOST)
        if guess:
            assert 0 < len(guess.tokens) <= MOST and min(guess.tokens) >= 0 and guess.kind < 6
        for draft in [*(guess.tokens if guess else ()), None]:
            tokens.append(left.pop())
            if not left or tokens[-1] != draft:
                break
        count += 1
    return count


TEXT = words(320)


@pytest.mark.parametrize(
    ("answer", "most_steps"),
    [
        (TEXT, 20),
        ([*TEXT[:100], 5, *TEXT[101:]], 21),
        ([*TEXT[:100], *words(10, seed=1), *TEXT[100:]], 32),
        ([*TEXT[:100], *TEXT[140:]], 21),
        ([*TEXT[200:], *TEXT[:200]], 30),
    ],
    ids=["same", "changed", "added", "dropped", "moved"],
)
def test_the_place_in_a_hint_is_found_again(answer, most_steps):
    assert steps(answer, TEXT) <= most_steps


def test_markup_between_paragraphs_is_learnt_but_for_its_numbers():
    def page(paragraphs):
        numbers, answer = iter(range(100, 1000)), []
        for start in range(0, 10 * paragraphs, 10):
            answer += [3, 4, 5, next(numbers), 6, 7, 8, next(numbers), 9, *TEXT[start : start + 10]]
        return answer

    # A step for each number, and one that ends at the next paragraph's first tag.
    assert steps(page(22), TEXT) - steps(page(2), TEXT) <= 20 * 3


@pytest.mark.parametrize("is_hint", [False, True])
def test_a_passage_is_found_anywhere_in_a_long_text(is_hint):
    text = words(100_000)
    where = {"hint": text} if is_hint else {"prompt": text}
    assert steps(text[50_000:50_800], **where) <= 800 // (MOST + 1) + 30


def test_a_loop_is_guessed_beyond_the_tokens_so_far():
    assert steps([7, 8, 9] * 100) <= 4 + 300 // (MOST + 1) + 1


def test_a_guess_stops_at_an_image():
    prompt = [5, 6, 7, IMAGE_SLOT, 8, 5]
    assert lookup_for(prompt, ()).guess(array("i", prompt), MOST).tokens.tolist() == [6, 7]
    assert lookup_for(prompt, ()).guess(array("i", [*prompt, 6, 7]), MOST) is None


def test_nothing_is_guessed_from_nothing():
    assert lookup_for(PROMPT, ()).guess(array("i", [*PROMPT, *TEXT]), MOST) is None


@pytest.mark.parametrize("seed", range(20))
def test_any_texts_give_well_formed_guesses(seed):
    draw = random.Random(seed)
    prompt = [*draw.choices([IMAGE_SLOT, 0, 1, 2], k=draw.randrange(30)), 0]
    hint, answer = (draw.choices(range(draw.randint(1, 9)), k=k) for k in (seed * 3, 200))
    assert steps(answer, hint, prompt) <= len(answer)


def test_a_guess_costs_no_more_in_a_longer_text():
    def seconds(length):
        same = [9] * length  # the worst for a search: nearly every place matches
        lookup, tokens = lookup_for(same, same), array("i", same)
        lookup.guess(tokens, MOST)
        began = time.thread_time()
        for id in range(10, 500):
            tokens.extend([id, 9])
            lookup.guess(tokens, MOST)
        return time.thread_time() - began

    assert min(seconds(1_000_000) for _ in range(3)) < 10 * seconds(10_000)
