"""Fetches what a worker waits for: a grammar's next mask, or an image's pixels."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any

from mmserve.errors import Convicted, InvalidRequest, RequestError, Unavailable
from mmserve.grammar.match import Match
from mmserve.grammar.matchers import Grammars
from mmserve.grammar.shared_matchers import Answers
from mmserve.intake.media.cache import MediaCache
from mmserve.intake.sampling import within_allowed
from mmserve.ipc.masks import Ahead, Mask
from mmserve.ipc.messages import Pixels, Token
from mmserve.ipc.pool import BadInput
from mmserve.supervisor.journal import Generation
from mmserve.supervisor.replica import Replica
from mmserve_vision.layout import Size

_DECODE_TRIES = 2


class Feeder:
    """Each runs in the background, and fails the requests that need it if it cannot be done."""

    def __init__(
        self,
        media: MediaCache,
        grammars: Grammars,
        replicas: list[Replica],
        fail: Callable[[Iterable[Generation], RequestError], None],
    ) -> None:
        self._media, self._grammars = media, grammars
        self._replicas, self._fail = replicas, fail
        self._tasks: set[asyncio.Task[None]] = set()
        self._asking: dict[Match, Generation] = {}
        grammars.shared.on_masks = self._on_masks

    def send_next_masks(self, generations: list[Generation], guesses: dict[int, list[int]]) -> None:
        """For answers that have grown. One that needs a matcher grows no further meanwhile."""
        ready, asks = [], []
        for generation in generations:
            tokens, steering, last = generation.tokens, generation.steering, generation.mask
            if last and last.path and last.at(len(tokens), tokens):
                continue
            if not (mask := steering.mask(len(tokens))):
                match = generation.match
                assert match
                self._asking[match] = generation
                asks.append((match, steering.for_grammar(tokens), guesses.get(generation.id, [])))
            elif mask != last:
                generation.mask = mask
                ready.append(generation)
        self._send_masks(ready)
        if asks:
            self._grammars.shared.ask(asks)

    def send_pixels(self, replica: Replica, digest: bytes) -> None:
        task = asyncio.create_task(self._send_pixels(replica, digest))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _on_masks(self, masks: Answers) -> None:
        ready = []
        for match, bits, path in masks:
            if (generation := self._asking.pop(match)).finish:
                continue
            if bits is None:
                _until_it_ends(generation, self._ask_in_isolation(generation, match))
            elif self._take(generation, bits, path):
                ready.append(generation)
        self._send_masks(ready)

    async def _ask_in_isolation(self, generation: Generation, match: Match) -> None:
        tokens = generation.steering.for_grammar(generation.tokens)
        try:
            bits = await self._grammars.allowed_tokens(match, tokens)
        except BadInput as error:
            self._fail([generation], Convicted(f"its grammar failed: {error}"))
        except Unavailable as error:
            self._fail([generation], error)
        else:
            if self._take(generation, bits):
                self._send_masks([generation])

    def _take(self, generation: Generation, bits: bytes, path: Sequence[Ahead] = ()) -> bool:
        """Makes a matcher's bits the answer's mask, unless they leave it no token."""
        try:
            bits = generation.steering.without_markers(bits)
            bits = within_allowed(bits, generation.prepared.request.sampling)
        except InvalidRequest as error:
            self._fail([generation], error)
            return False
        path = path and generation.steering.fit_path(path)
        generation.mask = Mask(generation.id, len(generation.tokens), bits, None, path)
        return True

    def _send_masks(self, generations: list[Generation]) -> None:
        for replica in self._replicas:
            replica.send_masks(each for each in generations if each.replica == replica.rank)

    async def _send_pixels(self, replica: Replica, digest: bytes) -> None:
        def send(size: Size, descriptor: int) -> None:
            if replica.worker and digest in replica.users_of:
                replica.worker.send(Pixels(digest, size), [descriptor])

        failures: list[Exception] = []

        async def lend(generation: Generation) -> None:
            try:
                await self._media.lend(generation.prepared.media[digest], generation.owner, send)
            except (BadInput, Unavailable, OSError) as error:
                failures.append(error)

        while (tries := len(failures)) < _DECODE_TRIES:
            if digest not in replica.users_of:
                return
            # If this request ends first, the next one that has the image takes over.
            generation = next(iter(replica.users_of[digest]))
            await asyncio.wait([job := _until_it_ends(generation, lend(generation))])
            if not job.cancelled() and len(failures) == tries:
                job.result()
                return
        # The same bytes have been decoded before, so the fault is not theirs.
        failure = Unavailable(f"an image could not be decoded again: {failures[-1]}")
        self._fail(replica.users_of.get(digest, ()), failure)


def by_urgency(tokens: list[Token], sent: dict[int, Generation]) -> list[list[Token]]:
    """A step's tokens: first those of answers that outgrow their masks, which the next awaits.

    It goes by their number alone, which is quick. One that leaves its path is only asked later.
    """
    urgent = {
        id
        for id, count in Counter(token.request for token in tokens).items()
        if (each := sent.get(id)) and each.mask and len(each.tokens) + count > each.mask.last_index
    }
    if not urgent:
        return [tokens]
    return [[t for t in tokens if (t.request in urgent) == is_first] for is_first in (True, False)]


def _until_it_ends(generation: Generation, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    task = asyncio.create_task(work)
    generation.jobs.add(task)
    task.add_done_callback(generation.jobs.discard)
    return task
