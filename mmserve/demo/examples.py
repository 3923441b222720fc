"""The questions that an empty chat offers."""

import json
from typing import NamedTuple

from mmserve.json_objects import closed_object


class Example(NamedTuple):
    question: str
    samples: list[str]
    schema: str = ""


_ITEM = closed_object(name={"type": "string", "maxLength": 40}, price={"type": "number"})
_RECEIPT = closed_object(
    items={"type": "array", "items": _ITEM, "maxItems": 8}, total={"type": "number"}
)

EXAMPLES = [
    Example("Describe this picture.", ["house.png"]),
    Example("What is the total on this receipt?", ["receipt.png"]),
    Example("What colour is the triangle?", ["shapes.png"]),
    Example("How do these two differ?", ["house.png", "shapes.png"]),
    Example(
        "List the items, their prices and the total as JSON.", ["receipt.png"], json.dumps(_RECEIPT)
    ),
]
