"""Streams that are in flight while something goes wrong."""

from contextlib import contextmanager
from signal import SIGSTOP

from tests import brake
from tests.checkpoints import picture
from tests.parity.comparing import DEVICE
from tests.reading import Reader
from tests.servers import generate_body
from tests.supervisor.rig import (
    POISON,
    SAMPLER_POISON,
    SECRET,
    SYSTEM_PROMPT,
    poisoned_late,
    send_signal,
    wait_until,
)

LENGTH = 600 if DEVICE == "cpu" else 1900
HARMLESS = {"logit_bias": dict.fromkeys([*POISON.values(), *SAMPLER_POISON.values()], -100)}
_LONG = HARMLESS | {"max_new_tokens": LENGTH}
_SEEDED = _LONG | {"temperature": 1.0, "top_p": 0.95}
_TOKENS_AROUND_A_FAULT = 12

BYSTANDERS = [
    generate_body(sampling=_LONG, input_ids=[*SYSTEM_PROMPT, 80, 81]),
    generate_body(f"<image> {SECRET}?", [picture(90, 60)], _LONG | {"repetition_penalty": 1.3}),
    generate_body(f"{SECRET}!", sampling=_SEEDED | {"sampling_seed": 1, "frequency_penalty": 0.5}),
    generate_body(f"{SECRET} <image>", [picture(40, 70)], _SEEDED | {"sampling_seed": 2}),
]
CONSTRAINED = generate_body(
    f"{SECRET}:",
    sampling=_SEEDED | {"sampling_seed": 3, "ignore_eos": False, "regex": "(item-[a-z]{5};){99}"},
)
"""Its draws are deferred, and what its grammar forces is drafted."""


class Stream(Reader):
    def __init__(self, server, body, repeat=False):
        """With `repeat` it asks again and again, and so outlasts a fault on any machine."""
        self.ids, self.text = [], ""
        self._earlier, self._received, self._repeat = [], 0, repeat
        super().__init__(server, body)

    def wait_for_more(self, tokens=_TOKENS_AROUND_A_FAULT):
        goal = self._received + tokens
        wait_until(lambda: self._received >= goal or not self.is_open)
        assert self.is_open, f"it ended after {len(self.ids)} tokens: {self.error}"

    def wait_for_end(self):
        wait_until(lambda: not self.is_open, seconds=300)
        return self

    def assert_follows(self, answer):
        assert self.error is None
        for ids, text in list(self._earlier):
            assert (ids, text) == (answer["output_ids"], answer["text"])
        ids = self.ids
        assert ids == answer["output_ids"][: len(ids)]
        assert answer["text"].startswith(self.text)

    def _read(self):
        super()._read()
        while self._repeat and not (self._leaving or self.error):
            self._earlier.append((self.ids, self.text))
            self.ids, self.text = [], ""
            super()._read()

    def _take(self, event):
        assert event["output_ids"][: len(self.ids)] == self.ids, "a token changed"
        assert event["text"].startswith(self.text), "text was taken back"
        self._received += len(event["output_ids"]) - len(self.ids)
        self.ids, self.text = event["output_ids"], event["text"]


def frozen_streams(server):
    """The bystanders, each in the middle of its answer, with the worker stopped."""
    with brake.held():
        streams = [Stream(server, body) for body in BYSTANDERS]
        wait_until(lambda: all(stream.ids for stream in streams))
        send_signal(server, "engine", SIGSTOP)
    return streams


def late_culprit(server, kind):
    """A stream that will draw its own poison, but only after `brake.release()`."""
    body = poisoned_late(kind, "culprit")
    brake.hold(asking=body["sampling_params"]["max_new_tokens"])
    culprit = Stream(server, body)
    wait_until(lambda: culprit.ids)
    return culprit


@contextmanager
def unharmed(server, undisturbed, count=None, bodies=BYSTANDERS):
    """The bystanders stream before, during and after the block, as if nothing had happened."""
    streams = [Stream(server, body, repeat=True) for body in bodies[:count]]
    try:
        for stream in streams:
            stream.wait_for_more()
        yield streams
        for stream, answer in zip(streams, undisturbed[:count], strict=True):
            stream.wait_for_more()
            stream.assert_follows(answer)
    finally:
        for stream in streams:
            stream.leave()
    for stream in streams:
        stream.wait_for_end()
