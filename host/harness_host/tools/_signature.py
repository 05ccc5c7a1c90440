"""A function's signature and docstring, read as a tool's schema."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import msgspec

from harness_host.tools._types import from_json, schema_of, to_json
from harness_protocol.hooks import TurnContext

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_BOUNDS = ("gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "pattern")


class Signature:
    """Raises `TypeError` or `NameError` for a function that a model could not call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = list(inspect.signature(function).parameters.values())
        self.is_method = bool(parameters) and parameters[0].name in ("self", "cls")
        self.description, notes = _read_docstring(inspect.getdoc(defining(function)) or "")
        self._context: list[str] = []
        fields: list[tuple[Any, ...]] = []
        for parameter in parameters[self.is_method :]:
            hint = _hint(function, parameter)
            if hint in (TurnContext, TurnContext | None):
                self._context.append(parameter.name)
            elif parameter.default is parameter.empty:
                fields.append((parameter.name, hint))
            else:
                fields.append((parameter.name, hint, msgspec.UNSET))
        self._arguments = msgspec.defstruct(
            "Arguments", fields, kw_only=True, forbid_unknown_fields=True
        )
        self.schema = schema_of(self._arguments)
        self.schema.setdefault("required", [])
        del self.schema["title"]
        for parameter in parameters:
            if (schema := self.schema["properties"].get(parameter.name)) is not None:
                _document(schema, parameter, notes)

    def check(self, arguments: dict[str, Any]) -> Any:
        """Raises a `ValueError` that names the argument."""
        return from_json(arguments, self._arguments)

    def keywords(self, arguments: dict[str, Any], turn: TurnContext | None) -> dict[str, Any]:
        """The model's arguments as Python values, and the context. Raises `ValueError`."""
        converted = from_json(arguments, self._arguments)
        keywords = dict.fromkeys(self._context, turn)
        for name in arguments:
            keywords[name] = getattr(converted, name)
        return keywords


def defining(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function whose name and docstring a `partial` hides."""
    return function.func if isinstance(function, partial) else function


def _hint(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    if parameter.kind not in _BY_NAME:
        raise TypeError(f"`{parameter}` cannot be passed by name; give each argument a parameter")
    if _is_pydantic_field(parameter.default):
        raise TypeError(
            f"write `{parameter.name}: Annotated[TYPE, Field(...)]`, not `= Field(...)`"
        )
    if parameter.annotation is parameter.empty:
        return Any
    # One at a time: the return annotation need not resolve.
    holder = type("Holder", (), {"__annotations__": {"hint": parameter.annotation}})
    scope = getattr(inspect.unwrap(defining(function)), "__globals__", {})
    hint = get_type_hints(holder, scope, include_extras=True)["hint"]
    for note in get_args(hint)[1:] if get_origin(hint) is Annotated else ():
        if isinstance(note, str):
            hint = Annotated[hint, msgspec.Meta(description=note)]
        elif _is_pydantic_field(note):
            bounds = {n: getattr(r, n) for r in note.metadata for n in _BOUNDS if hasattr(r, n)}
            hint = Annotated[hint, msgspec.Meta(description=note.description, **bounds)]
    return hint


def _is_pydantic_field(value: object) -> bool:
    return type(value).__name__ == "FieldInfo"  # Importing pydantic to ask would be slow.


def _read_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """The description, and that of each argument, in the Google, NumPy or Sphinx style."""
    import docstring_parser

    parsed = docstring_parser.parse(docstring)
    if not parsed.params:
        return docstring, {}
    notes = {p.arg_name: " ".join(p.description.split()) for p in parsed.params if p.description}
    return (parsed.description or "").strip(), notes


def _document(schema: dict[str, Any], parameter: inspect.Parameter, notes: dict[str, str]) -> None:
    if parameter.name in notes:
        schema.setdefault("description", notes[parameter.name])
    if parameter.default is not parameter.empty and parameter.default is not None:
        with suppress(TypeError):  # A sentinel object is no business of the model's.
            schema["default"] = msgspec.json.decode(to_json(parameter.default))
