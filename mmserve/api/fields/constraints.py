"""Each protocol's ways of asking for an answer that follows a grammar."""

from typing import Any, Literal

import msgspec
from pydantic import ConfigDict, Field

from mmserve.api.fields.schema import ListOf, Schema
from mmserve.api.fields.sizes import refuse_large
from mmserve.errors import InvalidRequest
from mmserve.grammar.kinds import Grammar, GrammarKind
from mmserve.intake.raw_request import Constraint

_ANY_OBJECT = {"type": "object"}

Option = tuple[str, GrammarKind, Any]
"""A field's name, its kind of grammar, and its value."""


class NamedSchema(Schema):
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")

    def schema_for(self, type: str, field: str) -> dict[str, Any] | None:
        if type == "text":
            return None
        if type == "json_schema" and self.schema_ is None:
            # It has most likely been put a level too high or too low.
            raise InvalidRequest(f"{field}.schema", "is required; for any object, use json_object")
        return _ANY_OBJECT if self.schema_ is None else self.schema_


class ResponseFormat(NamedSchema):
    """Some clients put `schema` beside `type`, as responses do."""

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    structures: ListOf[dict[str, Any]] | None = None
    triggers: ListOf[str] | None = None
    at_least_one: Literal[False] = False

    def option(self, field: str) -> Option:
        if self.type == "structural_tag":
            if not self.structures:
                raise InvalidRequest(f"{field}.structures", "is required")
            return field, self.type, {"structures": self.structures, "triggers": self.triggers}
        if self.json_schema and self.json_schema.schema_ is not None and self.schema_ is not None:
            raise InvalidRequest(f"{field}.schema", "cannot be used together with json_schema")
        if self.json_schema and self.schema_ is None:
            field = f"{field}.json_schema"
            return f"{field}.schema", "json_schema", self.json_schema.schema_for(self.type, field)
        if self.type == "json_schema" and self.schema_ is None:
            raise InvalidRequest(f"{field}.json_schema", "is required")
        return field, "json_schema", self.schema_for(self.type, field)


class TextFormat(NamedSchema):
    """That of responses."""

    type: Literal["text", "json_object", "json_schema"]

    def option(self, field: str) -> Option:
        return field, "json_schema", self.schema_for(self.type, field)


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
    json_object: bool = False
    structural_tag: str | None = None
    disable_any_whitespace: bool = True  # there never is any

    def options(self, field: str) -> list[Option]:
        return [
            (f"{field}.json", "json_schema", self.json_),
            (f"{field}.regex", "regex", self.regex),
            (f"{field}.choice", "choice", self.choice),
            (f"{field}.grammar", "ebnf", self.grammar),
            (f"{field}.json_object", "json_schema", _ANY_OBJECT if self.json_object else None),
            (f"{field}.structural_tag", "structural_tag", self.structural_tag),
        ]


class FormatFields(GrammarFields):
    """What SGLang and vLLM, old and new, add to OpenAI's routes."""

    choice: ListOf[str] | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: ListOf[str] | None = None
    guided_grammar: str | None = None
    structural_tag: str | None = None

    def formats(self, *own: Option) -> list[Option]:
        """These, after the route's own."""
        return [
            *own,
            *self.structured_outputs.options("structured_outputs"),
            *self.grammar_options(),
            ("choice", "choice", self.choice),
            ("guided_json", "json_schema", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choice", self.guided_choice),
            ("guided_grammar", "ebnf", self.guided_grammar),
            ("structural_tag", "structural_tag", self.structural_tag),
        ]


def one_option(options: list[Option]) -> Option | None:
    given = [option for option in options if option[2] not in (None, "")]
    if len(given) > 1:
        raise InvalidRequest(given[1][0], f"cannot be used together with {given[0][0]}")
    for field, kind, value in given:
        if kind == "choice" and not value:
            raise InvalidRequest(field, "is empty, which would leave nothing to answer")
        refuse_large(field, value)
    return given[0] if given else None


def one_constraint(options: list[Option]) -> Constraint | None:
    if not (option := one_option(options)):
        return None
    field, kind, value = option
    return Constraint(
        field,
        Grammar(kind, value.encode() if isinstance(value, str) else msgspec.json.encode(value)),
    )
