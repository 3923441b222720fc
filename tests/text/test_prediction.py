import random
from array import array

import pytest

from mmserve.text.prediction import PredictionCount
from mmserve.text.token_strings import spell


def count(prediction, answer):
    counter = PredictionCount(spell(array("i", prediction)))
    for id in answer:
        counter.add(id)
    return counter.accepted, counter.rejected


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ([*range(20)], (20, 0)),
        ([*range(8)], (8, 12)),
        ([99, 98, *range(20), 97], (20, 0)),
        ([*range(5), *range(12, 20)], (13, 7)),
        ([*range(10, 20), *range(10)], (20, 0)),
        ([*range(10), *range(10)], (10, 10)),
        ([7, 3, 11, 4, 5], (0, 20)),
    ],
)
def test_the_tokens_that_appear_are_counted_once(answer, expected):
    assert count(range(20), answer) == expected


def test_no_more_are_accepted_than_were_written():
    draw = random.Random(0)
    for _ in range(200):
        answer = draw.choices(range(3), k=draw.randrange(30))
        assert count(draw.choices(range(3), k=60), answer)[0] <= len(answer)


def test_every_id_is_one_character_in_short_and_long_runs():
    ids = array("i", [0, 0xD800, 0xDC00, 262_143, -1, 0] * 10)
    assert list(spell(ids)) == [spell(array("i", [id])) for id in ids]
