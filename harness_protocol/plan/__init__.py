"""The rules behind a runtime plan: schemas and history, as each provider wants them.

The host applies them to every attempt. They are public for harnesses that call a model themselves.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from harness_protocol.plan._plan import build_plan, repair_policy, schema_dialect
from harness_protocol.plan._repair import repair_history

if TYPE_CHECKING:
    from harness_protocol.plan._keywords import subschemas
    from harness_protocol.plan._outputs import output_format
    from harness_protocol.plan._reader import read_schema
    from harness_protocol.plan._schemas import fill_items as fill_items
    from harness_protocol.plan._schemas import normalize_schema
    from harness_protocol.plan._simplify import simplify_schema
    from harness_protocol.plan._strict import is_strict

__all__ = [
    "build_plan",
    "is_strict",
    "normalize_schema",
    "output_format",
    "read_schema",
    "repair_history",
    "repair_policy",
    "schema_dialect",
    "simplify_schema",
    "subschemas",
]

# A turn with no tools and no output schema needs none of these.
_HOMES = {
    "fill_items": "_schemas",
    "is_strict": "_strict",
    "normalize_schema": "_schemas",
    "output_format": "_outputs",
    "read_schema": "_reader",
    "simplify_schema": "_simplify",
    "subschemas": "_keywords",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value
