"""An MCP server's form as questions, and their answers as the form's content."""

import msgspec

from harness_codex._wire import Form, FormField, Json
from harness_protocol import Answers, Option, Question

_NUMBERS = {"integer": int, "number": float}


def form_questions(form: Form, *, header: str) -> list[Question]:
    return [
        Question(
            id=name,
            header=header if position == 0 else None,
            question=": ".join(filter(None, (field.title or name, field.description))),
            options=tuple(map(Option, _choices(field))),
            multi_select=field.type == "array",
        )
        for position, (name, field) in enumerate(form.properties.items())
    ]


def form_content(form: Form, answers: Answers) -> Json | None:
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


def _choices(field: FormField) -> Json:
    """The value behind each label."""
    if field.type == "boolean":
        return {"Yes": True, "No": False}
    field = field.items or field
    if titled := field.one_of or field.any_of:
        return {choice.title: choice.const for choice in titled}
    return dict(zip(field.enum_names or field.enum or (), field.enum or (), strict=False))


def _value(field: FormField, given: list[str]) -> object:
    if choices := _choices(field):
        values = [choices[label] for label in given]
        return values if field.type == "array" else values[0]
    return msgspec.convert(given[0], _NUMBERS.get(field.type, str), strict=False)
