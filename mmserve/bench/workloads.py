"""The kinds of traffic that can be timed."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from mmserve.json_objects import closed_object


class Picture(NamedTuple):
    width: int
    height: int
    format: Literal["JPEG", "PNG"]
    """A JPEG is drawn as a photograph, and a PNG as print."""


_SNAPSHOT = Picture(1024, 768, "JPEG")
_PHONE_PHOTO = Picture(4032, 3024, "JPEG")
_A4_PAGE = Picture(1240, 1754, "PNG")
_SCREEN = Picture(1920, 1080, "PNG")


class Workload(NamedTuple):
    name: str
    clients: int
    output_tokens: int
    picture: Picture | None = _SNAPSHOT
    images: int = 1
    """In each question."""
    questions: int = 1
    """In each visit. They ask about the same images, unless the history is kept."""
    keeps_history: bool = False
    """Each question follows all the earlier turns, and brings new images."""
    text_length: int = 0
    """A shorter question is filled up to this many characters."""
    sampling: Mapping[str, float] = {"temperature": 0}
    schema: Mapping[str, Any] | None = None
    requests_per_client: int = 4
    least_requests: int = 12
    warm_up_clients: int | None = None
    """None is all of them."""

    def default_requests(self) -> int:
        return max(self.clients * self.requests_per_client, self.least_requests)


_INVOICE_LINE = closed_object(name={"type": "string", "maxLength": 24}, taxed={"type": "boolean"})
# ignore_eos cannot prolong a finished value, so this has more lines than an answer has room for.
_INVOICE = closed_object(lines={"type": "array", "items": _INVOICE_LINE, "minItems": 32})

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("single", clients=1, output_tokens=128),
        Workload("caption", clients=64, output_tokens=128),
        Workload("tag", clients=64, output_tokens=4),
        Workload("extract", clients=64, output_tokens=128, schema=_INVOICE),
        Workload("page", clients=32, output_tokens=512, picture=_A4_PAGE, requests_per_client=2),
        Workload(
            "agent",
            clients=8,
            output_tokens=64,
            picture=_SCREEN,
            questions=6,
            keeps_history=True,
            requests_per_client=12,
        ),
        Workload("album", clients=1, output_tokens=128, images=16, least_requests=4),
        Workload("revisit", clients=16, output_tokens=32, questions=8, requests_per_client=16),
        Workload("photo", clients=16, output_tokens=32, picture=_PHONE_PHOTO),
        Workload(
            "flood",
            clients=4000,
            output_tokens=1024,
            picture=None,
            text_length=1007,  # 1024 tokens, with the tokenizer and template of benchmarks/
            sampling={"temperature": 1, "top_p": 0.9, "top_k": 50},
            requests_per_client=1,
            warm_up_clients=64,  # all would take as long as the timed prompts do
        ),
    )
}
