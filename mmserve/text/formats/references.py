"""Follows the references of a JSON schema, for its grammar and for the parser of its calls."""

from typing import Any, NamedTuple

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT201909, specification_with

REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")


class Scope(NamedTuple):
    """What a reference is relative to."""

    draft: Any
    resolver: Any

    @classmethod
    def of(cls, root: dict[str, Any] | bool) -> "Scope":
        dialect = root.get("$schema") if isinstance(root, dict) else None
        # The default draft is the last whose `items` may be a list.
        draft = specification_with(str(dialect), default=DRAFT201909)
        # A registry with no `retrieve` fetches nothing.
        return cls(draft, Registry().with_resource("", draft.create_resource(root)).resolver())

    def enter(self, node: dict[str, Any]) -> "Scope":
        if not isinstance(node.get("$id", node.get("id")), str):
            return self
        inner = self.resolver.in_subresource(self.draft.create_resource(node))
        return self._replace(resolver=inner)

    def follow(self, reference: str) -> tuple[Any, "Scope"]:
        """The target, and its scope, which has been entered."""
        try:
            target = self.resolver.lookup(reference)
        except (Unresolvable, ValueError, AttributeError, TypeError):  # or it met a malformed part
            raise ValueError(f"the $ref {reference[:80]!r} is not found in the schema") from None
        return target.contents, self._replace(resolver=target.resolver)
