"""Tells where a tool call may begin in free text. Only from there on does its grammar bind."""

from mmserve.text.formats.base import ToolFormat
from mmserve.text.stop_strings import begun_at_end
from mmserve.text.tokenizer import Tokenizer


class CallOpening:
    """The marker that starts a call may be one token, and may also be spelt in several."""

    def __init__(self, tokenizer: Tokenizer, format: ToolFormat) -> None:
        self._tokenizer, self.marker = tokenizer, format.start
        if format.start in format.tokens:
            candidates = tokenizer.ids_of([format.start])
        else:  # the name of a byte's token, such as <0x3C>, does not hold its character
            names = tokenizer.original.get_vocab().items()
            marks = self.marker[0], "<0x"
            candidates = frozenset(id for name, id in names if marks[0] in name or marks[1] in name)
        self.triggers = frozenset(id for id in candidates if self.begun("", id))
        """The tokens after which the text holds the marker, or ends in a part of it."""
        self.barred = tokenizer.ids_of(format.tokens.keys() - {format.start})
        """Those that mean something only inside a call."""

    def begun(self, before: str, token: int) -> str:
        """The text from where the marker begins, or may yet turn out to."""
        text = before + self._tokenizer.token_text(token)
        _, marker, rest = text.partition(self.marker)
        return marker + rest or text[len(text) - begun_at_end(text, self.marker) :]

    def spell(self, begun: str) -> list[int]:
        return self._tokenizer.encode(begun, False)
