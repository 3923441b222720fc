"""A conversation as the model's chat template writes it: whole, with the users' text escaped."""

import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, count, repeat
from typing import Any, NamedTuple

import msgspec

from mmserve.errors import InvalidRequest, StartupError
from mmserve.text import reasoning
from mmserve.text.conversation import Chat, Message, PastCall, Turn, Variable
from mmserve.text.fitting import fittings
from mmserve.text.formats import hermes
from mmserve.text.formats.base import ThoughtMarkers, ToolFormat
from mmserve.text.formats.registry import CALL_TAGS, CALL_TOKENS, TOOL_FORMATS
from mmserve.text.markers import find_markers
from mmserve.text.messages import as_message, escaped
from mmserve.text.tokenizer import Tokenizer

_SYSTEM_PROBE = Chat([Turn("system", ["RULES"]), Turn("user", ["Hello"])])
_TOOL_PROBE = Chat(
    [
        Turn("system", ["Hello"]),
        Turn("user", ["Hello"]),
        Turn("assistant", [""], calls=[PastCall("123456789", "probe", "{}")]),
        Turn("tool", ["OUTCOME"], name="probe", call_id="123456789"),
    ],
    tools=[
        '{"type": "function", "function": {"name": "probe", "description": "PURPOSE", '
        '"parameters": {"type": "object", "properties": {}}}}'
    ],
)
_LABEL = re.compile(r"7301\d{6}")  # digits, which a template's filters leave alone


class _Rendering(NamedTuple):
    """What a template is given beside the messages."""

    chat: Chat
    source: str | None
    tools: list[Any]
    has_native_tools: bool
    variables: dict[str, Variable]


