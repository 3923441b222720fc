"""The drill's bad neighbours: one client each, given as the bytes that its connections send."""

import io
import json
import resource
from collections.abc import Callable
from typing import Any, NamedTuple

from PIL import Image

from mmserve.client.bodies import data_url
from mmserve.drills.scenarios import IMAGES, LAST_POISON
from mmserve.drills.traffic import CHAT, question
from mmserve.settings import MIB

Info = dict[str, Any]

_CRASH = f"exit:{LAST_POISON}"
_LONGEST_PROMPT = 100_000
_MOST_IDLE = 20_000  # the ports of one address run out soon after
_SLOW_GRAMMAR = "root ::= x\nx ::= x x | [ -~] | x x x"


class Neighbour(NamedTuple):
    name: str
    sends: Callable[[Info], list[bytes]]
    """What each of its connections sends, given /server_info. It never reads a reply."""
    leaves_after: float | None = None
    """The seconds after which it closes each connection, before it opens the next."""
    needs: str | None = None
    injection: str | None = None
    restarts: int = 0
    """The most that it may cost."""


def _post(path: str, body: Any, headers: str = "", missing: int = 0) -> bytes:
    content = body if isinstance(body, bytes) else json.dumps(body, ensure_ascii=False).encode()
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(content) + missing}"
    return f"{head}\r\n{headers}\r\n".encode() + content


def _prompts(prompts: list[Any], **sampling: Any) -> bytes:
    harmless = {"logit_bias": question()["logit_bias"], "temperature": 0, "ignore_eos": True}
    return _post("/generate", {"input_ids": prompts, "sampling_params": harmless | sampling})


def _room(info: Info) -> int:
    return int(min(info["context_length"], info["max_total_num_tokens"]))


def _crowd(info: Info) -> list[bytes]:
    return [_prompts([[70, 71 + row] for row in range(32)], n=128, max_new_tokens=_room(info) // 2)]


def _long_prompt(info: Info) -> list[bytes]:
    length = min(_room(info) - 16, _LONGEST_PROMPT)
    return [_prompts([[70 + at % 23 for at in range(length)]], max_new_tokens=8)]


def _slow_grammar(_: Info) -> list[bytes]:
    sampling = {"n": 128, "max_new_tokens": 512, "ebnf": _SLOW_GRAMMAR, "ignore_eos": False}
    return [_prompts([[70], [71]], **sampling)]


def _asking_about(image: bytes, name: str) -> bytes:
    return _post(CHAT, question(image=data_url(image, name), max_tokens=1))


def _slow_jpegs(_: Info) -> list[bytes]:
    """Each repeat of a progressive scan is a few bytes, and a pass over the whole image."""
    calls = []
    for shade in (100, 200):
        Image.new("L", (6000, 6000), shade).save(file := io.BytesIO(), "JPEG", progressive=True)
        whole, end = file.getvalue()[:-2], b"\xff\xd9"
        last_scan = whole[whole.rindex(b"\xff\xda") :]
        calls.append(_asking_about(whole + last_scan * 3000 + end, "slow.jpg"))
    return calls


def _huge_pngs(info: Info) -> list[bytes]:
    side = int(info["max_image_pixels"] ** 0.5)
    Image.new("1", (side, side)).save(file := io.BytesIO(), "PNG")
    return [_asking_about(file.getvalue() + bytes([copy]), "huge.png") for copy in range(10)]


def _largest_text(info: Info) -> bytes:
    return b"a" * (info["max_body_bytes"] - 6 * MIB if info["max_body_bytes"] > 6 * MIB else 1)


def _idle(_: Info) -> list[bytes]:
    return [b""] * min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 512, _MOST_IDLE)


def _crashing(rows: int, first: int) -> bytes:
    return _prompts([[first + row, LAST_POISON] for row in range(rows)], max_new_tokens=1)


def _from_a_web_page(_: Info) -> list[bytes]:
    headers = "origin: http://elsewhere.invalid\r\ncontent-type: text/plain\r\n"
    return [_post("/abort_request", {"abort_all": True}, headers)]


NEIGHBOURS = (
    Neighbour("crowd", _crowd),
    Neighbour("two-crowds", lambda info: 2 * _crowd(info)),
    Neighbour("long-prompt", _long_prompt),
    Neighbour("slow-grammar", _slow_grammar),
    Neighbour("logprobs", lambda _: [_post(CHAT, question(n=128, logprobs=True, top_logprobs=20))]),
    Neighbour("half-sent", lambda info: 9 * [_post(CHAT, _largest_text(info), missing=1)]),
    Neighbour("slow-jpegs", _slow_jpegs, leaves_after=0.5, needs=IMAGES),
    Neighbour("huge-pngs", _huge_pngs, needs=IMAGES),
    Neighbour(
        "long-integers",
        lambda _: [_post(CHAT, b'{"a": [%b]}' % b",".join([b"9" * 4299] * 62_000))],
    ),
    Neighbour("heads", lambda _: 60 * [b"POST / HTTP/1.1\r\n" + b"a: b\r\n" * (MIB // 6 - 9)]),
    Neighbour(
        "wide-text",
        lambda info: [_post("/generate", b'{"text": "%b\xf0\x9f\x98\x80"}' % _largest_text(info))],
    ),
    Neighbour("idle", _idle),
    Neighbour("web-page", _from_a_web_page),
    Neighbour("crashing-rows", lambda _: [_crashing(12, 70)], injection=_CRASH, restarts=4),
    Neighbour(
        "crash-and-leave",
        lambda _: 8 * [_crashing(1, 90)],
        leaves_after=0.3,
        injection=_CRASH,
        restarts=2,
    ),
)
