"""The pool that turns a grammar and an answer so far into the tokens that may follow."""

import asyncio
import os
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from mmserve.intake.grammar_kinds import GrammarKind
from mmserve.intake.grammar_process import Job, Result, Vocabulary
from mmserve.intake.pool import BadInput, Pool, Trade
from mmserve.intake.tokenizer import Tokenizer
from mmserve.settings import Settings


class Grammar(NamedTuple):
    kind: GrammarKind
    text: bytes


class Match:
    """One answer's way through its grammar. A process is sent only what it has not seen."""

    def __init__(self, grammar: Grammar, request: str, answer: int | None = None) -> None:
        self._grammar, self._answer, self.request = grammar, answer, request
        self.seen: dict[int, int] = {}
        """How many tokens each process has been sent, by its id."""

    def compose(self, tokens: Sequence[int], pid: int) -> tuple[Job, bytes | None]:
        text = None if pid in self.seen else self._grammar.text
        start, self.seen[pid] = self.seen.get(pid, 0), len(tokens)
        return Job(self._grammar.kind, self._answer, start, list(tokens[start:])), text


class Grammars:
    """Its processes start with the first request that has a grammar."""

    def __init__(
        self, settings: Settings, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]
    ) -> None:
        self._seconds, self._tokenizer = settings.grammar_timeout, tokenizer
        self._vocab_size, self._eos_ids = vocab_size, eos_ids
        self._pool: Pool | None = None
        self._starting = asyncio.Lock()
        self.size = min(max(2, len(os.sched_getaffinity(0)) // 4), 8)

    @property
    def pids(self) -> list[int]:
        return self._pool.pids if self._pool else []

    async def allowed_tokens(self, match: Match, tokens: Sequence[int] = ()) -> bytes:
        """Raises BadInput if the fault is the grammar's, and otherwise Unavailable."""
        pool = self._pool or await self._start()
        ask = partial(pool.ask, partial(match.compose, tokens), match.request)
        result, _ = await ask()
        if result.has_forgotten:
            match.seen.clear()
            result, _ = await ask()
        if result.refusal:
            raise BadInput(result.refusal)
        return bytes(result.mask)

    async def close(self) -> None:
        if self._pool:
            await self._pool.close()

    async def _start(self) -> Pool:
        async with self._starting:
            if not self._pool:
                self._pool = Pool(await asyncio.to_thread(self._trade), self.size)
                self._pool.start()
        return self._pool

    def _trade(self) -> Trade:
        original = self._tokenizer.original
        if original.eos_token_id is None or original.eos_token_id >= self._vocab_size:
            raise BadInput("the model has no end-of-text token, with which a grammar could end")
        size = max(self._vocab_size, max(self._tokenizer.ids) + 1)
        texts = self._tokenizer.ids - self._tokenizer.special_ids - {original.eos_token_id}
        textless = frozenset(range(size)) - texts
        return Trade(
            "mmserve.intake.grammar_process",
            Result,
            "grammar matcher",
            self._seconds,
            on_crash="the grammar crashed its matcher",
            on_hang=f"the grammar took over {self._seconds:g} s for a token (--grammar-timeout)",
            briefing=(
                Vocabulary(size, original.eos_token_id, textless, self._eos_ids & textless),
                original.backend_tokenizer.to_str().encode(),
            ),
        )
