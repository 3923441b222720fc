"""Which types a function's schema allows a parameter, for formats whose values do not show it.

This runs in the loop that serves everyone, so it visits a subschema once and matches no pattern.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from mmserve.text.formats.references import REFERENCES, Scope

Types = frozenset[str]
"""With `integer` wherever there is `number`."""
_Own = Callable[[dict[str, Any], Scope, int], Types | None]

_NAMES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
_NAMES |= {list: "array", dict: "object"}
_ALL = frozenset(_NAMES.values())
_DEEPEST = 64  # of references and unions; beyond it, a value may have any type


def type_of(value: Any) -> str:
    return _NAMES[type(value)]


class ParameterTypes:
    """Of a schema that its grammar has already accepted."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self._schema, self._scope = schema, Scope.of(schema)
        self._values = _Walk(_declared_types, _ALL)

    def of(self, name: str) -> Types:
        # An option of a union that does not know the parameter takes it as a string too.
        walk = _Walk(partial(self._of_member, name), frozenset({"string"}))
        return walk.types(self._schema, self._scope, 0) or _ALL

    def _of_member(self, name: str, node: dict[str, Any], scope: Scope, depth: int) -> Types | None:
        if "object" not in _declared_types(node, scope, depth):  # nor were its `properties` read
            return frozenset()
        if name in node.get("properties", ()):
            return self._values.types(node["properties"][name], scope, depth)
        others = [*node.get("patternProperties", {}).values(), node.get("additionalProperties")]
        return self._values.union(others, scope, depth)


class _Walk:
    """Combines what a schema and those applied with it say. None means that they say nothing."""

    def __init__(self, own: _Own, of_silent_option: Types) -> None:
        self._own, self._of_silent_option = own, of_silent_option
        self._known: dict[int, Types | None] = {}

    def types(self, node: Any, scope: Scope, depth: int, is_entered: bool = False) -> Types | None:
        if not isinstance(node, dict) or depth > _DEEPEST:
            return frozenset() if node is False else None
        if id(node) not in self._known:
            self._known[id(node)] = None  # for a cycle
            inner = scope if is_entered else scope.enter(node)
            self._known[id(node)] = self._combined(node, inner, depth + 1)
        return self._known[id(node)]

    def union(self, nodes: list[Any], scope: Scope, depth: int) -> Types | None:
        options = [self.types(node, scope, depth) for node in nodes]
        if all(each is None for each in options):
            return None
        return frozenset().union(*(self._of_silent_option if o is None else o for o in options))

    def _combined(self, node: dict[str, Any], scope: Scope, depth: int) -> Types | None:
        parts = [self._own(node, scope, depth)]
        parts += [self.types(each, scope, depth) for each in node.get("allOf", ())]
        parts += [self.union(node.get(key, []), scope, depth) for key in ("anyOf", "oneOf")]
        for keyword in node.keys() & REFERENCES:
            with suppress(ValueError):
                parts.append(self.types(*scope.follow(node[keyword]), depth, is_entered=True))
        if not (said := [part for part in parts if part is not None]):
            return None
        return _ALL.intersection(*said) | ({"null"} if node.get("nullable") is True else set())


def _declared_types(node: dict[str, Any], scope: Scope, depth: int) -> Types:
    named = node.get("type", _ALL)
    lists = [[named] if isinstance(named, str) else named]
    lists += [map(type_of, node["enum"])] if "enum" in node else []
    lists += [[type_of(node["const"])]] if "const" in node else []
    sets = [set(each) for each in lists]
    return _ALL.intersection(*(each | {"integer"} if "number" in each else each for each in sets))
