"""An elicitation form, as MCP and ACP define it: its questions, and the answers as its content."""

from typing import Any

import msgspec

from harness_protocol._data.content import Answers, Option, Question
from harness_protocol._data.record import Record

__all__ = ["Form", "form_content", "form_questions"]

_NUMBERS = {"integer": int, "number": float}


class _Choice(Record, frozen=True):
    const: str
    title: str
    description: str | None = None


class _Field(Record, frozen=True):
    """One property of a form: a primitive, or one or several of some choices."""

    type: str = "string"
    title: str | None = None
    description: str | None = None
    enum: list[str] | None = None
    enum_names: list[str] | None = None
    one_of: list[_Choice] | None = None
    any_of: list[_Choice] | None = None
    items: "_Field | None" = None
    default: Any = None
    meta: dict[str, Any] | None = msgspec.field(default=None, name="_meta")


class Form(Record, frozen=True):
    """The `requestedSchema` of an elicitation."""

    properties: dict[str, _Field] = {}
    required: list[str] | None = None


def form_questions(form: Form, *, header: str) -> list[Question]:
    """One question for each field, with the field's name as its id."""
    return [
        Question(
            id=name,
            header=header if position == 0 else None,
            question=": ".join(filter(None, (field.title or name, field.description))),
            options=tuple(_choices(field)),
            multi_select=field.type == "array",
        )
        for position, (name, field) in enumerate(form.properties.items())
    ]


def form_content(form: Form, answers: Answers) -> dict[str, Any] | None:
    """None if the person gave nothing, a value of the wrong type, or not all that is required."""
    content = {}
    for name, field in form.properties.items():
        if given := answers.get(name):
            try:
                content[name] = _value(field, given)
            except (KeyError, msgspec.ValidationError):
                return None
    if not content:
        return None
    defaults = {name: f.default for name, f in form.properties.items() if f.default is not None}
    content = defaults | content
    return content if content.keys() >= set(form.required or ()) else None


def _choices(field: _Field) -> dict[Option, object]:
    """The value behind each option."""
    if field.type == "boolean":
        return {Option("Yes"): True, Option("No"): False}
    field = field.items or field
    if titled := field.one_of or field.any_of:
        return {Option(choice.title, choice.description): choice.const for choice in titled}
    values = field.enum or ()
    return dict(zip(map(Option, field.enum_names or values), values, strict=False))


def _value(field: _Field, given: list[str]) -> object:
    if choices := {option.label: value for option, value in _choices(field).items()}:
        values = [choices[label] for label in given]
        return values if field.type == "array" else values[0]
    return msgspec.convert(given[0], _NUMBERS.get(field.type, str), strict=False)
