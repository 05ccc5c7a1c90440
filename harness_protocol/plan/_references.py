"""Finding the schema that a reference names. Nothing is ever fetched."""

from collections import defaultdict
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

from harness_protocol.plan._drafts import UNDECLARED, draft_of, in_force
from harness_protocol.plan._keywords import HOLDS_LIST, HOLDS_NAMED, HOLDS_ONE, Schema

_HOLDS_UNNAMED = HOLDS_ONE | HOLDS_LIST | {"additionalItems", "extends", "type", "disallow"}
_HOLDS_NAMED = HOLDS_NAMED | {"definitions", "dependencies"}

DynamicScope = tuple[tuple[str, str], ...]
"""For each dynamic anchor, the URI of the outermost resource on the way here that defines it."""


class Place(NamedTuple):
    """The URI against which a schema's references are resolved, and the draft that it is in."""

    base: str
    draft: int


class References:
    """An index of the identifiers and anchors of one document."""

    def __init__(self, document: Any) -> None:
        self._places: dict[int, Place] = {}
        self._anchors: dict[tuple[str, str], Any] = {("", ""): document}
        self._dynamic: defaultdict[str, list[str]] = defaultdict(list)
        self._index(document, Place("", UNDECLARED))

    def place(self, schema: Schema, around: Place) -> Place:
        return self._places.get(id(schema), around)

    def enter(self, scope: DynamicScope, base: str) -> DynamicScope:
        """The scope inside a resource."""
        known = dict(scope)
        return (*scope, *((name, base) for name in self._dynamic[base] if name not in known))

    def resolve(self, reference: str, base: str, scope: DynamicScope) -> Any:
        """The schema that is referred to. `scope` is empty for a plain `$ref`.

        Raises `ValueError` if the document does not hold it.
        """
        uri, fragment = _split(base, reference)
        if fragment in self._dynamic[uri]:
            uri = dict(scope).get(fragment, uri)
        try:
            if (uri, "") not in self._anchors:
                self._add_metaschema(uri)
            if fragment.startswith("/"):
                return self._follow(self._anchors[uri, ""], fragment)
            return self._anchors[uri, fragment]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"it refers to {reference}; define it under $defs") from None

    def _follow(self, target: Any, pointer: str) -> Any:
        place = self._places[id(target)]
        for step in pointer.split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            target = target[int(step) if isinstance(target, list) and step.isdigit() else step]
            place = self.place(target, place)
        self._index(target, place)  # It may lie under an unknown keyword, such as `components`.
        return target

    def _add_metaschema(self, uri: str) -> None:
        """A tool that takes a schema may refer to a draft's own, of which jsonschema has a copy."""
        from jsonschema_specifications import REGISTRY  # type: ignore[import-untyped]

        self._index(REGISTRY.contents(uri), Place(uri, UNDECLARED))

    def _index(self, root: Any, around: Place) -> None:
        due = [(root, around)]
        while due:
            schema, place = due.pop()
            if isinstance(schema, list):
                due += ((item, place) for item in schema)
            elif isinstance(schema, dict) and id(schema) not in self._places:
                place = self._places[id(schema)] = self._register(schema, place)
                for keyword, value in schema.items():
                    if keyword in _HOLDS_UNNAMED:
                        due.append((value, place))
                    elif keyword in _HOLDS_NAMED and isinstance(value, dict):
                        due.append((list(value.values()), place))

    def _register(self, schema: Schema, around: Place) -> Place:
        base, draft = around.base, draft_of(schema, around.draft)
        keywords = in_force(schema, draft)
        if isinstance(identifier := keywords.get("id" if draft <= 4 else "$id"), str):
            base, anchor = _split(base, identifier)
            self._anchors.setdefault((base, ""), schema)
            self._anchors.setdefault((base, anchor), schema)
        for keyword in ("$anchor", "$dynamicAnchor"):
            if isinstance(name := keywords.get(keyword), str):
                self._anchors.setdefault((base, name), schema)
        if isinstance(name := keywords.get("$dynamicAnchor"), str):
            self._dynamic[base].append(name)
        if keywords.get("$recursiveAnchor") is True and self._anchors[base, ""] is schema:
            self._dynamic[base].append("")
        return Place(base, draft)


def _split(base: str, reference: str) -> tuple[str, str]:
    uri, _, fragment = reference.partition("#")
    return urljoin(base, uri), unquote(fragment)
