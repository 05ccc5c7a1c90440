"""A function's signature, read as a tool's schema."""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import NoneType, UnionType
from typing import Annotated, Any, Optional, Union, get_args, get_origin, get_type_hints

import msgspec

from harness_host.tools._types import PydanticValue, convertible, from_json, schema_of, to_json
from harness_protocol.hooks import TurnContext

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)

_PARAMETERS = re.compile(
    r"""
      ^(?:Args|Arguments|Parameters|Params):[ ]*\n (?:[ ].*\n|\n)*
    | ^(?:Other[ ])?(?:Args|Arguments|Parameters|Params)\n-+\n (?:(?!.+\n-{3}).*\n)*
    | ^[:@](?:param|parameter|arg|argument|key|keyword|type)[ ].*\n (?:[ ].*\n)*
    """,
    re.MULTILINE | re.VERBOSE,
)


class Signature:
    """A function's parameters and docstring, read as a tool's schema and description.

    It also converts a model's arguments for the function. Making it raises `TypeError` or
    `NameError` for a function that a model could not call.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        # What a partial has bound is the caller's: the model may neither see nor replace it.
        bound = function.keywords if isinstance(function, partial) else {}
        parameters = [
            p for n, p in inspect.signature(function).parameters.items() if n not in bound
        ]
        self.is_method = _takes_self(function, parameters)
        self.description, notes = _read_docstring(inspect.getdoc(defining(function)) or "")
        self._context: list[str] = []
        scope = _scope(function)
        fields: list[tuple[Any, ...]] = []
        for parameter in parameters[self.is_method :]:
            hint = _hint(parameter, scope)
            layers = _layers(hint)
            if TurnContext in layers:
                self._context.append(parameter.name)
                continue
            if texts := [layer for layer in layers if isinstance(layer, str)]:
                notes[parameter.name] = texts[0]
            default = () if parameter.default is parameter.empty else (msgspec.UNSET,)
            fields.append((parameter.name, convertible(hint), *default))
        self._arguments = msgspec.defstruct(
            "Arguments", fields, kw_only=True, forbid_unknown_fields=True
        )
        self.schema = schema_of(self._arguments)
        self.schema.setdefault("required", [])
        del self.schema["title"]
        for parameter in parameters:
            if (schema := self.schema["properties"].get(parameter.name)) is not None:
                _document(schema, parameter, notes)

    def check(self, arguments: dict[str, Any]) -> None:
        """Validate a model's arguments, or raise a `ValueError` that names the bad one."""
        from_json(arguments, self._arguments)

    def keywords(self, arguments: dict[str, Any], turn: TurnContext | None) -> dict[str, Any]:
        """The model's arguments as Python values, and the context. Raises `ValueError`."""
        converted = from_json(arguments, self._arguments)
        keywords: dict[str, Any] = dict.fromkeys(self._context, turn)
        for name in arguments:
            value = getattr(converted, name)
            keywords[name] = value.value if isinstance(value, PydanticValue) else value
        return keywords


def defining(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function whose name and docstring a `partial` hides."""
    return function.func if isinstance(function, partial) else function


def _takes_self(function: Callable[..., Any], parameters: list[inspect.Parameter]) -> bool:
    if not (inspect.isfunction(function) and parameters):
        return False
    owner = function.__qualname__.rpartition(".")[0]
    return parameters[0].name in ("self", "cls") and bool(owner) and not owner.endswith("<locals>")


def _scope(function: Callable[..., Any]) -> dict[str, Any]:
    """The names that a quoted annotation may use, with those of the blocks around the `def`."""
    function = inspect.unwrap(defining(function))
    if not inspect.isroutine(function):
        function = type(function).__call__
    code, frame = getattr(function, "__code__", None), inspect.currentframe()
    names: dict[str, Any] = {}
    while frame := frame and frame.f_back:
        if code and any(constant is code for constant in frame.f_code.co_consts):
            code, names = frame.f_code, {**frame.f_locals, **names}
    return {**getattr(function, "__globals__", {}), **names}


def _hint(parameter: inspect.Parameter, scope: dict[str, Any]) -> Any:
    if parameter.kind not in _BY_NAME:
        raise TypeError(f"`{parameter}` cannot be passed by name; give each argument a parameter")
    if type(parameter.default).__name__ == "FieldInfo":  # Importing pydantic to ask would be slow.
        raise TypeError(
            f"write `{parameter.name}: Annotated[TYPE, Field(...)]`, not `= Field(...)`"
        )
    if parameter.annotation is parameter.empty:
        return Any
    # Resolve each annotation on its own, so that an unresolvable return annotation does no harm.
    holder = type("Holder", (), {"__annotations__": {"hint": parameter.annotation}})
    hint = get_type_hints(holder, scope, include_extras=True)["hint"]
    if parameter.default is None and not any(layer in (Any, NoneType) for layer in _layers(hint)):
        return Optional[hint]  # noqa: UP045
    return hint


def _layers(hint: Any) -> list[Any]:
    """A hint's alternatives and annotations."""
    if get_origin(hint) in (Annotated, Union, UnionType):
        return [layer for inner in get_args(hint) for layer in _layers(inner)]
    return [hint]


def _document(schema: dict[str, Any], parameter: inspect.Parameter, notes: dict[str, str]) -> None:
    if parameter.name in notes:
        schema.setdefault("description", notes[parameter.name])
    if parameter.default is not parameter.empty:
        with suppress(TypeError):  # A default with no JSON form, such as a sentinel, is left out.
            if (default := msgspec.json.decode(to_json(parameter.default))) is not None:
                schema["default"] = default


def _read_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """Split a docstring into the tool's description and the description of each parameter."""
    import docstring_parser

    notes = {
        name.strip(): " ".join(parameter.description.split())
        for parameter in docstring_parser.parse(docstring).params
        for name in parameter.arg_name.split(",")
        if parameter.description
    }
    return _PARAMETERS.sub("", f"{docstring}\n").strip() if notes else docstring, notes
