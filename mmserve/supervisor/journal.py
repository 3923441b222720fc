"""What the front knows of each live request: enough to answer it, and to continue it elsewhere."""

import asyncio
import logging
from array import array
from collections.abc import AsyncIterator, Callable
from typing import Literal, NamedTuple

from mmserve.callers import Origin
from mmserve.errors import Convicted, InternalError, InvalidAnswer, RequestError
from mmserve.grammar.match import Match
from mmserve.grammar.matchers import Grammars
from mmserve.intake import journal_bytes
from mmserve.intake.prepared_request import PreparedRequest
from mmserve.ipc.messages import Score, Submit, Token, TopLogprobs
from mmserve.ipc.pool import BadInput, Owner
from mmserve.supervisor.cases import Case
from mmserve.supervisor.steering import Steering
from mmserve.supervisor.timing import Timing
from mmserve.supervisor.wakeups import Wakeups
from mmserve.text.output import Output
from mmserve.text.prediction import PredictionCount
from mmserve.text.repetition import LoopDetector
from mmserve.text.tokenizer import Tokenizer
from mmserve.text.tool_calls import ToolCall

log = logging.getLogger(__name__)


class Finish(NamedTuple):
    reason: Literal["stop", "length", "repetition", "abort"]
    matched: int | str | None = None
    error: RequestError | None = None


