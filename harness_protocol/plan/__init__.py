"""The rules behind a runtime plan: tool schemas and history, as each provider wants them.

The host applies them to every attempt. They are public for harnesses that call a model themselves.
"""

from harness_protocol.plan._plan import build_plan, repair_policy, schema_dialect
from harness_protocol.plan._repair import repair_history
from harness_protocol.plan._schemas import fill_items as fill_items
from harness_protocol.plan._schemas import is_strict, normalize_schema

__all__ = [
    "build_plan",
    "is_strict",
    "normalize_schema",
    "repair_history",
    "repair_policy",
    "schema_dialect",
]
