"""A shared matcher: it keeps many answers' states, and works out their masks in batches.

It gives no verdict. For a job that it cannot do at once, the front turns to an isolated matcher.
"""

import gc
import heapq
import socket
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from llguidance import LLMatcher
from msgspec import Struct

from mmserve.grammar.compiler import REFUSALS, Compiler, Sight, Vocabulary
from mmserve.grammar.kinds import GrammarKind
from mmserve.ipc.channel import Channel, take_file
from mmserve.ipc.interning import Interned, Packed
from mmserve.ipc.masks import PackedPath, pack_path

_REPLY_SECONDS = 0.002  # of work, after which the masks so far are sent and new jobs are read
_PATHS_SECONDS = 0.0012  # for all jobs together, since a step may be waiting for their masks
_SETUP_SECONDS = 0.001  # what a grammar that was compiled before takes at most
_PRECEDENCE = 100  # a job lets cheaper ones pass for so many times what it is expected to take


class Job(Struct, array_like=True, gc=False):
    seat: int
    tokens: list[int]
    """Those that the seat has not been sent."""
    guess: list[int]
    expected_seconds: float
    grammar: tuple[GrammarKind, bytes] | None = None
    """For a new seat."""


class Jobs(Struct, tag=True):
    jobs: list[Job]
    vacated: list[int]


class Reply(Struct, array_like=True, gc=False):
    seat: int
    mask: Packed | None = None
    """None while its grammar is being compiled, and if it has failed."""
    path: PackedPath = []
    seconds: float = 0
    """For the mask and the path together."""
    has_failed: bool = False


class Replies(Struct):
    replies: list[Reply]


@dataclass(slots=True)
class _State:
    setup: Future[LLMatcher]
    matcher: LLMatcher | None = None
    sight: Sight | None = None
    unread: list[int] = field(default_factory=list)
    guess: list[int] = field(default_factory=list)


class _Seats:
    def __init__(self, compiler: Compiler) -> None:
        self._compiler, self._sent = compiler, Interned()
        self._states: dict[int, _State] = {}
        self.queue: list[tuple[float, int]] = []
        # Compiling, and catching up with a long answer, may take as long as a thousand masks.
        self._setups = ThreadPoolExecutor(1)

    def take(self, message: Jobs) -> None:
        now = time.monotonic()
        for job in message.jobs:
            if job.grammar:
                setup = self._setups.submit(self._set_up, *job.grammar, job.tokens)
                self._states[job.seat] = _State(setup)
            else:
                self._states[job.seat].unread += job.tokens
            self._states[job.seat].guess = job.guess
            due = now + _PRECEDENCE * job.expected_seconds + _SETUP_SECONDS * bool(job.grammar)
            heapq.heappush(self.queue, (due, job.seat))
        for seat in message.vacated:
            self._states.pop(seat).setup.cancel()

    def work(self) -> list[Reply]:
        replies: list[Reply] = []
        deadline = time.monotonic() + _REPLY_SECONDS
        seconds = _PATHS_SECONDS / len(self.queue)
        while self.queue and not (replies and time.monotonic() > deadline):
            _, seat = heapq.heappop(self.queue)
            try:
                replies.append(self._reply(seat, seconds))
            except REFUSALS:
                replies.append(Reply(seat, has_failed=True))
        return replies

    def _reply(self, seat: int, seconds: float) -> Reply:
        """Its path ends once it has taken so long."""
        if not (state := self._states.get(seat)):
            return Reply(seat)
        if not state.matcher:
            if not wait([state.setup], 0 if state.unread else _SETUP_SECONDS).done:
                return Reply(seat)
            state.matcher = state.setup.result()
        start = time.thread_time()
        tokens, state.unread = state.unread, []
        if (sight := state.sight) and tokens[: len(sight.path)] == [a.token for a in sight.path]:
            state.matcher, tokens = sight.scout, tokens[len(sight.path) :]
        state.matcher.consume_tokens(tokens)
        state.sight = self._compiler.look_ahead(state.matcher, state.guess, start + seconds)
        mask, path, _ = state.sight
        seconds = time.thread_time() - start
        return Reply(seat, self._sent.pack(mask), pack_path(path, self._sent), seconds)

    def _set_up(self, kind: GrammarKind, grammar: bytes, tokens: list[int]) -> LLMatcher:
        matcher, _ = self._compiler.start(kind, grammar)
        for token in tokens:  # one by one, to let go of the GIL in between
            matcher.consume_token(token)
        return matcher


def main(sock: socket.socket) -> None:
    sys.setswitchinterval(0.0001)  # each mask lets go of the GIL, and has to get it back
    channel = Channel(sock, Vocabulary | Jobs)
    vocabulary, (file,) = channel.receive()
    seats = _Seats(Compiler(take_file(file).decode(), vocabulary))
    gc.freeze()
    channel.send(Replies([]))
    while True:
        while received := channel.poll() if seats.queue else channel.receive():
            seats.take(received[0])
        channel.send(Replies(seats.work()))
