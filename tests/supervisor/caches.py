"""Prompts that are in the cache while something goes wrong."""

import random
from contextlib import contextmanager

from mmserve.engine.cache.indexer import BATCH_STEPS
from mmserve.engine.cache.pages import PAGE_SIZE
from tests.supervisor.streams import HARMLESS

_DOCUMENT = random.Random(0).choices(range(32, 96), k=20 * PAGE_SIZE + 1)
"""With this many pages cached, a scribble on three slots in five both hits and misses some."""
_UNGUESSABLE = {"temperature": 100, "sampling_seed": 0, "allowed_token_ids": list(range(32, 96))}
"""Drafts would finish a looping answer in fewer steps than it has tokens."""


def sealed_answer(server, prompt):
    """Returns only once all that the prompt wrote is sealed."""
    answer = server.generate(sampling=HARMLESS, input_ids=prompt)
    server.generate(sampling=_UNGUESSABLE | {"max_new_tokens": 2 * BATCH_STEPS}, input_ids=[70])
    return answer


@contextmanager
def partly_scribbled_on(server):
    """Of a culprit's two deaths in the block, the first finds both damaged and sound pages."""
    before = sealed_answer(server, _DOCUMENT)
    yield
    first, _ = server.info()["takeovers"][-2:]
    assert first["damaged"] and first["kept"]["full"]
    after = sealed_answer(server, _DOCUMENT)
    assert after["meta_info"]["cached_tokens"] < len(_DOCUMENT) - 1
    assert after["output_ids"] == before["output_ids"]
