"""The rules behind a runtime plan: schemas and history, as each provider wants them.

The host applies them to every attempt. They are public for harnesses that call a model themselves.
"""

from typing import TYPE_CHECKING

from harness_protocol._kit.exports import lazy_exports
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

if not TYPE_CHECKING:
    # A turn with no tools and no output schema needs none of these.
    __getattr__ = lazy_exports(
        __name__,
        {
            "_keywords": ["subschemas"],
            "_outputs": ["output_format"],
            "_reader": ["read_schema"],
            "_schemas": ["fill_items", "normalize_schema"],
            "_simplify": ["simplify_schema"],
            "_strict": ["is_strict"],
        },
    )
