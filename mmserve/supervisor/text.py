"""Tokens to text, one at a time. Text that has been released is never taken back."""

from collections.abc import Sequence

from mmserve.intake.draft import TextRules
from mmserve.intake.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
_CONTEXT_TOKENS = 4
_MAX_UNFINISHED_TOKENS = 32  # past this they are invalid bytes, not the start of a character


class TextStream:
    def __init__(self, tokenizer: Tokenizer, rules: TextRules, prompt: Sequence[int]) -> None:
        self._tokenizer, self._rules = tokenizer, rules
        self.text = ""
        """What may be shown so far."""
        self._held = ""  # it may turn out to be the start of a stop string
        self._unfinished: list[int] = []
        # A token's text depends on those before it: the first one loses its leading space.
        context = [id for id in prompt[-_CONTEXT_TOKENS:] if id >= 0]
        while _REPLACEMENT in (text := tokenizer.decode(context)):
            del context[0]
        self._context, self._context_length = context, len(text)

    def add(self, token: int, may_stop: bool = True) -> str | None:
        """Returns the stop string that this token completed, if any."""
        if self._rules.skip_special_tokens and token in self._tokenizer.special_ids:
            return None
        self._unfinished.append(token)
        new = self._decode()
        if not new.endswith(_REPLACEMENT) or len(self._unfinished) >= _MAX_UNFINISHED_TOKENS:
            self._context, self._unfinished = self._unfinished, []
            self._context_length = len(self._tokenizer.decode(self._context))
            self._held += new
            return self._release(may_stop)
        # A token may complete a stop string and begin a character as well.
        whole = self._held + new.rstrip(_REPLACEMENT)
        if may_stop and any(stop in whole for stop in self._rules.stop):
            self._held, self._unfinished = whole, []
            return self._release(may_stop)
        return None

    def flush(self) -> None:
        self.text += self._held + (self._decode() if self._unfinished else "")
        self._held, self._unfinished = "", []

    def _decode(self) -> str:
        return self._tokenizer.decode(self._context + self._unfinished)[self._context_length :]

    def _release(self, may_stop: bool) -> str | None:
        held, stops = self._held, self._rules.stop
        found = [(at + len(stop), at, stop) for stop in stops if (at := held.find(stop)) >= 0]
        if found and may_stop:
            end, start, stop = min(found)
            self.text += held[: end if self._rules.keep_stop else start]
            self._held = ""
            return stop
        safe = min((_partial_match(held, stop) for stop in stops), default=len(held))
        self.text += held[:safe]
        self._held = held[safe:]
        return None


def _partial_match(text: str, stop: str) -> int:
    """Where the text's tail starts to spell the stop string; its length if it does not."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
