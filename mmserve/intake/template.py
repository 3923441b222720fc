"""A conversation as the model's chat template writes it, with the users' text escaped."""

import inspect
from pathlib import Path
from typing import Any

from mmserve.errors import InvalidRequest, StartupError
from mmserve.intake.draft import Chat, Turn
from mmserve.intake.tokenizer import Tokenizer
from mmserve.models.hub import read_json


def find_template(flag: str | None, folder: Path, tokenizer: Tokenizer) -> str | None:
    """A processor's template knows about images, so it goes before the tokenizer's."""
    if flag:
        try:
            if flag.endswith(".json"):
                return str(read_json(Path(flag))["chat_template"])
            return Path(flag).read_text(encoding="utf-8-sig")
        except (OSError, ValueError, KeyError) as error:
            raise StartupError(f"--chat-template must name a Jinja file: {error!r}") from error
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text(encoding="utf-8")
    template = (
        read_json(folder / "chat_template.json").get("chat_template")
        or read_json(folder / "processor_config.json").get("chat_template")
        or tokenizer.original.chat_template
    )
    return template.get("default") if isinstance(template, dict) else template


class ChatTemplate:
    def __init__(self, source: str | None, tokenizer: Tokenizer, marker: str | None) -> None:
        self._source, self._tokenizer, self._marker = source, tokenizer, marker
        parameters = inspect.signature(tokenizer.original.apply_chat_template).parameters
        self._reserved = {"messages", "conversations", *parameters}
        self._takes_parts = bool(marker) and self._renders_parts()
        if source and not self._takes_parts:
            try:
                self._render(Chat([Turn("user", ["Hello"])]), as_parts=False)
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
            if name in self._reserved:
                raise InvalidRequest(f"chat_template_kwargs.{name}", "is the server's to set")
        try:
            return self._render(chat, self._takes_parts)
        except Exception as error:  # a template is a program, and may fail in any way
            raise InvalidRequest(
                field, f"the model's chat template refuses them: {str(error)[:300]}"
            ) from error

    def _renders_parts(self) -> bool:
        try:
            text = self._render(Chat([Turn("user", [None, "Hello"])]), as_parts=True)
        except Exception:
            return False
        return "Hello" in text and text.count(self._marker or "") == 1

    def _render(self, chat: Chat, as_parts: bool) -> str:
        escape = self._tokenizer.escape
        variables = {name: escape(v) if isinstance(v, str) else v for name, v in chat.variables}
        return str(
            self._tokenizer.original.apply_chat_template(
                [self._message(turn, as_parts) for turn in chat.turns],
                chat_template=self._source,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                tokenize=False,
                **variables,
            )
        )

    def _message(self, turn: Turn, as_parts: bool) -> dict[str, Any]:
        escape = self._tokenizer.escape
        parts = [part and escape(part) for part in turn.parts]
        message: dict[str, Any] = {"role": turn.role}
        if as_parts:
            message["content"] = [
                {"type": "image"} if part is None else {"type": "text", "text": part}
                for part in parts
            ]
        else:
            message["content"] = "\n".join(self._marker or "" if p is None else p for p in parts)
        if turn.name:
            message["name"] = escape(turn.name)
        return message
