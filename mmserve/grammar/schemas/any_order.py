"""Lark rules for a loosened schema, in which an object's keys may come in any order.

llguidance fixes their order, so objects and the arrays and unions around them are written here, and
only the values within are left to it. In a notation other than JSON, that is only the numbers.

Only an object with `patternProperties` or a count of keys may keep the schema's order. In one with
over 64 properties, those after about the 55th optional one keep it among themselves.
"""

import json
from typing import Any

from mmserve.grammar.schemas import engine
from mmserve.grammar.schemas.dialects import KEYWORDS, TYPES, Node, definition, types_of
from mmserve.grammar.schemas.engine import Rules
from mmserve.grammar.schemas.scalars import Keywords
from mmserve.grammar.schemas.shapes import Array, Object, Shape, Text, Union, satisfiable, to_lark
from mmserve.grammar.schemas.unescaped import allowed_constants, only, string_terminal
from mmserve.text.formats.notation import JSON, Notation, lark

_MOST_WORK = 200_000  # subschemas visited: unions that must all hold multiply
_MOST_CHARACTERS = 1 << 23


class TooComplex(ValueError):
    pass


def any_order_rules(name: str, schema: dict[str, Any], notation: Notation = JSON) -> Rules | None:
    """They start at the rule `name`. None if no value follows the schema."""
    reader = _Reader(name, schema)
    shapes = reader.read(notation)
    live = satisfiable(shapes)
    return Rules(to_lark(shapes, live), reader.is_exact) if name in live else None


