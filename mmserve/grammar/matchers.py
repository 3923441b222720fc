"""The processes that turn a grammar and an answer so far into the tokens that may follow.

Only running a grammar tells what it costs. So a new one is tried in an isolated matcher, which does
one job at a time, in a lane that follows what its call's recent jobs took. Answers that are quick
go on in the shared matchers, and fall back on the isolated ones whenever those do not serve them.
"""

import asyncio
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from mmserve import container
from mmserve.errors import Unavailable
from mmserve.grammar.compiler import Vocabulary
from mmserve.grammar.match import Match
from mmserve.grammar.matcher_process import Check, Result
from mmserve.grammar.shared_matchers import SharedMatchers
from mmserve.ipc.lanes import LANES
from mmserve.ipc.pool import BadInput, Compose, Hung, Pool, PoolSpec
from mmserve.settings import Settings
from mmserve.text.tokenizer import Tokenizer

_SLOW_SECONDS = 0.1
_BYTE_SECONDS = 1e-6  # of a grammar, to let the short ones go first


class Grammars:
    def __init__(
        self, settings: Settings, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]
    ) -> None:
        self._seconds, self._tokenizer = settings.grammar_timeout, tokenizer
        self._vocab_size, self._eos_ids = vocab_size, eos_ids
        self._pool: Pool | None = None
        self._opening, self._is_closed = asyncio.Lock(), False
        self.size = min(max(2, container.cores() // 4), 8)
        self.shared = SharedMatchers(self.size)

    @property
    def pids(self) -> list[int]:
        """The shared matchers come last."""
        return [*self._pool.pids, *self.shared.pids] if self._pool else []

    async def start(self) -> None:
        """One matcher, which serves the first grammar while the others start."""
        with suppress(BadInput):  # which each grammar is then told
            (await self._open()).start(1)

    async def allowed_tokens(self, match: Match, tokens: Sequence[int] = ()) -> bytes:
        """In isolation. Raises BadInput if the fault is the grammar's, and else Unavailable."""
        try:
            result = await self._work(match, partial(match.compose, tokens))
        except BadInput:
            if match.answer is not None:
                self.shared.distrust(match)
            raise
        match.needs_check |= result.needs_check
        if match.answer is not None:
            # Compiling an ordinary set of tools says nothing about the tokens that follow.
            setup = result.setup_seconds if result.setup_seconds > LANES[0].tolerates else 0
            self.shared.note(match, result.seconds + setup)
        elif result.seconds > LANES[0].tolerates:  # every other process has to compile it too
            match.cost.average = match.cost.running.seconds = result.seconds
            match.cost.isolate(math.inf)
        return result.mask

    async def violation(
        self, match: Match, text: str, calls: Sequence[tuple[str, str]]
    ) -> str | None:
        """Says which keyword a finished answer breaks, and where. Raises as `allowed_tokens` does.

        A call is a function's name and its arguments.
        """
        job = Check(match.grammar.kind, text, list(calls))
        result = await self._work(match, lambda pid: (job, match.grammar.text))
        return result.violation

    async def close(self) -> None:
        self._is_closed = True
        await self.shared.close()
        if self._pool:
            await self._pool.close()

    async def _work(self, match: Match, compose: Compose) -> Result:
        cost = match.cost
        cost.turns = cost.turns or asyncio.Semaphore(self.size)
        async with cost.turns:
            if cost.spent[match.grammar] >= self._seconds:
                limit = f"{self._seconds:g} s in all (--grammar-timeout)"
                raise BadInput(f"its slow tokens took {limit}")
            try:
                result = await self._ask(match, compose)
            except Hung:
                cost.spent[match.grammar] += self._seconds
                raise
        if result.seconds > _SLOW_SECONDS:
            cost.spent[match.grammar] += result.seconds
        return result

    async def _ask(self, match: Match, compose: Compose) -> Result:
        pool, cost = self._pool or await self._open(), match.cost.running
        if match.answer is None:
            cost, guess = match.cost.new, len(match.grammar.text) * _BYTE_SECONDS
            cost.seconds = max(cost.seconds, min(guess, LANES[0].expects))
        ask = partial(pool.ask, compose, match.owner, cost, match.seen)
        result, _ = await ask()
        if result.has_forgotten:
            match.seen.clear()
            result, _ = await ask()
        if result.refusal:
            raise BadInput(result.refusal)
        return result

    async def _open(self) -> Pool:
        async with self._opening:
            if not self._pool:
                spec = await asyncio.to_thread(self._spec)
                if self._is_closed:
                    raise Unavailable("the server is shutting down")
                self._pool, self.shared.briefing = Pool(spec, self.size), spec.briefing
            return self._pool

    def _spec(self) -> PoolSpec:
        original = self._tokenizer.original
        if original.eos_token_id is None or original.eos_token_id >= self._vocab_size:
            raise BadInput("the model has no end-of-text token, with which a grammar could end")
        size = max(self._vocab_size, max(self._tokenizer.ids) + 1)
        texts = self._tokenizer.ids - self._tokenizer.special_ids - {original.eos_token_id}
        textless = frozenset(range(size)) - texts
        seconds = self._seconds
        return PoolSpec(
            "mmserve.grammar.matcher_process",
            Result,
            "grammar matcher",
            seconds,
            on_crash="the grammar crashed its matcher",
            on_hang=f"a token or a check took the grammar over {seconds:g} s (--grammar-timeout)",
            briefing=(
                Vocabulary(size, original.eos_token_id, textless, self._eos_ids & textless),
                original.backend_tokenizer.to_str().encode(),
            ),
        )
