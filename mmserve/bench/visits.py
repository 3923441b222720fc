"""The bodies of a workload's requests."""

import random
from string import ascii_lowercase
from typing import Any, NamedTuple

from mmserve.bench.images import Images
from mmserve.bench.workloads import Workload
from mmserve.client.bodies import chat_body, schema_format, user_turn

# Not the server's own answer, so that bodies can be made beforehand, alike for every server.
_EARLIER_ANSWER = {"role": "assistant", "content": "I pressed the button at the upper right."}

Visit = list[bytes]
"""The requests about one image or of one conversation, which one client sends in order."""


class Wording(NamedTuple):
    """What the user has chosen for every request."""

    model: str
    prompt: str
    detail: str
    ignore_eos: bool


def write_visit(wording: Wording, workload: Workload, questions: int, images: Images) -> Visit:
    fields = _fields(workload, wording.ignore_eos)
    history: list[dict[str, Any]] = []
    visit: Visit = []
    urls: list[str] = []
    for _ in range(questions):
        if workload.picture and (workload.keeps_history or not urls):
            urls = [images.take(workload.picture) for _ in range(workload.images)]
        turn = user_turn(urls, _question(wording.prompt, workload.text_length), wording.detail)
        visit.append(chat_body(wording.model, [*history, turn], **fields))
        if workload.keeps_history:
            history += [turn, _EARLIER_ANSWER]
    return visit


def _fields(workload: Workload, ignore_eos: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {"max_tokens": workload.output_tokens, **workload.sampling}
    if workload.schema:
        fields["response_format"] = schema_format(workload.schema, workload.name)
    elif ignore_eos:
        fields["ignore_eos"] = True
    return fields


def _question(prompt: str, length: int) -> str:
    """What is random leads, so that two questions share nothing in a cache beyond their image."""
    text = f"{random.randrange(10**5, 10**6)}. {prompt}"
    return "".join(random.choices(ascii_lowercase, k=max(0, length - len(text)))) + text
