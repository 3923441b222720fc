"""Works out which tokens a grammar allows next. A job says all, so any process can take any job."""

import os
import socket
from collections import OrderedDict
from typing import Any, Literal

import llguidance
from msgspec import Struct

from mmserve.ipc.channel import Channel, take_file

GrammarKind = Literal["json_schema", "regex", "ebnf", "choice"]

_REMEMBERED_ANSWERS = 512
# With free whitespace, a model that is unsure can write blanks until it runs out of tokens.
_JSON_STYLE: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}


class Vocabulary(Struct, tag=True):
    """Comes with a memfd that holds tokenizer.json."""

    size: int
    eos: int


class Job(Struct, tag=True):
    """Comes with a memfd that holds the grammar."""

    kind: GrammarKind
    answer: int | None
    """Names the answer, whose matcher is then kept for its next token."""
    tokens: list[int]


class Result(Struct, array_like=True):
    mask: bytes = b""
    """A bit for each token id, in whole little-endian words of 32."""
    refusal: str | None = None


class _Matchers:
    def __init__(self, tokenizer: llguidance.LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self._kept: OrderedDict[int | None, tuple[llguidance.LLMatcher, int]] = OrderedDict()

    def allowed_tokens(self, job: Job, grammar: bytes) -> bytes:
        kept = self._kept.pop(job.answer, None)
        matcher, consumed = kept or (self._compile(job, grammar), 0)
        matcher.consume_tokens(job.tokens[consumed:])
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        if job.answer is not None:
            self._kept[job.answer] = matcher, len(job.tokens)
            if len(self._kept) > _REMEMBERED_ANSWERS:
                self._kept.popitem(last=False)
        return mask

    def _compile(self, job: Job, grammar: bytes) -> llguidance.LLMatcher:
        if job.kind == "json_schema":
            source = llguidance.LLMatcher.grammar_from_json_schema(grammar.decode(), _JSON_STYLE)
        else:
            source = llguidance.grammar_from(job.kind, grammar.decode())
        # Verbose errors would quote the answer so far, and errors are logged.
        limits = llguidance.LLParserLimits(verbose_errors=False)
        return llguidance.LLMatcher(self._tokenizer, source, log_level=0, limits=limits)


def main(sock: socket.socket) -> None:
    os.nice(5)
    channel = Channel(sock, Vocabulary | Job)
    vocabulary, (file,) = channel.receive()
    definition = take_file(file).decode()
    matchers = _Matchers(llguidance.LLTokenizer(definition, vocabulary.size, vocabulary.eos))
    mask_bytes = 4 * -(-vocabulary.size // 32)
    channel.send(Result())
    while True:
        job, (file,) = channel.receive()
        try:
            mask = matchers.allowed_tokens(job, take_file(file))
        except ValueError as error:
            channel.send(Result(refusal=" ".join(str(error).split())[:300]))
        else:
            channel.send(Result(mask[:mask_bytes].ljust(mask_bytes, b"\0")))