class Generation:
    """One answer in the making."""

    def __init__(
        self, id: int, index: int, prepared: PreparedRequest, call: "Call", tokenizer: Tokenizer
    ) -> None:
        self.id, self.index, self.prepared = id, index, prepared
        self.prompt = memoryview(prepared.request.prompt).cast("i")
        self.tokens, self.logprobs = array("i"), array("f")
        self.top: list[TopLogprobs] = []
        self.labels: list[bytes] = []
        """For `read_labels`. A request for no new token has one entry: what would come next."""
        self.pooled = b""
        """Its embedding, or its score before the sigmoid, packed as float32."""
        self.scores: dict[int, Score] = {}
        self.cached_tokens = self.preemptions = 0
        self.origin, self.first_token_at = call.origin, 0.0
        self.timing = Timing()
        self.finish: Finish | None = None
        self.cases: list[Case] = []
        """The worker deaths that it was present at."""
        self.alone_until = 0
        """While it is a suspect: the position up to which it must run alone."""
        self.alone_from = 0
        self.owner = Owner(prepared.name, call.origin.share, call.origin.record)
        self.jobs: set[asyncio.Task[None]] = set()
        """Work in other processes that ends with it."""
        self.match = (
            Match(prepared.grammar, self.owner, prepared.grammar_cost, id)
            if prepared.grammar
            else None
        )
        self.call, self.replica = call, 0
        self._output = Output(tokenizer, prepared.text_rules)
        self._loop = LoopDetector(loop) if (loop := prepared.text_rules.loop) else None
        self.prediction = PredictionCount(prepared.prediction)
        self.steering = Steering(id, prepared, self._output.thought, self.match)
        self.mask = self.steering.mask(0) if prepared.request.awaits_masks else None

    @property
    def reasoning(self) -> str:
        return self._output.thought.text if self._output.thought else ""

    @property
    def is_thinking(self) -> bool:
        return bool(self._output.thought and self._output.thought.is_thinking)

    @property
    def reasoning_tokens(self) -> int:
        return self._output.thought.tokens if self._output.thought else 0

    @property
    def text(self) -> str:
        return self._output.text

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self._output.tool_calls

    @property
    def image_tokens(self) -> int:
        return sum(image.layout.tokens for image in self.prepared.request.images)

    def read_labels(self, packed: bytes) -> TopLogprobs:
        """Each of its `logprob_token_ids` with its logprob, from `labels` or from a score's."""
        ids = self.prepared.request.sampling.logprob_token_ids
        return list(zip(ids, array("f", packed), strict=True))

    def submission(self) -> Submit:
        request, output = self.prepared.request, self.tokens.tolist()
        share, start = self.origin.share, self.alone_from
        return Submit(self.id, request, output, self.alone_until, share=share, alone_from=start)

    def add(self, token: Token) -> None:
        if self.timing.interrupted:
            self.timing.resume()
        if not self.tokens:
            self.cached_tokens = token.cached_tokens
        if token.labels:
            self.labels.append(token.labels)
        try:
            finish = None if token.id is None else self._append(token.id, token)
        except Exception:
            finish = self._broken()
        if finish := finish or (Finish(token.finish) if token.finish else None):
            self.end(finish)
        else:
            self.call.notify(self)

    def end(self, finish: Finish) -> None:
        try:
            self._output.flush()
        except Exception:
            finish = finish if finish.error else self._broken()
        self.finish = finish
        self.timing.end()
        for job in self.jobs:
            job.cancel()
        if self.match:
            self.match.reset()
        self.call.notify(self)

    async def check(self, grammars: Grammars) -> None:
        """Fails an answer that ended by itself, if it breaks what its grammar could not enforce."""
        finish, match = self.finish, self.match
        if not (self.prepared.needs_check and match and finish) or finish.error:
            return
        # A whole call is run by its client, however the answer went on.
        calls = [(call.name, call.arguments) for call in self.tool_calls if call.is_whole]
        if not calls and (self.tool_calls or not isinstance(finish.matched, int)):
            return
        try:
            if violation := await grammars.violation(match, self.text, calls):
                raise InvalidAnswer(violation)
        except BadInput as error:
            self.finish = Finish("abort", error=Convicted(f"its grammar failed: {error}"))
        except RequestError as error:
            error.drop_frames()
            self.finish = Finish("abort", error=error)

    def _broken(self) -> Finish:
        """This runs in the loop that serves everyone, so a bug in a parser must end here."""
        log.exception("The answer of request %r could not be read.", self.prepared.name)
        return Finish("abort", error=InternalError())

    def _append(self, id: int, token: Token) -> Finish | None:
        """Says if the answer ends here, other than by its length."""
        self.tokens.append(id)
        self.logprobs.append(token.logprob)
        if self.prediction.rejected:
            self.prediction.add(id)
        if token.top:
            self.top.append(token.top)
        is_stop = token.finish == "stop"
        if is_stop and not self.prepared.text_rules.keep_stop:
            return Finish("stop", id)
        may_stop = len(self.tokens) > self.prepared.request.sampling.min_new_tokens
        if (matched := self._output.add(id, may_stop)) or is_stop:
            return Finish("stop", matched or id)
        self.steering.add(len(self.tokens) - 1, id)
        if self._loop and self._loop.add(id) and may_stop:
            return Finish("repetition")
        return None if len(self.tokens) % journal_bytes.STRETCH_TOKENS else self._reserve()

    def _reserve(self) -> Finish | None:
        request = self.prepared.request
        left = request.sampling.max_new_tokens - len(self.tokens)
        try:
            self.call.reserve(journal_bytes.of_stretch(request, left))
        except RequestError as error:
            error.drop_frames()
            return Finish("abort", error=error)
        return None


class Call:
    """The generations that one client waits for. A slow client gets fewer, larger updates."""

    def __init__(self, origin: Origin, grammars: Grammars, wakeups: Wakeups) -> None:
        self.origin, self._grammars, self._wakeups = origin, grammars, wakeups
        self.generations: list[Generation] = []
        self.cases: list[Case] = []
        """The deaths that any of them was present at, but for those from outside."""
        self.is_convicted = self.is_cut_off = False
        self.reserve: Callable[[int], None] = lambda size: None
        """Takes more memory for its answers, or raises."""
        self._changed: dict[Generation, None] = {}
        self._sleeper: asyncio.Future[None] | None = None

    def notify(self, generation: Generation) -> None:
        self._changed[generation] = None
        if self._sleeper:
            self._wakeups.add(self._sleeper)
            self._sleeper = None

    async def updates(self) -> AsyncIterator[Generation]:
        """Yields a generation when it has changed, and exactly once when it has finished."""
        unfinished = len(self.generations)
        while unfinished:
            if not self._changed:
                self._sleeper = asyncio.get_running_loop().create_future()
                await self._sleeper
            generation = next(iter(self._changed))
            del self._changed[generation]
            if generation.finish:
                unfinished -= 1
                await generation.check(self._grammars)
            yield generation
