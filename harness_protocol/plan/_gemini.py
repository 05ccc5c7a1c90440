"""Tool schemas in the subset of OpenAPI that Gemini takes."""

from harness_protocol.plan._keywords import (
    ASSERTIONS,
    Schema,
    annotations_of,
    as_text,
    describe,
    literals_of,
    move_to_description,
    subschemas,
    types_of,
)
from harness_protocol.plan._merging import any_of, outline, unite_objects
from harness_protocol.plan._simplify import Simplifier, drop_keywords, infer_type

_TAKES = frozenset("type title description default enum items properties required".split())  # noqa: SIM905
_NUMBERS = ("integer", "number")


def for_gemini(root: Schema, *, describes: bool) -> tuple[Schema, set[str]]:
    """The schema with no references and no unions, and notes on what it lost.

    If it `describes`, the descriptions tell the model what was lost.
    """
    for part in subschemas(root):
        first = part.get("prefixItems", ())
        if any(item != first[0] for item in first):  # Any one type would rule out the others.
            part["items"] = {}
            part.pop("maxItems", None)
    simplifier = Simplifier(root, inline=True)
    schema, notes = simplifier.simplify(), simplifier.notes
    for part in subschemas(schema):
        forms = _forms(part)
        while "anyOf" in part:
            part |= _one_variant(part.pop("anyOf"), notes) | part
        if describes and forms:
            describe(
                part, f"Each of these forms is accepted, whatever its type: {'; '.join(forms)}"
            )
        if not (literals := literals_of(part)) or len(literals) > 1:
            infer_type(part)
        _keep_text_literals(part)
        if types := types_of(part):
            widest = ["number"] if set(_NUMBERS) <= set(types) else []
            part["type"] = next((name for name in [*widest, *types] if name != "null"), "string")
        lost = (part.keys() - _TAKES) & (ASSERTIONS | {"format"})
        notes.update(f"Gemini does not take {keyword}" for keyword in lost)
        if describes:
            _describe_losses(part)
        for keyword in part.keys() - _TAKES:
            del part[keyword]
        if part.get("type") != "array":
            part.pop("items", None)
        if part.get("type") != "object":
            part.pop("properties", None)
        if "required" in part:
            part["required"] = [n for n in part["required"] if n in part.get("properties", ())]
    return schema, notes


def _describe_losses(schema: Schema) -> None:
    drop_keywords(schema, lambda keyword, _: keyword in _TAKES)
    if schema.get("additionalProperties"):
        move_to_description(schema, ["additionalProperties"])
    if not schema.get("properties", {}).keys() >= set(required := schema.get("required", ())):
        describe(schema, f"It must have the members {as_text(required)}")


def _forms(schema: Schema) -> list[str]:
    """The variants of a union or of a list of types, as text. Empty if one type shows them all."""
    variants = schema.get("anyOf") or [{"type": name} for name in types_of(schema)]
    if schema.get("default", ...) is None:  # Leaving the member out says the same as a null.
        variants = [variant for variant in variants if variant.get("type") != "null"]
    if len({as_text(_without_literals(variant)) for variant in variants}) < 2:
        return []
    kinds = [variant.get("type") for variant in variants if variant.get("type") != "null"]
    is_object = kinds[:1] == ["object"]  # Then the members of all objects are shown too.
    return [outline(v) if is_object and v.get("properties") else as_text(v) for v in variants]


def _without_literals(schema: Schema) -> Schema:
    return {key: value for key, value in schema.items() if key not in ("const", "enum")}


def _one_variant(variants: list[Schema], notes: set[str]) -> Schema:
    """The first variant of a union, widened by the others of its type."""
    if not (variants := [variant for variant in variants if variant.get("type") != "null"]):
        return {}
    for variant in variants:
        infer_type(variant)
    first = variants[0]
    kinds = _NUMBERS if first.get("type") in _NUMBERS else (first.get("type"),)
    alike = [variant for variant in variants if variant.get("type") in kinds]
    if len(alike) < len(variants):
        notes.add("Gemini takes only the first type of a union")
    if len(alike) == 1:
        return first
    if first.get("type") == "object":
        return annotations_of(first) | unite_objects(alike)
    widened = {
        key: value for key, value in first.items() if all(v.get(key) == value for v in alike)
    }
    if kinds == _NUMBERS:
        widened.setdefault("type", "number")
    if first.get("type") == "array":
        widened["items"] = any_of([variant["items"] for variant in alike])
    if all(map(literals_of, alike)):
        widened["enum"] = [value for variant in alike for value in literals_of(variant)]
    return widened


def _keep_text_literals(schema: Schema) -> None:
    """Gemini's `enum` holds only strings, and no empty one."""
    literals = [value for value in literals_of(schema) if value is not None]
    if literals and all(isinstance(value, str) and value for value in literals):
        schema.pop("const", None)
        schema["enum"] = list(dict.fromkeys(literals))
        if "type" in schema:
            schema["type"] = "string"
    else:
        infer_type(schema)
        move_to_description(schema, [key for key in ("enum", "const") if key in schema])
