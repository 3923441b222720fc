"""Times an OCR model on the first page of each PDF in a folder, on any OpenAI-compatible server.

python -m benchmarks.read_pages FOLDER [--url URL] [--png]
"""

import argparse
import asyncio
import io
import json
import random
import time
import uuid
from pathlib import Path
from typing import NamedTuple

from mmserve.client.bodies import chat_body, data_url, user_turn
from mmserve.client.client import Client
from mmserve_vision.paging import USUAL_DPI, Drawing
from mmserve_vision.pdf import Pdf

_PAGES_A_CLIENT = 4


class Timing(NamedTuple):
    tokens: int
    first_seconds: float
    decode_seconds: float
    is_cut: bool


def page_of(path: Path, as_png: bool) -> bytes:
    with Pdf(path.read_bytes()) as document:
        if not as_png:
            return document.extract(0)
        width, height = (round(side * USUAL_DPI) for side in document.inches(0))
        image = document.render(0, Drawing((width, height)))
    for x in range(4):  # vLLM's caches of images take no salt
        image.putpixel((x, 0), tuple(random.choices(range(252, 256), k=3)))
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def body_of(path: Path, model: str, arguments: argparse.Namespace) -> bytes:
    turn = user_turn([data_url(page_of(path, arguments.png), "")], arguments.prompt)
    fields = {"temperature": 0, "skip_special_tokens": False, "cache_salt": uuid.uuid4().hex}
    return chat_body(model, [turn], max_tokens=arguments.max_tokens, **fields)


async def read(client: Client, body: bytes) -> Timing:
    began, first, tokens, is_cut = time.perf_counter(), 0.0, 0, False
    async for delta in client.chat(body):
        if delta.text and not first:
            first = time.perf_counter()
        tokens = delta.usage.completion_tokens if delta.usage else tokens
        is_cut |= delta.finish_reason == "length"
    return Timing(tokens, first - began, time.perf_counter() - first, is_cut)


async def measure(client: Client, bodies: list[bytes], clients: int) -> dict[str, object]:
    waiting, began = iter(bodies), time.perf_counter()

    async def one_client() -> list[Timing]:
        return [await read(client, body) for body in waiting]

    lists = await asyncio.gather(*(one_client() for _ in range(clients)))
    seconds, timings = time.perf_counter() - began, [each for own in lists for each in own]
    tokens, first, decode, cut = map(sum, zip(*timings, strict=True))
    figures = {
        "clients": clients,
        "pages": len(bodies),
        "cut_short": cut,
        "tokens_a_page": round(tokens / len(bodies)),
        "first_token_ms": round(1000 * first / len(bodies)),
        "decoded_tokens_a_second": round((tokens - len(bodies)) / decode, 1),
        "pages_a_second": round(len(bodies) / seconds, 3),
    }
    each = [[page.tokens, round((page.tokens - 1) / page.decode_seconds)] for page in timings]
    return figures | ({"each_page": each} if clients == 1 else {})


async def run(arguments: argparse.Namespace) -> None:
    paths = sorted(arguments.folder.glob("*.pdf"))
    async with Client(arguments.url, timeout=3600, keep_alive=False) as client:
        model = await client.model()
        for _ in range(arguments.warm_up):
            await read(client, body_of(paths[0], model, arguments))
        for clients in arguments.clients:
            rounds = -(-_PAGES_A_CLIENT * clients // len(paths)) if clients > 1 else 1
            bodies = [body_of(path, model, arguments) for path in paths * rounds]
            print(json.dumps(await measure(client, bodies, clients)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--url", default="127.0.0.1:30000")
    parser.add_argument("--png", action="store_true", help="send pictures, with no text layer")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--prompt", default="Convert this page to docling.")
    parser.add_argument("--max-tokens", type=int, default=3000)
    parser.add_argument("--warm-up", type=int, default=1, help="pages that are not timed")
    asyncio.run(run(parser.parse_args()))


if __name__ == "__main__":
    main()
