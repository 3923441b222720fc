"""Streams that are in flight while something goes wrong."""

import threading
from contextlib import closing, contextmanager

import httpx

from tests.checkpoints import picture
from tests.recovery.rig import POISON, SECRET, SYSTEM_PROMPT, wait_until
from tests.servers import generate_body

LENGTH = 1000
HARMLESS = {"logit_bias": dict.fromkeys(POISON.values(), -100)}
_LONG = HARMLESS | {"max_new_tokens": LENGTH}
_SEEDED = _LONG | {"temperature": 1.0, "top_p": 0.95}
_TOKENS_AROUND_A_FAULT = 12

BYSTANDERS = [
    generate_body(sampling=_LONG, input_ids=[*SYSTEM_PROMPT, 80, 81]),
    generate_body(f"<image> {SECRET}?", [picture(90, 60)], _LONG | {"repetition_penalty": 1.3}),
    generate_body(f"{SECRET}!", sampling=_SEEDED | {"sampling_seed": 1, "frequency_penalty": 0.5}),
    generate_body(f"{SECRET} <image>", [picture(40, 70)], _SEEDED | {"sampling_seed": 2}),
]


class Stream:
    """Reads one streamed answer on a thread of its own."""

    def __init__(self, server, body):
        self.ids, self.text = [], ""
        self.error = None
        """The error event, or the exception with which the connection broke."""
        self._leaving = False
        self._thread = threading.Thread(target=self._read, args=(server, body), daemon=True)
        self._thread.start()

    @property
    def is_open(self):
        return self._thread.is_alive()

    def wait_for_more(self, tokens=_TOKENS_AROUND_A_FAULT):
        goal = len(self.ids) + tokens
        wait_until(lambda: len(self.ids) >= goal or not self.is_open)
        assert self.is_open, f"it ended after {len(self.ids)} tokens: {self.error}"

    def wait_for_end(self):
        wait_until(lambda: not self.is_open, seconds=300)
        return self

    def leave(self):
        self._leaving = True

    def assert_follows(self, answer):
        assert self.error is None
        assert self.ids == answer["output_ids"][: len(self.ids)]
        assert answer["text"].startswith(self.text)

    def _read(self, server, body):
        try:
            with closing(server.events(body)) as events:
                for event in events:
                    if self._leaving:
                        return
                    if "error" in event:
                        self.error = event["error"]
                        continue
                    assert event["output_ids"][: len(self.ids)] == self.ids, "a token changed"
                    assert event["text"].startswith(self.text), "text was taken back"
                    self.ids, self.text = event["output_ids"], event["text"]
        except (AssertionError, httpx.HTTPError) as error:
            self.error = error


def start_streams(server, bodies=BYSTANDERS):
    streams = [Stream(server, body) for body in bodies]
    for stream in streams:
        stream.wait_for_more()
    return streams


@contextmanager
def unharmed(server, undisturbed, count=None):
    """The bystanders stream before, during and after the block, as if nothing had happened."""
    streams = start_streams(server, BYSTANDERS[:count])
    try:
        yield streams
        for stream, answer in zip(streams, undisturbed[:count], strict=True):
            stream.wait_for_more()
            stream.assert_follows(answer)
    finally:
        for stream in streams:
            stream.leave()
