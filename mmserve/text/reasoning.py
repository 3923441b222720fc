"""How a model marks the thought before its answer, and how a prompt begins or skips one."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

from mmserve.text.conversation import Chat, Turn
from mmserve.text.formats import think
from mmserve.text.formats.base import ThoughtMarkers
from mmserve.text.formats.registry import THOUGHT_MARKERS
from mmserve.text.tokenizer import Tokenizer

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[str, ...] = get_args(Effort)
SWITCHES = "enable_thinking", "thinking"
"""The variables that turn a thought on: that of Qwen's templates, and that of DeepSeek's."""


class ThoughtFormat(NamedTuple):
    name: str
    start_id: int | None
    """None if the markers are no tokens, so that the model spells them."""
    end_ids: tuple[int, ...]
    separator_ids: tuple[int, ...]
    """The line breaks that may stand between the thought and the answer."""
    markers: ThoughtMarkers = think.THOUGHT

    def is_open_after(self, prompt: str) -> bool:
        return self.name in think.ALWAYS_OPEN or prompt.rstrip().endswith(self.markers.opening)


class Thought(NamedTuple):
    """The one that an answer may begin with."""

    format: ThoughtFormat
    is_open: bool
    """Whether the prompt has begun it."""
    budget: int | None = None
    precedes_grammar: bool = False


def markers_in(template: str) -> ThoughtMarkers | None:
    """The template tells, since models that do not think have the tokens too."""
    known = THOUGHT_MARKERS.values()
    return next((each for each in known if each.opening in template or each.end in template), None)


def find_thought_format(flag: str, template: str, tokenizer: Tokenizer) -> ThoughtFormat | None:
    if not (markers := markers_in(template) if flag == "auto" else THOUGHT_MARKERS.get(flag)):
        return None
    start_id, end_ids = None, tuple(tokenizer.encode(markers.end, False))
    if {markers.start, markers.end} <= tokenizer.specials.keys():
        start_id, end_ids = tokenizer.find(markers.start), tuple(tokenizer.ids_of([markers.end]))
    breaks = {id for text in ("\n", "\n\n") for id in tokenizer.encode(text, False)}
    separators = tuple(id for id in sorted(breaks) if is_separator(tokenizer.token_text(id)))
    name = markers.names[0] if flag == "auto" else flag
    return ThoughtFormat(name, start_id, end_ids, separators, markers)


def nearest_effort(effort: str, known: Sequence[str]) -> str:
    """Of two that are as near, the greater. `known` is in the order of `EFFORTS`."""
    wanted = EFFORTS.index(effort)
    return min(reversed(known), key=lambda each: abs(EFFORTS.index(each) - wanted))


def without_thought(prompt: str, markers: ThoughtMarkers) -> str:
    """Ends an empty thought, for a template that has no switch of its own."""
    if markers.has_switch or (bare := prompt.rstrip()).endswith(markers.end):
        return prompt
    opened = bare if bare.endswith(markers.opening) else prompt + markers.opening
    return f"{opened}\n\n{markers.end}\n\n"


def within_thought(prompt: str, begun: str, markers: ThoughtMarkers) -> str:
    """From a prompt that awaits an answer, one whose thought has begun with this text."""
    if prompt.rstrip().endswith((markers.opening, markers.end)):
        prompt = prompt.rpartition(markers.start)[0]
    return f"{prompt}{markers.opening}\n{begun}"


def begun_thought(chat: Chat, markers: ThoughtMarkers) -> str | None:
    """The text of the thought that the answer is to continue, if a client has begun one."""
    last = chat.turns[-1]
    if not chat.continue_final_message or last.role != "assistant" or None in last.parts:
        return None
    said = "".join(filter(None, last.parts)).lstrip()
    if said.startswith(markers.opening) and markers.end not in said:
        return said.removeprefix(markers.opening).lstrip("\n")
    return last.reasoning if last.reasoning and not said and not last.calls else None


def with_thought_apart(turn: Turn, markers: ThoughtMarkers) -> Turn:
    """A client may send an answer back with its thought still in the text."""
    first = turn.parts[0]
    if turn.role != "assistant" or turn.reasoning or not first or markers.end not in first:
        return turn
    start, end = re.escape(markers.opening), re.escape(markers.end)
    pattern = rf"(?s)\s*{start}(.*?){end}\s*|((?:(?!{start}).)*?)\n{end}\n\n"
    if not (inline := re.match(pattern, first)):
        return turn
    thought = (inline[1] or inline[2] or "").strip("\n")
    return turn._replace(parts=[first[inline.end() :], *turn.parts[1:]], reasoning=thought)


def is_separator(piece: str) -> bool:
    return piece in ("\n", "\n\n")
