import asyncio
import threading

import pytest

from mmserve.client.bodies import chat_body
from mmserve.client.client import Client, api_root
from mmserve.client.replies import CallFailed
from tests.cli.peers import DONE, Refusal, answer, ending, event, piece


def chat(url, **options):
    async def collect():
        async with Client(url, **options) as client:
            return [delta async for delta in client.chat(chat_body(await client.model(), []))]

    return asyncio.run(collect())


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("localhost:8000", "http://localhost:8000/v1"),
        ("http://[::1]:8000/", "http://[::1]:8000/v1"),
        ("https://example.test/v1/", "https://example.test/v1"),
        ("https://example.test/v1/chat/completions", "https://example.test/v1"),
        ("https://example.test/team", "https://example.test/team/v1"),
        ("https://example.test/v1beta/openai/", "https://example.test/v1beta/openai"),
    ],
)
def test_an_address_may_be_written_in_any_usual_way(written, meant):
    assert api_root(written) == meant


@pytest.mark.parametrize("url", ["ftp://example.test", "http://", "host:port", "host:99999"])
def test_what_is_no_address_is_refused(url):
    with pytest.raises(CallFailed, match="URL"):
        api_root(url)


def test_text_survives_any_framing(peer):
    texts = ["猫", "\u2028", "\x85", "a\nb"]
    stream = b": keep-alive\n\n" + b"".join(answer(*texts))
    stream = stream.replace(b"data: ", b"data:").replace(b"\n", b"\r\n")
    peer.reply = lambda _: [bytes([byte]) for byte in stream]
    deltas = chat(peer.url)
    assert [delta.text for delta in deltas if delta.text] == texts
    assert deltas[-1].usage.completion_tokens == 4


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (Refusal(400, b'{"error": {"message": "too\\nlong"}}'), r"^too long \(HTTP 400\)$"),
        (Refusal(503, b'{"object": "error", "message": "full"}'), r"^full \(HTTP 503\)$"),
        (Refusal(404, b'{"detail": "Not here"}'), r"^Not here \(HTTP 404\)$"),
        (Refusal(502, b"<html>\xff" + b"x" * 9999), r"^<html>.{294} \(HTTP 502\)$"),
        (Refusal(307, b""), r"Redirect \(HTTP 307\)"),
        ([piece("A"), event({"error": {"message": "died"}}), DONE], r"^died \(during the stream"),
        ([event({"object": "error", "message": "died"}), ending(1)], r"^died \(during the stream"),
        ([piece("A"), piece("", "abort"), DONE], "abort"),
        ([piece("A")], "ended before"),
        ([piece("A"), DONE], "ended before"),
        ([b"data: {oops\n\n"], "unreadable"),
        ([b'{"choices": []}'], "ended before"),
    ],
)
def test_every_kind_of_failure_is_raised(peer, reply, message):
    peer.reply = lambda _: reply
    with pytest.raises(CallFailed, match=message):
        chat(peer.url)


def test_silence_is_a_failure(peer):
    given_up = threading.Event()

    def stall(_):
        yield piece("A")
        given_up.wait(60)

    peer.reply = stall
    with pytest.raises(CallFailed, match=r"silent for 0\.5 s"):
        chat(peer.url, timeout=0.5)
    given_up.set()


def test_a_proxy_is_not_asked_for_loopback(peer, closed_url, monkeypatch):
    monkeypatch.setenv("http_proxy", closed_url)
    monkeypatch.setenv("no_proxy", "")
    assert chat(peer.url)[0].text == "A"


def test_secrets_stay_out_of_messages(closed_url):
    with pytest.raises(CallFailed, match=f"^cannot connect to {closed_url}: "):
        chat(closed_url.replace("://", "://name:secret@"))
    with pytest.raises(CallFailed, match="line break") as failure:
        chat(closed_url, api_key="secret\n")
    assert "secret" not in str(failure.value)
