"""An isolated matcher: it works on one grammar at a time, which may take as long as it likes.

A process remembers the answers that it has seen, but any process can take up any answer afresh.
"""

import os
import socket
import time
from collections import OrderedDict

import llguidance
from msgspec import Struct

from mmserve.grammar.check import check_answer
from mmserve.grammar.compiler import REFUSALS, Compiler, Vocabulary
from mmserve.grammar.kinds import GrammarKind
from mmserve.ipc.channel import Channel, take_file

_REMEMBERED_ANSWERS = 512


class Job(Struct, tag=True):
    """Comes with a memfd that holds the grammar, unless this process has seen the answer."""

    kind: GrammarKind
    answer: int | None
    """Names the answer, whose matcher is then kept for its next token."""
    start: int
    tokens: list[int]
    """The answer's, from `start` on."""


class Check(Struct, tag=True):
    """A finished answer. Comes with a memfd that holds its grammar."""

    kind: GrammarKind
    text: str
    calls: list[tuple[str, str]]


class Result(Struct, array_like=True):
    mask: bytes = b""
    refusal: str | None = None
    has_forgotten: bool = False
    seconds: float = 0
    """Of the CPU, so that a busy machine makes no grammar look costly."""
    needs_check: bool = False
    violation: str | None = None
    setup_seconds: float = 0
    """What it took besides to catch up with an answer that this process had not seen."""


class _Matchers:
    def __init__(self, definition: str, vocabulary: Vocabulary) -> None:
        self._compiler = Compiler(definition, vocabulary)
        self._kept: OrderedDict[int | None, tuple[llguidance.LLMatcher, int]] = OrderedDict()

    def work(self, job: Job, grammar: bytes | None) -> Result:
        arrival = start = time.process_time()
        matcher, consumed = self._kept.pop(job.answer, (None, 0))
        needs_check = False
        if grammar is not None:
            matcher, needs_check = self._compiler.start(job.kind, grammar)
        elif matcher is None or consumed != job.start:
            return Result(has_forgotten=True)
        matcher.consume_tokens(job.tokens)
        if job.answer is not None:  # catching up is owed to whoever made this process forget
            start = time.process_time()
        mask = self._compiler.mask(matcher)
        if job.answer is not None:
            self._kept[job.answer] = matcher, job.start + len(job.tokens)
            if len(self._kept) > _REMEMBERED_ANSWERS:
                self._kept.popitem(last=False)
        seconds, setup = time.process_time() - start, start - arrival
        return Result(mask, seconds=seconds, needs_check=needs_check, setup_seconds=setup)


def _check(job: Check, grammar: bytes) -> Result:
    start = time.process_time()
    violation = check_answer(job.kind, grammar, job.text, job.calls)
    return Result(violation=violation, seconds=time.process_time() - start)


def main(sock: socket.socket) -> None:
    os.nice(5)
    channel = Channel(sock, Vocabulary | Job | Check)
    vocabulary, (file,) = channel.receive()
    matchers = _Matchers(take_file(file).decode(), vocabulary)
    channel.send(Result())
    while True:
        job, files = channel.receive()
        try:
            if isinstance(job, Check):
                result = _check(job, take_file(files[0]))
            else:
                result = matchers.work(job, take_file(files[0]) if files else None)
        except REFUSALS as error:
            result = Result(refusal=" ".join(str(error).split())[:300])
        channel.send(result)