class _Reader:
    """Gives a rule to each set of subschemas that a value must follow together."""

    def __init__(self, name: str, root: dict[str, Any]) -> None:
        self._name, self._root = name, root
        self._shapes: dict[str, Shape] = {}
        self._rules: dict[Any, str] = {}
        self._pending: list[tuple[str, list[Keywords], Notation, frozenset[int]]] = []
        self._work = self._characters = 0
        self._unions: dict[int, Keywords] = {}  # kept, since rules know subschemas by their ids
        self.is_exact = True

    def read(self, notation: Notation) -> dict[str, Shape]:
        self._shapes[self._name] = Union([self._rule([self._root], notation)])
        for rule, parts, own, chosen in self._pending:  # it grows meanwhile
            self._shapes[rule] = Union(self._options(parts, own, chosen))
        return self._shapes

    def _add(self, shape: Shape) -> str:
        rule = f"{self._name}_{len(self._shapes)}"
        self._shapes[rule] = shape
        return rule

    def _rule(
        self, nodes: list[Node], notation: Notation, chosen: frozenset[int] = frozenset()
    ) -> str:
        """`chosen` has the ids of the unions of which one option is already among the nodes."""
        parts: dict[int, Any] = {}
        stack = nodes[::-1]
        while stack:
            self._work += 1
            if (node := stack.pop()) is True or id(node) in parts:
                continue
            parts[id(node)] = node
            if isinstance(node, dict):
                stack += node.get("allOf", [])[::-1]
                stack += [definition(self._root, node["$ref"])] if "$ref" in node else []
        if self._work > _MOST_WORK:
            raise TooComplex
        kept = [p for p in parts.values() if p is False or not p.keys() & {"allOf", "$ref"}]
        key = frozenset(map(id, kept)), id(notation), chosen
        if key not in self._rules:
            self._rules[key] = self._add(Union())
            if False not in kept:
                self._pending.append((self._rules[key], kept, notation, chosen))
        return self._rules[key]

    def _options(
        self, parts: list[Keywords], notation: Notation, chosen: frozenset[int]
    ) -> list[str]:
        if union := next((p for p in parts if "anyOf" in p and id(p) not in chosen), None):
            chosen |= {id(union)}
            return [self._rule([*parts, each], notation, chosen) for each in union["anyOf"]]
        parts = [part for part in parts if "anyOf" not in part]
        constants = [part for part in parts if part.keys() & {"const", "enum"}]
        if notation is JSON and (constants or not parts):
            return [self._leaf(parts) or self._weaker(constants)]
        if constants:
            return self._constants(allowed_constants(parts, self._root["$defs"]), notation)
        parts, types = parts or [{}], set(TYPES)
        for part in parts:
            types &= {*types_of(part), *["integer"] * ("number" in types_of(part))}
        options = [self._object(parts, notation)] if "object" in types else []
        options += [self._array(parts, notation)] if "array" in types else []
        return options + self._scalars(parts, types - {"object", "array"}, notation)

    def _scalars(self, parts: list[Keywords], types: set[str], notation: Notation) -> list[str]:
        nested = KEYWORDS["object"].keys() | KEYWORDS["array"].keys()
        flat = [{k: v for k, v in part.items() if k not in nested} for part in parts]

        def leaf(types: set[str]) -> str:
            typed = {"type": sorted(types)}
            return self._leaf([typed, *flat]) or self._weaker([typed])

        if notation.quote is None:
            return [leaf(types)] if types else []
        words = [None] * ("null" in types) + [True, False] * ("boolean" in types)
        options = self._constants(words, notation)
        if "string" in types and self._shapes[leaf({"string"})] != Union():
            options.append(self._add(Text(string_terminal(flat), notation.quote)))
        numbers = types & {"integer", "number"}
        return [*options, leaf(numbers)] if numbers else options

    def _constants(self, values: list[Any], notation: Notation) -> list[str]:
        options = [self._rule([only(v)], notation) for v in values if isinstance(v, list | dict)]
        if strings := [lark(value) for value in values if isinstance(value, str)]:
            options.append(self._add(Text(" | ".join(strings), notation.quote or "")))
        words = [json.dumps(v) for v in values if not isinstance(v, str | list | dict)]
        words += [other for word, other in notation.words if word in words]
        return [*options, self._add(" | ".join(map(lark, words)))] if words else options

    def _leaf(self, parts: list[Keywords]) -> str | None:
        """A value that is left to llguidance, if it can compile it."""
        schema: Keywords = {"allOf": parts}
        if has_references := '"$ref"' in (key := json.dumps(parts)):
            schema["$defs"] = self._root["$defs"]
        if key not in self._rules:
            body = engine.json_rule(schema)
            self._characters += len(body)
            if self._characters > _MOST_CHARACTERS:
                raise TooComplex
            # Asking takes a millisecond, and a bare type always has a value.
            is_bare = all(part.keys() <= {"type"} for part in parts)
            reason = "" if is_bare else engine.refusal(schema)
            # It takes a whole schema for unsatisfiable if one definition is.
            if reason and (has_references or not engine.is_unsatisfiable(reason)):
                return None
            self._rules[key] = self._add(Union() if reason else body)
        return self._rules[key]

    def _weaker(self, parts: list[Keywords]) -> str:
        self.is_exact = False
        if not (rule := self._leaf(parts)):
            raise TooComplex
        return rule

    def _object(self, parts: list[Keywords], notation: Notation) -> str:
        required = dict.fromkeys(name for part in parts for name in part.get("required", ()))
        names = dict.fromkeys(name for p in parts for name in p.get("properties", ())) | required
        least = max(part.get("minProperties", 0) for part in parts)
        is_counted = least > max(len(required), 1) or any("maxProperties" in p for p in parts)
        patterned = [part for part in parts if part.get("patternProperties")]
        is_json = notation.inner is JSON
        other_key = None if names or not is_json else self._record_key(patterned)
        if is_counted or (patterned and not other_key):
            if is_json and (rule := self._leaf([{"type": "object"}, *parts])):
                return rule
            self.is_exact = False
        others = [self._other_value(part) for part in parts]
        declared = [part.get("properties", {}) for part in parts]
        values = {
            name: self._rule(
                [d.get(name, other) for d, other in zip(declared, others, strict=True)],
                notation.inner,
            )
            for name in names
        }
        may_be_empty = not (required or least)
        other_value = self._rule(others, notation.inner)
        return self._add(
            Object(values, set(required), other_key, other_value, may_be_empty, notation)
        )

    def _record_key(self, patterned: list[Keywords]) -> str | None:
        """The rule for an object's keys, if one pattern covers them all."""
        patterns = [pattern for part in patterned for pattern in part["patternProperties"]]
        if len(patterns) != 1 or patterned[0].get("additionalProperties") is not False:
            return None
        return self._leaf([{"type": "string", "pattern": patterns[0]}])

    def _other_value(self, part: Keywords) -> Node:
        rest = part.get("additionalProperties", True)
        if not part.get("patternProperties"):
            return rest
        union = {"anyOf": [*part["patternProperties"].values(), rest]}
        return self._unions.setdefault(id(part), union)

    def _array(self, parts: list[Keywords], notation: Notation) -> str:
        def item(at: int) -> str:
            lists = [[*part.get("prefixItems", ()), part.get("items", True)] for part in parts]
            return self._rule([each[min(at, len(each) - 1)] for each in lists], notation.inner)

        length = max(len(part.get("prefixItems", ())) for part in parts)
        least = max(part.get("minItems", 0) for part in parts)
        most = min((part["maxItems"] for part in parts if "maxItems" in part), default=None)
        prefix = [item(at) for at in range(length)]
        return self._add(Array(prefix, item(length), least, most, notation.comma))
