"""Takes the thought off the front of an answer as it grows."""

from typing import Literal

from mmserve.text.reasoning import Thought, is_separator
from mmserve.text.stop_strings import begun_at_end

_MAX_SEPARATORS = 2
# No decoded text holds these, so a model that quotes a marker in characters does not write one.
_START_TOKEN, _END_TOKEN = "\ud800", "\ud801"


class ThoughtParser:
    def __init__(self, thought: Thought) -> None:
        self._thought, self._format = thought, thought.format
        self._is_spelt = thought.format.start_id is None
        markers = thought.format.markers
        self._start = markers.start if self._is_spelt else _START_TOKEN
        self._end = markers.end if self._is_spelt else _END_TOKEN
        self._label = ""
        """What is still expected between the start and the thought."""
        self._state: Literal["opening", "thinking", "separating", "answering"] = "opening"
        self._held = ""
        self._seen = 0
        self._begun_at: int | None = 0 if thought.is_open else None
        self._ended_at: int | None = None
        self.text = ""
        self.answer_start = 0
        """The index of the answer's first token, once the thought is over."""

    @property
    def tokens(self) -> int:
        """Between the markers."""
        if self._begun_at is None:
            return 0
        end = self._seen if self._ended_at is None else self._ended_at - len(self._format.end_ids)
        return max(0, end - self._begun_at)

    @property
    def is_thinking(self) -> bool:
        return self._begun_at is not None and self._ended_at is None

    @property
    def may_begin(self) -> bool:
        return self._state == "opening" and not self.is_thinking

    @property
    def may_separate(self) -> bool:
        return self._state == "separating"

    def is_marker(self, token: int) -> bool:
        """Once a grammar binds, it has the say on every token."""
        is_bound = self._thought.precedes_grammar and self._state in ("separating", "answering")
        if self._is_spelt or is_bound:
            return False
        return token in (self._format.start_id, *self._format.end_ids)

    def add(self, token: int, piece: str) -> str:
        """Returns what of the text so far has turned out to be the answer's."""
        self._seen += 1
        if self._state == "answering":
            return piece
        if self._state == "separating":
            return self._separate(piece)
        if self.is_marker(token) and token != self._format.start_id:
            piece += _END_TOKEN * self.is_thinking
        elif self.is_marker(token) and self._state == "opening":
            piece += _START_TOKEN
        self._held += piece
        return self._open() if self._state == "opening" else self._think()

    def flush(self, piece: str) -> str:
        rest, self._held = self._held + piece, ""
        if not self.is_thinking:
            return rest
        if not self._label:
            self._keep(rest.rstrip("\n"))
        return ""

    def _open(self) -> str:
        begun = self._held.lstrip()
        if begun.startswith(self._start):
            self._held, self._begun_at = begun.removeprefix(self._start), self._seen
            self._label = self._format.markers.label
        elif self._start.startswith(begun) and not self._thought.precedes_grammar:
            return ""
        if self.is_thinking:
            self._state = "thinking"
            return self._think()
        self._state = "answering"
        return self.flush("")

    def _skip_label(self) -> bool:
        """Says if it is over. Its tokens count towards no budget."""
        if f"{self._label}\n".startswith(self._held):
            self._begun_at = self._seen
            return False
        if self._held.startswith((f"{self._label}\n", self._label + self._end[0])):
            self._held = self._held.removeprefix(self._label)
        self._label = ""
        return True

    def _think(self) -> str:
        if self._label and not self._skip_label():
            return ""
        thought, ended, rest = self._held.partition(self._end)
        if not ended:
            sure = thought[: len(thought) - begun_at_end(thought, self._end)].rstrip("\n")
            self._held = thought[len(sure) :]
            self._keep(sure)
            return ""
        self._keep(thought.rstrip("\n"))
        self._held, self._state = "", "separating"
        self._ended_at = self.answer_start = self._seen
        rest = rest.lstrip("\n")
        if self._thought.precedes_grammar:  # which begins with the next token
            self._keep(rest)
            return ""
        if rest:
            self._state = "answering"
        return rest

    def _separate(self, piece: str) -> str:
        assert self._ended_at
        if is_separator(piece):
            piece, self.answer_start = "", self._seen
        if self.answer_start < self._seen or self._seen - self._ended_at == _MAX_SEPARATORS:
            self._state = "answering"
        return piece if self._thought.precedes_grammar else piece.lstrip("\n")

    def _keep(self, piece: str) -> None:
        self.text += piece if self.text else piece.lstrip("\n")
