"""Masking secrets in what is stored of a turn: its entries, its events and its requests."""

from functools import cache
from typing import Any, TypeVar

from msgspec.structs import replace

from harness_protocol import ErrorInfo, Record, Secrets, TurnResult

R = TypeVar("R", bound=Record)

# The fields that hold free text or JSON. Masking an id or a status would only garble it.
_TEXTS = frozenset(
    "arguments command description diff header label message moved_to new_text old_text "  # noqa: SIM905
    "output params path paths provider_data question reason summary text title".split()
)
_RECORDS = frozenset(
    ("approval", "attempts", "call", "changes", "error", "options", "questions", "result", "steps")
)


def masked(record: R, secrets: Secrets) -> R:
    """The record with no secret in its texts, or in those of the records that it holds."""
    if secrets.is_empty:
        return record
    changes: dict[str, Any] = {}
    for name in _fields(type(record)):
        if not (value := getattr(record, name)):
            continue
        if isinstance(value, str):
            clean: Any = secrets.redact(value)
        elif name in _TEXTS:
            clean = secrets.redact_json(value)
        elif isinstance(value, Record):
            clean = masked(value, secrets)
        else:
            clean = tuple(masked(each, secrets) for each in value)
        if clean is not value:
            changes[name] = clean
    return replace(record, **changes) if changes else record


def with_errors_masked(result: TurnResult, secrets: Secrets) -> TurnResult:
    """The result with no secret in its errors, which may quote a key."""

    def clean(error: ErrorInfo | None) -> ErrorInfo | None:
        return error and replace(error, message=secrets.redact(error.message))

    attempts = tuple(replace(attempt, error=clean(attempt.error)) for attempt in result.attempts)
    return replace(result, error=clean(result.error), attempts=attempts)


@cache
def _fields(kind: type[Record]) -> tuple[str, ...]:
    return tuple(name for name in kind.__struct_fields__ if name in _TEXTS | _RECORDS)
