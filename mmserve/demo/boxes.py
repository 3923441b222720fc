"""The boxes in an answer. Each family has its own scale for them, and none is guessed."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from mmserve.demo.chat import Seen

_FOUR = r"\[\s*([-\d.]+)\s*,\s*([-\d.]+)\s*,\s*([-\d.]+)\s*,\s*([-\d.]+)\s*\]"
_PAIR = r"\(([-\d.]+), ?([-\d.]+)\)"
_STRING = r'"(?:[^"\\]|\\.)*"'
# An object without others in it, or one with a stray quote.
_OBJECT = re.compile(rf'\{{(?:[^{{}}"\\]|{_STRING})*\}}|\{{[^{{}}]*\}}')
_LABEL = re.compile(rf'"(?:label|text_content|text)"\s*:\s*({_STRING})')
_TOKENS = re.compile(
    r"(?:<\|object_ref_start\|>([^<]*)<\|object_ref_end\|>)?"
    rf"<\|box_start\|>{_PAIR}, ?{_PAIR}<\|box_end\|>"
)
_DOCTAGS = re.compile(r"(?:<(\w+)>)?" + r"<loc_(\d+)>" * 4)
_MOST_BOXES = 500

_RESIZED = 0  # the pixels of the picture as it entered the tower
_QWEN3 = {"bbox_2d": 1000, "tokens": 1000}
_SCALES = {
    "qwen2_vl": {"tokens": 1000},
    "qwen2_5_vl": {"bbox_2d": _RESIZED, "tokens": _RESIZED},
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN3),
    "gemma4": {"box_2d": 1000},
    "idefics3": {"doctags": 500},
}
"""By model type, the notations that it was taught, and the number that stands for the far edge."""


class Box(NamedTuple):
    """In fractions of the picture."""

    label: str
    left: float
    top: float
    right: float
    bottom: float


class Boxes(NamedTuple):
    drawn: tuple[Box, ...] = ()
    why_not: str = ""


def find_boxes(answer: str, model_type: str | None, seen: list[Seen]) -> Boxes:
    written = list(_written(answer))
    if not written or not seen:
        return Boxes()
    (picture, *others), scales = seen, _SCALES.get(model_type or "", {})
    if others or picture.file.contents.kind == "video":
        return Boxes(why_not="they are drawn only while a chat has a single picture or page")
    resized = picture.regions.resized[0] if picture.regions and picture.regions.resized else None
    boxes = []
    for notation, label, numbers in written[:_MOST_BOXES]:
        scale = scales.get(notation)
        size = resized if scale == _RESIZED else (scale, scale) if scale else None
        if not size:
            return Boxes(why_not="the scale of this model's coordinates is not known")
        if not (box := _place(label, numbers, size)):
            return Boxes(why_not="their coordinates are not on this model's usual scale")
        boxes.append(box)
    rest = f"only the first {_MOST_BOXES} are drawn" if len(written) > _MOST_BOXES else ""
    return Boxes(tuple(boxes), rest)


def _written(answer: str) -> Iterator[tuple[str, str, list[str]]]:
    """Each box's notation, its label, and its left, top, right and bottom."""
    for entry in _OBJECT.findall(answer):
        label = _unquoted(found[1]) if (found := _LABEL.search(entry)) else ""
        for key, a, b, c, d in re.findall(rf'"(b?box_2d)"\s*:\s*{_FOUR}', entry):
            yield key, label, [a, b, c, d] if key == "bbox_2d" else [b, a, d, c]
    for notation, pattern in [("tokens", _TOKENS), ("doctags", _DOCTAGS)]:
        for label, *numbers in pattern.findall(answer):
            yield notation, label, numbers


def _unquoted(string: str) -> str:
    try:
        return msgspec.json.decode(string, type=str)
    except msgspec.MsgspecError:
        return string[1:-1]


def _place(label: str, numbers: list[str], size: tuple[int, int]) -> Box | None:
    """A question can ask for other units. Fractions and numbers past the edge give that away."""
    if not all(re.fullmatch(r"[0-9]{1,6}", number) for number in numbers):
        return None
    box = Box(label, *(int(number) / side for number, side in zip(numbers, size * 2, strict=True)))
    return box if box.left <= box.right <= 1 and box.top <= box.bottom <= 1 else None
