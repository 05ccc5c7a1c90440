"""The part of tracing that every turn needs. It costs nothing while tracing is off."""

import os
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from harness_protocol import Secrets

if TYPE_CHECKING:
    from opentelemetry import trace

    from harness_host.telemetry._spans import TurnTrace


def start_trace(
    turn_id: str,
    session: str | None,
    agent: str | None,
    secrets: Secrets,
    parent: Mapping[str, str] | None = None,
) -> "tuple[Span, TurnTrace | None]":
    """Start a turn's span. The trace is None if nobody records the span.

    `parent` is what `trace_submit` gave. Without one, the current span is the parent.
    """
    if not _is_on():
        return UNTRACED, None
    from harness_host.telemetry._spans import TurnTrace

    turn = TurnTrace(turn_id, session, agent, secrets, parent)
    # A span that was sampled out is still made current, so that those under it are left out too.
    span = Span(turn.span) if turn.span.get_span_context().is_valid else UNTRACED
    return span, turn if turn.span.is_recording() else None


def trace_submit(session: str) -> AbstractContextManager[dict[str, str]]:
    """A span around the storing of a turn. It gives the headers that lead a worker back to it."""
    if not _is_on():
        return nullcontext({})
    from harness_host.telemetry._spans import submit_span

    return submit_span(session)


def _is_on() -> bool:
    # Importing OpenTelemetry is slow. Tracing can be on only if the program has already imported
    # it, or the environment names a provider.
    return "opentelemetry.trace" in sys.modules or "OTEL_PYTHON_TRACER_PROVIDER" in os.environ


class Span:
    """An OpenTelemetry span under which the user's code runs, or nothing if tracing is off."""

    def __init__(self, inner: "trace.Span | None") -> None:
        self._inner = inner

    def current(self) -> AbstractContextManager[object]:
        """Make this the parent of the spans that the user's code starts."""
        if self._inner is None:
            return nullcontext()
        from opentelemetry import trace

        # Exceptions are not recorded, because their text can quote the conversation.
        return trace.use_span(self._inner, record_exception=False, set_status_on_exception=False)


UNTRACED = Span(None)
