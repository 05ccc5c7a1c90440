"""The part of tracing that every turn needs. It costs nothing while tracing is off."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from harness_protocol import Secrets

if TYPE_CHECKING:
    from opentelemetry import trace

    from harness_host.telemetry._spans import TurnTrace


def start_trace(
    turn_id: str, session: str | None, agent: str | None, secrets: Secrets
) -> "tuple[Span, TurnTrace | None]":
    """Start a turn's span. The trace is None if nobody records the span."""
    # Importing OpenTelemetry is slow. Tracing can be on only if the program has already imported
    # it, or the environment names a provider.
    if "opentelemetry.trace" not in sys.modules and "OTEL_PYTHON_TRACER_PROVIDER" not in os.environ:
        return UNTRACED, None
    from harness_host.telemetry._spans import TurnTrace

    turn = TurnTrace(turn_id, session, agent, secrets)
    # A span that was sampled out is still made current, so that those under it are left out too.
    span = Span(turn.span) if turn.span.get_span_context().is_valid else UNTRACED
    return span, turn if turn.span.is_recording() else None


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