class ChatTemplate:
    def __init__(
        self,
        source: str | None,
        tokenizer: Tokenizer,
        marker: str | None,
        tool_source: str | None = None,
        video_marker: str | None = None,
        *,
        reserved: Iterable[str] = (),
        defaults: Mapping[str, Variable] | None = None,
        thoughts: ThoughtMarkers | None = None,
        tool_parser: str = "auto",
    ) -> None:
        """`reserved` are further tokens that nobody may type, and `defaults` are variables."""
        self._source, self._tool_source = source, tool_source
        self._tokenizer, self._media_markers = tokenizer, {"image": marker, "video": video_marker}
        self._defaults, self._thoughts = _with_both_switches(defaults or {}), thoughts
        self._past_thoughts = thoughts or reasoning.markers_in(source or "")
        parameters = inspect.signature(tokenizer.original.apply_chat_template).parameters
        self._own_variables = {"messages", "conversations", *parameters}
        for name in self._defaults.keys() & self._own_variables:
            raise StartupError(f"--default-chat-template-kwargs: {name} is the server's to set")
        for name in self._defaults.keys() & reasoning.SWITCHES:
            if isinstance(self._defaults[name], str):  # a template would take "false" for true
                raise StartupError(f"--default-chat-template-kwargs: {name} should be a bool")

        reserved = [*reserved, *CALL_TOKENS, *filter(None, (marker, video_marker))]
        markers = find_markers(tokenizer, f"{source or ''} {tool_source or ''}", reserved)
        self.marker_ids = tokenizer.ids_of(markers) & tokenizer.special_ids
        self._escape = tokenizer.escaper(markers)
        self._escape_but_tags = tokenizer.escaper(markers - CALL_TAGS)

        # Each ability is tried as if the template had it.
        self._takes_parts = self._takes_videos = self._takes_system_string = self.has_tools = True
        self.tool_format = hermes.FORMAT
        self._efforts: dict[Variable, str] = {}
        text = self._try(Chat([Turn("user", [None, "Hello"])])) if marker else ""
        self._takes_parts = "Hello" in text and text.count(marker or "") == 1
        if video_marker:
            text = self._try(Chat([Turn("user", [None, "Hello"])], media=["video"]))
            self._takes_videos = video_marker in text
        self._efforts = self._substitute_efforts()
        self._takes_system_string = "RULES" in self._try(_SYSTEM_PROBE)
        own = self._own_tool_format()
        self.tool_format = TOOL_FORMATS.get(tool_parser) or own or hermes.FORMAT
        self.has_tools = self.tool_format is own
        if not self.has_tools and self.tool_format is not hermes.FORMAT:  # which a prompt can teach
            raise StartupError(
                f"--tool-call-parser {tool_parser}: the model's chat template and tokenizer do not "
                "write calls in that format (see --chat-template)"
            )
        if source and not self._takes_parts:
            try:
                self._apply(*self._prepare(Chat([Turn("user", ["Hello"])])))
            except Exception as error:
                raise StartupError(
                    f"the chat template fails (see --chat-template): {error}"
                ) from error

    def render(self, chat: Chat, field: str) -> str:
        if not self._source:
            raise InvalidRequest(
                field,
                "the model has no chat template; use /generate, or serve with --chat-template",
            )
        for name, _ in chat.variables:
            if name in self._own_variables:
                raise InvalidRequest(f"chat_template_kwargs.{name}", "is the server's to set")
        thoughts = self._thoughts
        if thoughts and (begun := reasoning.begun_thought(chat, thoughts)) is not None:
            question = chat._replace(
                turns=chat.turns[:-1], add_generation_prompt=True, continue_final_message=False
            )
            prompt = self.render(question, field)
            return reasoning.within_thought(prompt, self._escape(begun), thoughts)
        try:
            messages, rendering = self._prepare(chat)
            text = self._apply_fitted(messages, rendering)
        except Exception as error:  # a template is a program, and may fail in any way
            raise InvalidRequest(
                field, f"the model's chat template refuses them: {str(error)[:300]}"
            ) from error
        if not chat.add_generation_prompt:
            return text
        text = self.tool_format.reopen(text)
        if thoughts and rendering.variables.get("enable_thinking") is False:
            return reasoning.without_thought(text, thoughts)
        return text

    def _own_tool_format(self) -> ToolFormat | None:
        """The one in which the template writes a call between its tool and its result."""
        between = self._try(_TOOL_PROBE).partition("PURPOSE")[2].rpartition("OUTCOME")[0]
        specials = self._tokenizer.specials.keys()
        possible = (each for each in TOOL_FORMATS.values() if each.tokens.keys() <= specials)
        return next((each for each in possible if each.is_written_in(between, "probe")), None)

    def _substitute_efforts(self) -> dict[Variable, str]:
        """The one to give for each. Qwen3.8's template raises on all but three."""

        def takes(effort: str) -> bool:
            variables = ("enable_thinking", True), ("reasoning_effort", effort)
            return bool(self._try(Chat([Turn("user", ["Hello"])], variables=variables)))

        known = list(filter(takes, reasoning.EFFORTS))
        return {each: reasoning.nearest_effort(each, known) for each in reasoning.EFFORTS if known}

    def _try(self, chat: Chat) -> str:
        try:
            return self._apply(*self._prepare(chat))
        except Exception:
            return ""

    def _prepare(self, chat: Chat) -> tuple[list[Message], _Rendering]:
        turns, thoughts = chat.turns, self._past_thoughts
        if thoughts:
            turns = [reasoning.with_thought_apart(turn, thoughts) for turn in turns]
        uses_tools, escape = chat.uses_tools, self._escape
        # Without `tools`, an application may write the tools and the calls into its own turns.
        own = escape if uses_tools else self._escape_but_tags
        messages = [as_message(turn, escape if turn.role == "user" else own) for turn in turns]
        tools = [escaped(msgspec.json.decode(tool), escape) for tool in chat.tools]
        is_native = uses_tools and self.has_tools and bool(tools or not self._tool_source)
        if is_native:
            messages = self.tool_format.fit(messages)
            tools = [self.tool_format.fit_tool(tool) for tool in tools]
        elif uses_tools:
            messages, tools = hermes.without_tools(messages, tools), []
        source = (is_native and self._tool_source) or self._source
        variables = self._defaults | _with_both_switches(escaped(dict(chat.variables), escape))
        if effort := self._efforts.get(variables.get("reasoning_effort")):
            variables["reasoning_effort"] = effort
        return messages, _Rendering(chat, source, tools, is_native, variables)

    def _apply_fitted(self, messages: list[Message], rendering: _Rendering) -> str:
        """Renders the nearest form of the conversation of which the template shows every part."""
        first_error = None
        for fitted in fittings(messages):
            if rendering.chat.continue_final_message and fitted[-1]["role"] != messages[-1]["role"]:
                continue
            try:
                self._check_whole(fitted, rendering._replace(tools=rendering.tools[:1]))
                return self._apply(fitted, rendering)
            except Exception as error:
                first_error = first_error or error
        assert first_error
        raise first_error

    def _check_whole(self, messages: list[Message], rendering: _Rendering) -> None:
        """Renders a label in each text's place, since two texts may be the same."""
        numbers, roles = count(), {}

        def label(role: str) -> str:
            roles[text := f"7301{next(numbers):06}"] = role
            return text

        labelled = [
            m | {"content": [label(m["role"]) if p and p.strip() else p for p in m["content"]]}
            for m in messages
        ]
        text = self._apply(labelled, rendering)
        if lost := roles.keys() - set(_LABEL.findall(text)):
            raise ValueError(f"it leaves out a text of the role {roles[min(lost)]}")
        media = sum(message["content"].count(None) for message in messages)
        videos = rendering.chat.media.count("video")
        for kind, wanted in ("video", videos), ("image", media - videos):
            if wanted and (found := text.count(self._media_markers[kind] or "")) != wanted:
                raise ValueError(f"it writes {found} {kind} marker(s) for {wanted} {kind}(s)")

    def _apply(self, messages: list[Message], rendering: _Rendering) -> str:
        chat, source, tools, has_native_tools, variables = rendering
        kinds = chain(chat.media, repeat("image"))
        return str(
            self._tokenizer.original.apply_chat_template(
                [m | {"content": self._content(m, has_native_tools, kinds)} for m in messages],
                tools=tools or None,
                chat_template=source,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                tokenize=False,
                **variables,
            )
        )

    def _content(self, message: Message, beside_tools: bool, kinds: Iterator[str]) -> Any:
        parts, markers = message["content"], self._media_markers
        if not self._takes_parts:
            return "\n".join(markers[next(kinds)] or "" if p is None else p for p in parts)
        if beside_tools and None not in parts:  # where even such templates expect a string
            return "".join(parts)
        # Gemma 4's template puts a blank after each part of a system message.
        is_one_text = len(parts) == 1 and parts[0] is not None
        if is_one_text and message["role"] == "system" and self._takes_system_string:
            return parts[0]
        return [self._medium(next(kinds)) if p is None else _text_part(p) for p in parts]

    def _medium(self, kind: str) -> dict[str, str]:
        if kind == "video" and not self._takes_videos:  # SmolVLM2's template would drop the part
            return _text_part(self._media_markers[kind] or "")
        return {"type": kind}


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _with_both_switches(variables: Mapping[str, Variable]) -> dict[str, Variable]:
    switch = variables.get("enable_thinking", variables.get("thinking"))
    both = dict.fromkeys(reasoning.SWITCHES, switch) if isinstance(switch, bool) else {}
    return dict(variables) | both
