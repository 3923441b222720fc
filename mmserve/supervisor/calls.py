"""Parts an answer into text and tool calls as it grows. Its grammar has fixed the calls' form."""

import uuid
from dataclasses import dataclass, field

from mmserve.intake import hermes
from mmserve.intake.draft import CallPlace


@dataclass
class GrowingCall:
    name: str
    arguments: str = ""
    is_whole: bool = False
    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex[:24]}")


class CallReader:
    def __init__(self, place: CallPlace) -> None:
        self.calls: list[GrowingCall] = []
        self._held = ""
        self._read = self._read_opening if place == "instead of text" else self._read_text
        self._is_in_calls = False

    def add(self, piece: str) -> str:
        """Returns the text that is now known to be no part of a call."""
        self._held += piece
        return self._read()

    def flush(self) -> str:
        """A call that was cut before the end of its name is dropped."""
        return "" if self._is_in_calls else self._take(len(self._held))

    def _read_opening(self) -> str:
        """A tag further on would be inside a JSON string."""
        if hermes.CALL_START.startswith(self._held[: len(hermes.CALL_START)]):
            return self._read_text()
        self._read = self.flush
        return self._read()

    def _read_text(self) -> str:
        text, tag, _ = self._held.partition(hermes.CALL_START)
        if tag:
            self._held, self._is_in_calls = self._held[len(text) :], True
            self._read = self._read_calls
            return text.rstrip() + self._read()
        # The blanks before a call are no text either.
        at = text.rfind(hermes.CALL_START[0])
        may_open = at >= 0 and hermes.CALL_START.startswith(text[at:])
        return self._take(len((text[:at] if may_open else text).rstrip()))

    def _read_calls(self) -> str:
        while self._read_name() and self._read_arguments(self.calls[-1]):
            pass
        return ""

    def _read_name(self) -> bool:
        if self.calls and not self.calls[-1].is_whole:
            return True
        head, found, rest = self._held.partition(hermes.AFTER_NAME)
        if found:
            self.calls.append(GrowingCall(head.rpartition(hermes.BEFORE_NAME)[2]))
            self._held = rest
        return bool(found)

    def _read_arguments(self, call: GrowingCall) -> bool:
        """They are on one line, whose last brace closes the call and not them."""
        line, ended, rest = self._held.partition("\n")
        arguments = line.removesuffix("}")
        call.arguments += arguments
        call.is_whole, self._held = bool(ended), rest if ended else line[len(arguments) :]
        return call.is_whole

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken
