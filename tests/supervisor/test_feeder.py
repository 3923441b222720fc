"""The answers that the next step waits for have their tokens read first."""

from types import SimpleNamespace

import pytest

from mmserve.ipc.masks import Ahead, Mask
from mmserve.ipc.messages import Token
from mmserve.supervisor.feeder import by_urgency

ANY = b"\xff"
PATH = [Ahead(token, True, ANY) for token in (1, 2, 3)]


@pytest.mark.parametrize(
    "mask", [Mask(2, 0, ANY), Mask(2, 0, ANY, path=PATH), Mask(2, 2, b""), Mask(2, 99, b"")]
)
@pytest.mark.parametrize("drawn", [[1], [1, 2], [1, 2, 3], [1, 2, 3, 4]])
def test_an_answer_goes_first_and_whole_if_it_needs_a_new_mask(mask, drawn):
    sent = {1: SimpleNamespace(mask=None, tokens=[]), 2: SimpleNamespace(mask=mask, tokens=[])}
    free, gone = (Token(id, 7, 0, None, None, 0) for id in (1, 3))
    guided = [Token(2, token, 0, None, None, 0) for token in drawn]
    tokens = [free, *guided, gone]
    needs_a_mask = mask.at(len(drawn), drawn) is None
    assert by_urgency(tokens, sent) == ([guided, [free, gone]] if needs_a_mask else [tokens])
