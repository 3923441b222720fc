"""llguidance, as the matchers' processes use it."""

import time
from functools import lru_cache
from typing import NamedTuple

import llguidance
from msgspec import MsgspecError, Struct

from mmserve.grammar.kinds import GrammarKind, translate
from mmserve.ipc.masks import Ahead, allowing, allows

_REMEMBERED_GRAMMARS = 16
_LONGEST_PATH = 31  # two steps' worth
# Verbose errors would quote the answer so far, and errors are logged.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)

REFUSALS = ValueError, MsgspecError, RecursionError
"""What a bad grammar raises."""


class Vocabulary(Struct, tag=True):
    """Comes with a memfd that holds tokenizer.json."""

    size: int
    eos: int
    textless: frozenset[int]
    """The ids that add nothing to an answer's text."""
    ends: frozenset[int]
    """Allowed wherever `eos` is. Gemma, for one, ends its turn with another token."""


class Sight(NamedTuple):
    mask: bytes
    path: list[Ahead]
    scout: llguidance.LLMatcher
    """At the path's end. It has built the lexer's states on the way, which takes the most time."""


class _Spelling:
    """A tokenizer for llguidance, in which a token is text exactly if the client would see it.

    Left to itself, llguidance takes any added token, such as `<think>`, for a special one. Where a
    grammar demands those characters, it then allows only that token, and refuses it once drawn.
    """

    bos_token_id = None

    def __init__(self, definition: str, vocabulary: Vocabulary) -> None:
        self._inner = llguidance.LLTokenizer(definition, vocabulary.size, vocabulary.eos, slices=[])
        self._textless = vocabulary.textless
        self.eos_token_id, self.special_token_ids = vocabulary.eos, sorted(vocabulary.textless)
        self.tokens = [self._inner.decode_bytes([id]) for id in range(vocabulary.size)]

    def __call__(self, text: bytes) -> list[int]:
        ids = self._inner.tokenize_bytes(text)
        return ids if self._textless.isdisjoint(ids) else self._inner.greedy_tokenize(text.decode())


class Compiler:
    def __init__(self, definition: str, vocabulary: Vocabulary) -> None:
        spelling = llguidance.TokenizerWrapper(_Spelling(definition, vocabulary))
        self._tokenizer = llguidance.LLTokenizer(spelling)
        self._eos, self._ends = vocabulary.eos, vocabulary.ends
        self._mask_bytes = 4 * -(-vocabulary.size // 32)
        self._compiled = lru_cache(_REMEMBERED_GRAMMARS)(self._compile)

    def start(self, kind: GrammarKind, grammar: bytes) -> tuple[llguidance.LLMatcher, bool]:
        """A matcher at the start of an answer, and whether the answer will need a check."""
        original, needs_check = self._compiled(kind, grammar)
        return original.deep_copy(), needs_check

    def mask(self, matcher: llguidance.LLMatcher) -> bytes:
        """A bit for each token id, in whole little-endian words of 32."""
        mask = matcher.compute_bitmask()[: self._mask_bytes].ljust(self._mask_bytes, b"\0")
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return allowing(mask, self._ends) if allows(mask, self._eos) else mask

    def look_ahead(self, matcher: llguidance.LLMatcher, guess: list[int], deadline: float) -> Sight:
        """Follows the guess for as long as it is allowed, and else the text that is forced.

        The deadline is by the thread's clock. The matcher stays where it is.
        """
        first, forced = self._next(matcher)
        mask, path, scout = first, list[Ahead](), matcher
        while len(path) < _LONGEST_PATH and time.thread_time() < deadline:
            if guess and not allows(mask, guess[0]):
                guess = []
            token, guess = guess[0] if guess else forced, guess[1:]
            if token is None or token == self._eos or token in self._ends:
                break
            if scout is matcher:  # since not every grammar can be rolled back
                scout = matcher.deep_copy()
            scout.consume_token(token)
            is_forced = token == forced
            try:
                mask, forced = self._next(scout)
            except ValueError:
                return Sight(first, [], matcher)  # the answer may never come this way
            path.append(Ahead(token, is_forced, mask))
        return Sight(first, path, scout)

    def _next(self, matcher: llguidance.LLMatcher) -> tuple[bytes, int | None]:
        """The mask, and the first token of any text that is forced."""
        text = matcher.compute_ff_bytes()
        if text and (tokens := matcher.compute_ff_tokens()):
            return _only(tokens[0], self._mask_bytes), tokens[0]  # llguidance's own, but sooner
        # It leaves the last tokens open, which may merge with what follows, but seldom do.
        mask, tokens = self.mask(matcher), self._tokenizer.tokenize_bytes(text) if text else []
        return mask, tokens[0] if tokens and allows(mask, tokens[0]) else None

    def _compile(self, kind: GrammarKind, grammar: bytes) -> tuple[llguidance.LLMatcher, bool]:
        source, needs_check = translate(kind, grammar)
        matcher = llguidance.LLMatcher(self._tokenizer, source, log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher, needs_check


@lru_cache(256)
def _only(token: int, size: int) -> bytes:
    return (1 << token).to_bytes(size, "little")
