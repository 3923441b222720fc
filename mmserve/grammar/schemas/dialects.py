"""Reads a schema of any draft, or of OpenAPI, into the one form that the other modules know.

That is draft 2020-12 without annotations, in which every `$ref` is `#/$defs/` and a number.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from mmserve.grammar.schemas.patterns import read_pattern
from mmserve.text.formats.references import REFERENCES, Scope

Node = dict[str, Any] | bool
"""A schema or one of its subschemas."""

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")

_Type = Literal["null", "boolean", "integer", "number", "string", "array", "object"]
_Count = Annotated[int, Meta(ge=0)]
_Nodes, _NamedNodes = list[Node], dict[str, Node]

_COMMON: dict[str, Any] = {
    "type": _Type | list[_Type],
    "const": Any,
    "enum": list[Any],
    **dict.fromkeys(REFERENCES, str),
    **dict.fromkeys(("allOf", "anyOf", "oneOf"), _Nodes),
    **dict.fromkeys(("not", "if", "then", "else"), Node),
}
_NUMERIC: dict[str, Any] = {
    **dict.fromkeys(BOUNDS, int | float),
    "multipleOf": Annotated[int, Meta(gt=0)] | Annotated[float, Meta(gt=0)],
}
KEYWORDS: dict[str, dict[str, Any]] = {
    "null": {},
    "boolean": {},
    "integer": _NUMERIC,
    "number": _NUMERIC,
    "string": {"minLength": _Count, "maxLength": _Count, "pattern": str, "format": str},
    "array": {
        **dict.fromkeys(("items", "contains", "unevaluatedItems"), Node),
        **dict.fromkeys(("minItems", "maxItems", "minContains", "maxContains"), _Count),
        "prefixItems": _Nodes,
        "uniqueItems": bool,
    },
    "object": {
        **dict.fromkeys(("properties", "patternProperties", "dependentSchemas"), _NamedNodes),
        **dict.fromkeys(("additionalProperties", "propertyNames", "unevaluatedProperties"), Node),
        **dict.fromkeys(("minProperties", "maxProperties"), _Count),
        "required": list[str],
        "dependentRequired": dict[str, list[str]],
        "dependencies": dict[str, Node | list[str]],
    },
}
"""Those that apply to each type, and what their values must be."""


def normalize(schema: Any) -> dict[str, Any]:
    """Raises ValueError if it is no schema, or refers to anything outside itself."""
    return _Normalizer(_typed(schema, Node, "the schema")).run()


def types_of(node: dict[str, Any]) -> list[str]:
    types = node.get("type", TYPES)
    return [types] if isinstance(types, str) else list(types)


def definition(root: dict[str, Any], reference: str) -> Node:
    return root["$defs"][reference.removeprefix("#/$defs/")]


class _Normalizer:
    def __init__(self, root: Node) -> None:
        self._root = root
        self._numbers: dict[int, int] = {}
        self._targets: list[tuple[Any, Scope, str, bool]] = []

    def run(self) -> dict[str, Any]:
        root = self._node(self._root, Scope.of(self._root), "#")
        # Targets are added while the earlier ones are read.
        definitions = {str(at): self._node(*target) for at, target in enumerate(self._targets)}
        return (root if isinstance(root, dict) else {"allOf": [root]}) | {"$defs": definitions}

    def _node(self, written: Any, scope: Scope, place: str, is_entered: bool = False) -> Node:
        if isinstance(written := _typed(written, Node, place), bool):
            return written
        if not is_entered:
            scope = scope.enter(written)
        written = _respelled(written)
        _typed(written.get("type", "null"), _COMMON["type"], f"{place}/type")
        shapes = _COMMON | {k: v for type in types_of(written) for k, v in KEYWORDS[type].items()}
        node: dict[str, Any] = {}
        for keyword, value in written.items():
            if keyword in shapes:
                inner = f"{place}/{keyword}"
                value = _typed(value, shapes[keyword], inner)
                if keyword in REFERENCES:
                    node["$ref"] = self._reference(value, scope)
                else:
                    node[keyword] = self._value(value, shapes[keyword], scope, inner)
        for pattern in (node.get("pattern", ""), *node.get("patternProperties", ())):
            read_pattern(pattern)
        return {"anyOf": [node, {"type": "null"}]} if written.get("nullable") is True else node

    def _value(self, value: Any, shape: Any, scope: Scope, place: str) -> Any:
        if shape is Node:
            return self._node(value, scope, place)
        if shape is _Nodes:
            return [self._node(each, scope, f"{place}/{at}") for at, each in enumerate(value)]
        if shape in (_NamedNodes, KEYWORDS["object"]["dependencies"]):
            return {
                name: each if type(each) is list else self._node(each, scope, f"{place}/{name}")
                for name, each in value.items()
            }
        return value

    def _reference(self, reference: str, scope: Scope) -> str:
        target, its_scope = scope.follow(reference)
        number = self._numbers.setdefault(id(target), len(self._targets))
        if number == len(self._targets):
            self._targets.append((target, its_scope, reference, True))
        return f"#/$defs/{number}"


def _respelled(written: dict[str, Any]) -> dict[str, Any]:
    node = dict(written)
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    for bound, exclusive in (BOUNDS[:2], BOUNDS[2:]):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    return node


def _typed(value: Any, shape: Any, place: str) -> Any:
    if (shape is Node and isinstance(value, dict)) or (shape is _COMMON["type"] and value in TYPES):
        return value  # most values, and msgspec would read their shape anew for each
    if shape is _Count and isinstance(value, float) and value.is_integer():
        value = int(value)
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise ValueError(f"{place[-120:]} is invalid: {error}") from None
