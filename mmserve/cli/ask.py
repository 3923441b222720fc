"""Ask one question about pictures or PDFs, and stream the answer."""

import argparse
import asyncio
import re
import sys
from contextlib import ExitStack
from pathlib import Path

from rich.console import Console

from mmserve.cli.connection import add_server_choice, own_server, running_server
from mmserve.cli.flags import count, read_settings, temperature
from mmserve.client.bodies import chat_body, data_url, user_turn
from mmserve.client.client import ANSWER_TOKENS, THINKING_TOKENS, Client, Connect
from mmserve.client.replies import CallFailed
from mmserve.errors import StartupError
from mmserve_vision.formats import recognise

# A picture can tell a model what to write, and a terminal would obey its escape sequences.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_CUTS = {
    "length": "was cut short (see --max-tokens)",
    "repetition": "was cut short, as it kept repeating itself",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "images", nargs="+", metavar="IMAGE", help="a picture or a PDF, or - for stdin"
    )
    parser.add_argument("question", metavar="QUESTION")
    parser.add_argument(
        "--detail",
        choices=("auto", "low"),
        default="auto",
        help="low is one tile, and far quicker on a CPU (default: auto)",
    )
    parser.add_argument(
        "--pages", metavar="TEXT", help="those of a PDF or TIFF to take, as in 1-3,7 (default: all)"
    )
    parser.add_argument(
        "--max-tokens",
        type=count,
        metavar="N",
        help="the most tokens in the answer "
        f"(default: {ANSWER_TOKENS}, or about {THINKING_TOKENS} for a model that thinks)",
    )
    parser.add_argument(
        "--temperature",
        type=temperature,
        default=0,
        metavar="N",
        help="0 gives the likeliest answer (default: 0)",
    )
    add_server_choice(parser)


def run(arguments: argparse.Namespace) -> None:
    files = [(name, _read(name)) for name in arguments.images]
    with ExitStack() as stack:
        if not (connect := running_server(arguments)):
            _check(files, read_settings(arguments).max_image_pixels)
            connect = stack.enter_context(own_server(arguments, ["--no-standby"]))
        images = [data_url(content, name) for name, content in files]
        try:
            asyncio.run(_ask(connect, images, arguments))
        except CallFailed as error:
            message = error.naming(arguments.images).replace("mm_processor_kwargs.pages", "--pages")
            raise CallFailed(message) from error


def _read(name: str) -> bytes:
    if "://" in name:
        raise StartupError(f"{name} is a URL; download it, and name the file")
    try:
        return sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read the image {name}: {error.strerror}") from error


def _check(files: list[tuple[str, bytes]], max_pixels: int) -> None:
    """The server would say the same, but only after it had loaded a model."""
    from mmserve_vision.decode import BadImage, decode
    from mmserve_vision.pdf import Pdf

    for name, content in files:
        try:
            if recognise(content) == "PDF":
                Pdf(content).close()
            else:
                decode(content, max_pixels)
        except BadImage as error:
            raise StartupError(f"{name}: {error}") from error


async def _ask(connect: Connect, images: list[str], arguments: argparse.Namespace) -> None:
    paging = {"mm_processor_kwargs": {"pages": arguments.pages}} if arguments.pages else {}
    async with connect() as client:
        body = chat_body(
            await client.model(),
            [user_turn(images, arguments.question, arguments.detail)],
            max_tokens=arguments.max_tokens or await client.default_max_tokens(),
            temperature=arguments.temperature,
            **paging,
        )
        await _print_answer(client, body)


async def _print_answer(client: Client, body: bytes) -> None:
    finish_reason, has_begun, thought_length = "", False, 0
    waiting = Console(stderr=True).status("Looking")
    waiting.start()
    try:
        async for delta in client.chat(body):
            finish_reason = delta.finish_reason or finish_reason
            if delta.thought:
                thought_length += len(delta.thought)
                waiting.update(f"Thinking ({thought_length:,} characters)")
            text = _CONTROLS.sub("", delta.text)
            if not has_begun and (text := text.lstrip()):
                waiting.stop()
                has_begun = True
            if has_begun:
                print(text, end="", flush=True)
    finally:
        waiting.stop()
        if has_begun:
            print(flush=True)
    cut = _CUTS.get(finish_reason)
    if thought_length and not has_begun:
        ending = f"its thought {cut}" if cut else "it ended with its thought"
        raise CallFailed(f"the model gave no answer: {ending}")
    if cut or not has_begun:
        print(f"mmserve: the answer {cut or 'is empty'}", file=sys.stderr)
