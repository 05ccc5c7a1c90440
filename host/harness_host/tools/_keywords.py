"""jsonschema's validator, with our own check of the keywords that it reads as Python would.

Those are `multipleOf`, and all that depend on a pattern.
"""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators

from harness_host.tools._patterns import matches
from harness_protocol import plan

Schema = dict[str, Any]
Errors = Iterator[ValidationError]


class Reference(str):
    """The value of a `$ref`, which also holds the schema that it names."""

    target: Any


def make_validator(schema: Schema) -> Any:
    """A validator for a schema from `read_schema`, whose references become `Reference`s."""
    for part in plan.subschemas(schema):
        if "$ref" in part:
            part["$ref"] = reference = Reference(part["$ref"])
            reference.target = schema["$defs"][reference.rpartition("/")[2]]
    return _Validator(schema)


def _multiple_of(validator: Any, step: float, value: Any, schema: Schema) -> Errors:
    """In decimals, as JSON writes them. In binary, 19.99 is no multiple of 0.01."""

    def exactly(number: float) -> Fraction:
        return Fraction(repr(number) if isinstance(number, float) else number)

    if validator.is_type(value, "number") and exactly(value) % exactly(step):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _pattern(validator: Any, pattern: str, value: Any, schema: Schema) -> Errors:
    if isinstance(value, str) and not matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, members: Schema, value: Any, schema: Schema) -> Errors:
    for name in value if isinstance(value, dict) else ():
        for pattern, member in members.items():
            if matches(pattern, name):
                yield from validator.descend(value[name], member, path=name)


def _additional_properties(validator: Any, other: Any, value: Any, schema: Schema) -> Errors:
    if isinstance(value, dict):
        patterns = " or ".join(map(repr, schema.get("patternProperties", ())))
        hint = patterns and f"; a name may match {patterns}"
        yield from _check_others(validator, other, value, _listed(value, schema), hint)


def _unevaluated_properties(validator: Any, other: Any, value: Any, schema: Schema) -> Errors:
    if isinstance(value, dict):
        beside = {key: part for key, part in schema.items() if key != "unevaluatedProperties"}
        yield from _check_others(validator, other, value, _evaluated(validator, value, beside))


def _check_others(
    validator: Any, other: Any, value: dict[str, Any], known: set[str], hint: str = ""
) -> Errors:
    """Hold the members whose names are not `known` to the schema `other`."""
    names = [name for name in value if name not in known]
    if other is not False:
        for name in names:
            yield from validator.descend(value[name], other, path=name)
    elif names:
        listed = ", ".join(map(repr, names))
        yield ValidationError(f"Additional properties are not allowed ({listed}){hint}")


def _listed(value: dict[str, Any], schema: Schema) -> set[str]:
    """The names that `properties` or `patternProperties` has a schema for."""
    named, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
    return {name for name in value if name in named or any(matches(p, name) for p in patterns)}


def _evaluated(validator: Any, value: dict[str, Any], schema: Any) -> set[str]:
    """The names that a schema has a rule for, itself or in a part that applies to the value."""

    def holds(part: Any) -> bool:
        return next(validator.descend(value, part), None) is None

    if isinstance(schema, bool):
        return set()
    if schema.keys() & {"additionalProperties", "unevaluatedProperties"}:
        return set(value)
    parts = [
        *schema.get("allOf", ()),
        *filter(holds, (*schema.get("anyOf", ()), *schema.get("oneOf", ()))),
        *(part for name, part in schema.get("dependentSchemas", {}).items() if name in value),
    ]
    if "$ref" in schema:
        parts.append(schema["$ref"].target)
    if "if" in schema:
        branch = ("if", "then") if holds(schema["if"]) else ("else",)
        parts += (schema[keyword] for keyword in branch if keyword in schema)
    return _listed(value, schema).union(*(_evaluated(validator, value, part) for part in parts))


_Validator = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    {
        "multipleOf": _multiple_of,
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "unevaluatedProperties": _unevaluated_properties,
    },
)
