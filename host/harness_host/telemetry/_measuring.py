"""The part of metrics that every turn needs. It costs nothing while metrics are off."""

import os
import sys
from contextvars import Context
from typing import TYPE_CHECKING

from harness_protocol import Tasks, TurnResult

if TYPE_CHECKING:
    from harness_host.telemetry._metrics import RequestStore


def count_turn(result: TurnResult) -> None:
    """Count a turn that has ended. Only the process that ended it may do so."""
    if _is_on():
        from harness_host.telemetry._metrics import metrics

        metrics().count_turn(result)


def record_queue_wait(seconds: float, *, is_submitted: bool) -> None:
    if _is_on():
        from harness_host.telemetry._metrics import metrics

        metrics().record_queue_wait(seconds, is_submitted=is_submitted)


def watch_requests(store: "RequestStore", tasks: Tasks) -> None:
    """Report the store's open requests for as long as `tasks` last. A repeat does nothing."""
    if _is_on():
        from harness_host.telemetry._metrics import metrics

        Context().run(metrics().watch_requests, store, tasks)


def _is_on() -> bool:
    # Importing OpenTelemetry is slow, and its API alone, which other libraries import, records
    # nothing.
    return "opentelemetry.sdk.metrics" in sys.modules or "OTEL_PYTHON_METER_PROVIDER" in os.environ
