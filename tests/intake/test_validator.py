"""A call that the validator refuses is told its own fault, and soon."""

import asyncio

import pytest

from mmserve.callers import Share
from mmserve.errors import Unavailable
from mmserve.grammar.kinds import Grammar
from mmserve.grammar.match import GrammarCost, Match
from mmserve.grammar.matchers import Grammars
from mmserve.ipc.pool import Owner
from mmserve.settings import Settings
from mmserve.text.tokenizer import Tokenizer
from tests.api.traffic import CHAT, IMAGE, assert_refused, chat_body, image_part
from tests.intake.media.image_host import image_host
from tests.servers import generate_body


def test_a_bad_row_is_named_although_it_shares_a_download_with_another(guarded):
    guarded.generate("<image>", image_data=IMAGE)  # so that the first row waits only for the URL
    with image_host() as host:
        url = f"{host.url}/stall"
        body = generate_body(["<image><image>"] * 2, image_data=[[url, IMAGE], ["!", url]])
        assert_refused(guarded.post(body), "image_data[1][0]", "base64")
        guarded.assert_everything_came_back()


def test_a_minimum_that_does_not_fit_is_not_blamed_on_a_maximum_that_nobody_gave(server):
    body = chat_body(max_tokens=None, min_tokens=10**6)
    assert_refused(server.post(body, CHAT), "min_tokens", "--context-length")


def test_a_maximum_of_the_whole_context_means_all_that_fit(server):
    context = server.info()["context_length"]
    body = {"input_ids": [1] * (context - 5)}
    body["sampling_params"] = {"max_new_tokens": context, "ignore_eos": True}
    meta = server.post(body).json()["meta_info"]
    assert (meta["completion_tokens"], meta["finish_reason"]["type"]) == (5, "length")


def test_a_grammar_that_is_too_large_is_refused_before_any_image_is_decoded(server):
    body = chat_body(image_part("AAAA"), regex="a" * (Settings().max_grammar_bytes + 1))
    assert_refused(server.post(body, CHAT), "regex", "--max-grammar-bytes")


def test_a_grammar_that_comes_after_the_shutdown_starts_no_process(model):
    tokenizer = Tokenizer(model, None)

    async def scenario():
        grammars = Grammars(Settings(), tokenizer, len(tokenizer.ids), frozenset())
        await grammars.close()
        with pytest.raises(Unavailable, match="shutting down"):
            await grammars.allowed_tokens(
                Match(Grammar("regex", b"a"), Owner("", Share()), GrammarCost())
            )
        assert grammars.pids == []

    asyncio.run(scenario())
