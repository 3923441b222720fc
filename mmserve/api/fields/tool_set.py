"""The functions that a request offers: what the model reads, and what it may then write."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

import msgspec
from pydantic import AfterValidator, Field, PrivateAttr, model_validator

from mmserve.api.fields.constraints import Option, one_constraint, one_option
from mmserve.api.fields.schema import Schema
from mmserve.api.fields.sizes import refuse_large
from mmserve.errors import InvalidRequest
from mmserve.grammar import kinds
from mmserve.grammar.kinds import Grammar
from mmserve.intake.raw_request import Constraint
from mmserve.text.formats import hermes
from mmserve.text.formats.base import ToolFormat
from mmserve.text.tool_calls import CallPlace

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
_NO_AUTO = (
    "is auto, but the model's chat template has no tools in a format that mmserve knows; ask for "
    "required or for a function by name, or serve with --tool-call-parser hermes"
)

Mode = Literal["none", "auto", "required"]


def _takes_an_object(parameters: dict[str, Any]) -> dict[str, Any]:
    if parameters.get("type", "object") != "object":
        raise ValueError("should have the type object")
    return parameters


# Nothing that JSON would escape, or that a special token is made of.
ToolName = Annotated[str, Field(pattern=r"^[\w .:/-]+$", max_length=128)]
FEW_TOOLS = Field(max_length=1024)
Parameters = Annotated[dict[str, Any], AfterValidator(_takes_an_object)]


class Function(Schema):
    name: ToolName
    description: str = ""
    parameters: Parameters | None = None
    strict: bool = False
    _written: dict[str, Any] = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _keep_written(cls, data: Any, validate: Any) -> Self:
        """The model reads the definition with the client's own keys, in their order."""
        function: Self = validate(data)
        function._written = {k: v for k, v in data.items() if v is not None and k != "type"}
        return function

    @property
    def written(self) -> dict[str, Any]:
        return self._written

    def definition(self) -> str:
        return msgspec.json.encode({"type": "function", "function": self._written}).decode()

    def grammar(self) -> kinds.Function:
        parameters = {"type": "object"} | (self.parameters or _NO_PARAMETERS)
        return kinds.Function(self.name, parameters, self.strict)


class Pick(NamedTuple):
    """A `tool_choice`."""

    mode: Mode
    names: list[str] | None = None
    is_single: bool = False


class ToolSet:
    def __init__(self, functions: Sequence[Function], pick: Pick, parallel: bool) -> None:
        by_name = {function.name: function for function in functions}
        if len(by_name) < len(functions):
            raise InvalidRequest("tools", "two functions have the same name")
        for name in pick.names or ():
            if name not in by_name:
                raise InvalidRequest("tool_choice", f"tools has no function {name[:128]!r}")
        names = by_name if pick.names is None else dict.fromkeys(pick.names)
        if pick.mode == "required" and not names:
            raise InvalidRequest("tool_choice", "asks for a call, but there are no tools")
        self.callable = [] if pick.mode == "none" else [by_name[name] for name in names]
        refuse_large("tools", [function.written for function in functions])
        self.definitions = [function.definition() for function in functions if self.callable]
        """For the prompt. A model that is shown tools which it may not call would write calls."""
        self._is_optional, self._several = pick.mode == "auto", parallel and not pick.is_single

    def constrain(
        self, formats: list[Option], known: ToolFormat | None
    ) -> tuple[Constraint | None, CallPlace | None]:
        """An answer that is no call follows `formats`. `known` is how the model writes calls."""
        if not self.callable:
            return one_constraint(formats), None
        if self._is_optional and not known:
            raise InvalidRequest("tool_choice", _NO_AUTO)
        field, kind, schema = one_option(formats) or ("", "json_schema", None)
        if kind != "json_schema" or isinstance(schema, str):
            raise InvalidRequest(field, "cannot be used with tools, unlike a schema as an object")
        functions = [function.grammar() for function in self.callable]
        written = (known or hermes.FORMAT).names[0]
        calls = kinds.ToolCalls(functions, self._several, self._is_optional, schema, written)
        name = f"tools or {field}" if field else "tools"
        is_free = self._is_optional and schema is None
        place: CallPlace = "after text" if is_free else "instead of text"
        return Constraint(name, Grammar("tool_calls", msgspec.json.encode(calls))), place
