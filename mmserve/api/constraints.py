"""Each protocol's ways of asking for an answer that follows a grammar."""

from typing import Any, Literal

from pydantic import ConfigDict, Field

from mmserve.api import wire
from mmserve.errors import InvalidRequest
from mmserve.intake.draft import Constraint, ListOf, Schema
from mmserve.intake.grammar_process import GrammarKind
from mmserve.intake.grammars import Grammar

_ANY_OBJECT = {"type": "object"}

Option = tuple[str, GrammarKind, Any]
"""A field's name, its kind of grammar, and its value."""


class NamedSchema(Schema):
    schema_: dict[str, Any] = Field(default=_ANY_OBJECT, alias="schema")


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def option(self, field: str) -> Option:
        if self.type != "json_schema":
            return field, "json_schema", _ANY_OBJECT if self.type == "json_object" else None
        if not self.json_schema:
            raise InvalidRequest(f"{field}.json_schema", "is required")
        return f"{field}.json_schema.schema", "json_schema", self.json_schema.schema_


class GrammarFields(Schema):
    """SGLang's."""

    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None

    def grammar_options(self, prefix: str = "") -> list[Option]:
        return [
            (f"{prefix}json_schema", "json_schema", self.json_schema),
            (f"{prefix}regex", "regex", self.regex),
            (f"{prefix}ebnf", "ebnf", self.ebnf),
        ]


class StructuredOutputs(Schema):
    """vLLM's."""

    model_config = ConfigDict(extra="forbid")

    json_: str | dict[str, Any] | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: ListOf[str] | None = None
    grammar: str | None = None

    def options(self, field: str) -> list[Option]:
        return [
            (f"{field}.json", "json_schema", self.json_),
            (f"{field}.regex", "regex", self.regex),
            (f"{field}.choice", "choice", self.choice),
            (f"{field}.grammar", "ebnf", self.grammar),
        ]


def one_constraint(options: list[Option]) -> Constraint | None:
    given = [option for option in options if option[2] not in (None, "")]
    if len(given) > 1:
        raise InvalidRequest(given[1][0], f"cannot be used together with {given[0][0]}")
    if not given:
        return None
    field, kind, value = given[0]
    return Constraint(
        field, Grammar(kind, value.encode() if isinstance(value, str) else wire.encode(value))
    )
