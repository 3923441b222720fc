"""One answer's way from tokens to text: its thought, then its stop strings, then its tool calls.

Text that has been released is never taken back.
"""

import codecs
from typing import NamedTuple

from mmserve.text.formats.registry import TOOL_FORMATS
from mmserve.text.reasoning import Thought
from mmserve.text.repetition import Loop
from mmserve.text.stop_strings import StopStrings
from mmserve.text.thought_parser import ThoughtParser
from mmserve.text.tokenizer import Tokenizer
from mmserve.text.tool_calls import CallPlace

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TextRules(NamedTuple):
    stop: tuple[str, ...] = ()
    keep_stop: bool = False
    skip_special_tokens: bool | None = None
    """None skips the markers, and keeps the content tokens."""
    calls: CallPlace | None = None
    """Where the grammar lets the answer hold tool calls."""
    loop: Loop | None = None
    # The validator adds these.
    hidden_ids: frozenset[int] = frozenset()
    thought: Thought | None = None
    tool_format: str = "hermes"
    tools: tuple[str, ...] = ()


class Output:
    def __init__(self, tokenizer: Tokenizer, rules: TextRules) -> None:
        self._tokenizer, self._rules = tokenizer, rules
        self._decoder = _Utf8Decoder(errors="replace")
        self.thought = ThoughtParser(rules.thought) if rules.thought else None
        self._stops = StopStrings(rules.stop, rules.keep_stop)
        format = TOOL_FORMATS[rules.tool_format]
        self._calls = format.parser(rules.calls, rules.tools) if rules.calls else None
        tokens = format.tokens if rules.calls else {}
        self._call_tokens = {tokenizer.specials[token]: seen for token, seen in tokens.items()}
        self.text = ""
        """What may be shown so far, without the thought and the tool calls."""
        self.tool_calls = self._calls.calls if self._calls else []

    def add(self, token: int, may_stop: bool = True) -> str | None:
        """Returns the stop string that this token completed, if any."""
        thought = self.thought
        is_answering = not (thought and thought.is_thinking)
        is_of_call = is_answering and token in self._call_tokens
        if thought and thought.is_marker(token):
            piece = self._decoder.decode(b"", final=True)  # no character spans a marker
        elif is_of_call or token in self._rules.hidden_ids:
            name, piece = self._tokenizer.token_text(token), ""
            if may_stop and is_answering and name in self._rules.stop:
                return name
            if is_of_call:
                piece = self._decoder.decode(b"", final=True) + self._call_tokens[token]
        else:
            piece = self._decoder.decode(self._tokenizer.token_bytes(token))
        piece, stop = self._stops.add(thought.add(token, piece) if thought else piece, may_stop)
        self._show(piece)
        if stop:
            self._decoder.reset()  # the token may have begun a character as well
        return stop

    def flush(self) -> None:
        rest = self._decoder.decode(b"", final=True)
        if self.thought:
            rest = self.thought.flush(rest)
        self._show(self._stops.flush() + rest)
        if self._calls:
            self.text += self._calls.flush()

    def _show(self, piece: str) -> None:
        self.text += self._calls.add(piece) if self._calls else piece
