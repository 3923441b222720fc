"""Times one client's answers under an invoice's schema, on several servers in turn.

python -m benchmarks.read_invoices URL [URL ...]
"""

import argparse
import asyncio
import io
import json
import time
from random import Random
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from mmserve.client.bodies import chat_body, data_url, schema_format, user_turn
from mmserve.client.client import Client
from mmserve.json_objects import closed_object

_MOST_TOKENS = 250
_FIRMS = [
    "Acme Tools",
    "Northwind Traders",
    "Blue River Cafe",
    "Contoso",
    "Hill Farm",
    "Delta Print",
]
_GOODS = ["Hammer", "Printer paper", "Coffee beans", "Desk lamp", "Cable", "Notebook", "Paint"]

# Bounded, since a small model would repeat a digit without end, which would flatter drafts.
_TEXT = {"type": "string", "maxLength": 24}
_NUMBER = {"type": "number", "minimum": 0, "maximum": 9999, "multipleOf": 0.01}
_LINE = closed_object(
    description=_TEXT, quantity={"type": "integer", "minimum": 1, "maximum": 99}, unit_price=_NUMBER
)
_INVOICE = closed_object(
    invoice_number=_TEXT,
    date={"type": "string", "format": "date"},
    vendor=_TEXT,
    customer=_TEXT,
    items={"type": "array", "items": _LINE, "minItems": 1, "maxItems": 4},
    total=_NUMBER,
)


class Answer(NamedTuple):
    text: str
    tokens: int
    decode_seconds: float


def draw_invoice(random: Random) -> bytes:
    vendor, customer = random.sample(_FIRMS, 2)
    goods = random.sample(_GOODS, random.randint(2, 4))
    items = [(name, random.randint(1, 9), random.randint(200, 9000) / 100) for name in goods]
    lines = [
        f"{vendor}\n\nInvoice {random.randint(1000, 9999)}",
        f"Date: 2025-{random.randint(1, 12):02}-{random.randint(1, 28):02}",
        f"Bill to: {customer}\n",
        *(f"{name}   {count} x {price:.2f}" for name, count, price in items),
        f"\nTotal: {sum(count * price for _, count, price in items):.2f}",
    ]
    image, font = Image.new("RGB", (512, 512), "white"), ImageFont.load_default(26)
    ImageDraw.Draw(image).multiline_text((30, 30), "\n".join(lines), "black", font, spacing=8)
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


async def read(url: str, invoice: bytes) -> Answer:
    turn = user_turn([data_url(invoice, "")], "Extract this invoice as JSON.", detail="low")
    format = schema_format(_INVOICE, "invoice")
    async with Client(url, timeout=600, keep_alive=False) as client:
        fields = {"temperature": 0, "max_tokens": _MOST_TOKENS, "response_format": format}
        text, tokens, first = "", 0, 0.0
        async for delta in client.chat(chat_body(await client.model(), [turn], **fields)):
            first = first or time.perf_counter() * bool(delta.text)
            text += delta.text
            tokens = delta.usage.completion_tokens if delta.usage else tokens
        return Answer(text, tokens, time.perf_counter() - first)


async def run(urls: list[str], count: int) -> None:
    invoices = [draw_invoice(Random(seed)) for seed in range(1 + count)]
    rounds = [[await read(url, invoice) for url in urls] for invoice in invoices]
    del rounds[0]  # the warm-up
    for index, url in enumerate(urls):
        answers = [each[index] for each in rounds]
        tokens = sum(answer.tokens - 1 for answer in answers)
        figures = {
            "url": url,
            "tokens_an_answer": round(1 + tokens / count),
            "decoded_tokens_a_second": round(tokens / sum(a.decode_seconds for a in answers), 1),
            "cut_short": sum(answer.tokens == _MOST_TOKENS for answer in answers),
            "same_as_the_first_server": sum(each[index][:2] == each[0][:2] for each in rounds),
        }
        print(json.dumps(figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs="+")
    parser.add_argument("--invoices", type=int, default=8)
    arguments = parser.parse_args()
    asyncio.run(run(arguments.urls, arguments.invoices))


if __name__ == "__main__":
    main()
