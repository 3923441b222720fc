"""The network, the page, the demo and the server each go away and come back."""

import gc
import time

from anyio.from_thread import start_blocking_portal
from playwright.sync_api import expect

from mmserve.client.client import Client
from mmserve.demo.backend import Backend
from mmserve.demo.chat import Chats, Options, Turn
from mmserve.demo.files import Files
from tests.cli.commands import HOUSE
from tests.cli.peers import answer, ending, piece
from tests.demo.demos import KEY, Dictation, files_in
from tests.vision import pdfs


def test_an_answer_outlasts_a_cut_network_and_a_reload(visitor, peer):
    page, peer.reply = visitor.page, (reply := Dictation(piece("One")))
    with visitor.setting("Settings", "System prompt", "Count."):
        visitor.send("Go", HOUSE)
        expect(visitor.answer).to_have_text("One")
        page.context.set_offline(True)
        reply.say(piece(" two"))
        expect(page.get_by_text("The demo cannot be reached")).to_be_visible()
        visitor.write("A draft")
        visitor.box.press("Enter")
        expect(visitor.notice).to_have_text("That did not reach the demo.")
        expect(visitor.box).to_have_value("A draft")

        reply.say(piece(" three"))
        page.context.set_offline(False)
        expect(visitor.answer).to_have_text("One two three")
        expect(page.get_by_text("The demo cannot be reached")).to_be_hidden()

        page.reload()
        expect(visitor.answer).to_have_text("One two three")
        visitor.open_tab("Settings")
        expect(page.get_by_label("System prompt")).to_have_value("Count.")
        reply.say(piece(" four"), ending(4))
        visitor.wait()
        peer.reply = lambda _: answer("Five")
        visitor.ask("Next?")
    system, asked, answered, _ = peer.bodies[-1]["messages"]
    assert system == {"role": "system", "content": "Count."}
    assert (files_in(asked), answered["content"]) == ([HOUSE.read_bytes()], "One two three four")


def test_a_restarted_demo_says_that_the_chat_is_gone(site, visitor, peer):
    visitor.ask("What?", HOUSE)
    site.kill()
    site.start()
    expect(visitor.notice).to_contain_text("This chat is gone")
    expect(visitor.answer).to_have_text("A cat")

    # It would be answered without the picture that is still on the screen.
    visitor.write("Its colour?", HOUSE)
    with visitor.holding("**/chat/ask"):
        visitor.box.press("Enter")
        expect(visitor.box).to_have_value("")
    expect(visitor.box).to_have_value("Its colour?")
    expect(visitor.attached).to_have_count(1)
    assert len(peer.bodies) == 1

    visitor.page.reload()
    expect(visitor.page.locator(".welcome")).to_be_visible()
    expect(visitor.notice).to_contain_text("This chat is gone")
    visitor.ask("Anew")
    expect(visitor.notice).to_be_empty()
    assert len(peer.bodies[-1]["messages"]) == 1


def test_the_name_and_the_adapters_follow_the_server(visitor, peer):
    name, adapter = visitor.page.locator("#server"), visitor.page.get_by_label("Adapter")
    peer.models = ["first<b>", "maps"]
    visitor.open_tab("Settings")
    expect(name).to_have_text("first<b>")
    adapter.click()
    visitor.page.get_by_role("option", name="maps").click()
    visitor.ask("Where?")

    peer.models = ["second"]
    expect(name).to_have_text("second")
    expect(adapter).to_be_hidden()
    expect(visitor.notice).to_have_text("The server no longer has the adapter maps.")
    visitor.page.reload()  # which brings back the last question's settings
    expect(visitor.notice).to_have_text("The server no longer has the adapter maps.")
    visitor.ask("And now?")
    assert [body["model"] for body in peer.bodies] == ["maps", "second"]
    expect(visitor.turns.last).to_contain_text("by second")


def test_a_look_at_the_server_that_gets_no_reply_is_not_the_last(visitor, peer):
    page, held = visitor.page, []
    page.route("**/chat/server", lambda route: held.append(route), times=2)
    while len(held) < 2:  # the first may be the one that follows New chat
        page.wait_for_timeout(10)
    peer.models = ["later"]
    expect(page.locator("#server")).to_have_text("later")
    for route in held:
        route.abort()


def test_a_chat_that_nobody_watches_is_stopped_and_later_forgotten(peer, tmp_path):
    peer.reply = reply = Dictation(piece("One"))
    chats = Chats(Backend(lambda: Client(peer.url, KEY)).answer)
    files = Files(tmp_path, tmp_path)
    with start_blocking_portal() as portal:  # the browser has this thread's event loop
        file = portal.call(files.take, HOUSE, "")
        chat = chats.open("closed tab", "")
        portal.call(chat.ask, Turn("Go", [file]), Options())
        reply.has_begun.wait()
        portal.call(chats.tidy, chat.watched + 30)
        assert chat.is_busy
        portal.call(chats.tidy, chat.watched + 200)
        reply.has_hung_up.wait()
        assert chats.find("closed tab")
        portal.call(chats.tidy, time.monotonic() + 4000)
        assert not chats.find("closed tab")

    assert file.path.exists()
    del chat, file
    files.forget_unused()
    gc.collect()
    assert not any(tmp_path.iterdir())


def test_a_turn_that_was_stopped_before_its_preview_is_sent_as_what_it_is(peer, tmp_path):
    (document := tmp_path / "a.pdf").write_bytes(pdfs.numbered(3))
    backend, files = Backend(lambda: Client(peer.url, KEY)), Files(tmp_path, tmp_path)
    with start_blocking_portal() as portal:
        turns = [Turn("Read it", [portal.call(files.take, document, "")]), Turn("Well?", [])]
        portal.call(backend.answer, turns, Options(pages="2"), lambda: None)
    assert peer.bodies[0]["mm_processor_kwargs"] == {"pages": "2"}
    assert [each.page for each in turns[-1].seen] == [1]


def test_many_chats_from_one_address_do_not_push_out_anothers():
    chats = Chats(answer=None)
    other = chats.open("other", "127.0.0.1")
    for number in range(1500):
        chats.open(str(number), "127.0.0.2").watched = other.watched + number + 1
    with start_blocking_portal() as portal:
        portal.call(chats.tidy, other.watched)
    assert chats.find("other") and chats.find("1499") and not chats.find("0")
