"""The masks that need no matcher: of a thought, its budget, an answer's start, and free text."""

from collections.abc import Collection, Sequence
from functools import lru_cache

from mmserve.grammar.match import Match
from mmserve.intake.prepared_request import PreparedRequest
from mmserve.ipc.masks import Ahead, Mask, Meanwhile, allowing
from mmserve.text.thought_parser import ThoughtParser


class Steering:
    def __init__(
        self, id: int, prepared: PreparedRequest, parser: ThoughtParser | None, match: Match | None
    ) -> None:
        self._id, self._prepared, self._match = id, prepared, match
        self._parser, self._thought = parser, prepared.text_rules.thought
        self._never = prepared.request.sampling.max_new_tokens
        format = self._thought.format if self._thought else None
        self._markers = frozenset[int]()
        if format and format.start_id is not None:
            self._markers = frozenset((format.start_id, *format.end_ids))
        self._opening = prepared.call_opening
        """None once a call has begun."""
        self._begun = ""
        self._lead: list[int] = []
        self._lead_end = 0

    @property
    def answer_start(self) -> int:
        """The index of the first token after the thought."""
        return self._parser.answer_start if self._parser else 0

    def add(self, at: int, token: int) -> None:
        """Follows free text. Wherever a call may begin, the grammar starts afresh."""
        opening, parser = self._opening, self._parser
        if not (opening and self._match and (self._begun or token in opening.triggers)):
            return
        if parser and (parser.is_thinking or at < parser.answer_start):
            return
        self._begun = opening.begun(self._begun, token)
        if self._begun and self._begun == opening.begun("", token):
            self._lead, self._lead_end = opening.spell(self._begun), at + 1
            self._match.reset()
        if self._begun.startswith(opening.marker):
            self._opening = None

    def for_grammar(self, tokens: Sequence[int]) -> Sequence[int]:
        """What the grammar sees of an answer."""
        if self._lead:
            return [*self._lead, *tokens[self._lead_end :]]
        return tokens[self.answer_start :]

    def mask(self, at: int) -> Mask | None:
        """For an answer of so many tokens. None if that is for a matcher to work out."""
        parser, thought, prepared = self._parser, self._thought, self._prepared
        if not (parser and thought):
            return self._in_answer() if at or self._opening else self._first(0, ())
        left = self._never if thought.budget is None else thought.budget - parser.tokens
        if parser.is_thinking and left <= 0:
            end_ids = thought.format.end_ids
            return Mask(self._id, at, allowing(b"", [end_ids[-left % len(end_ids)]]))
        is_limited = parser.is_thinking or parser.may_begin
        until = min(at + left + parser.may_begin, self._never) if is_limited else self._never
        if not prepared.grammar:
            return Mask(self._id, until, b"")  # the draws are free until the budget could be spent
        if parser.is_thinking:
            # To stop inside the thought would leave the grammar without its answer.
            bits = self._all_but(prepared.request.sampling.stop_token_ids)
            if not self._markers:  # then any token may be the last of its end
                return Mask(self._id, at, bits)
            return Mask(self._id, until, b"", Meanwhile(bits, frozenset(thought.format.end_ids)))
        if at > parser.answer_start:
            return self._in_answer()
        also = thought.format.separator_ids if parser.may_separate else ()
        if parser.may_begin and thought.format.start_id is not None:
            also = (thought.format.start_id,)
        return self._first(at, also)

    def without_markers(self, mask: bytes) -> bytes:
        """A grammar takes a thought's tags for text, which the answer would then show."""
        return _without(mask, self._markers) if self._markers else mask

    def fit_path(self, path: Sequence[Ahead]) -> Sequence[Ahead]:
        """Empty where the front must see each token first: it may free the text, or end it."""
        if self._opening or self._prepared.request.sampling.allowed_token_ids:
            return ()
        if not self._markers:
            return path
        return [ahead._replace(bits=self.without_markers(ahead.bits)) for ahead in path]

    def _first(self, at: int, also: Collection[int]) -> Mask:
        bits = self.without_markers(self._prepared.first_mask)
        return Mask(self._id, at, allowing(bits, also) if also else bits)

    def _in_answer(self) -> Mask | None:
        if not (opening := self._opening) or self._begun:
            return None
        barred = opening.barred | self._markers
        meanwhile = Meanwhile(self._all_but(barred) if barred else b"", opening.triggers)
        return Mask(self._id, self._never, b"", meanwhile)

    def _all_but(self, ids: frozenset[int]) -> bytes:
        return _without(_every_token(len(self._prepared.first_mask)), ids)


@lru_cache(1)
def _every_token(size: int) -> bytes:
    return b"\xff" * size


@lru_cache(256)  # masks recur, and each copy of one would be hashed anew
def _without(mask: bytes, ids: frozenset[int]) -> bytes:
    """Unless that leaves nothing."""
    bits = bytearray(mask)
    for id in ids:
        bits[id // 8] &= ~(1 << id % 8)
    return bytes(bits) if bits.strip(b"\0") else mask
