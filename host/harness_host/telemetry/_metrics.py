"""The host's OpenTelemetry metrics. No attribute names a session or a turn, which have no bound."""

from contextlib import suppress
from functools import lru_cache
from typing import Protocol

import anyio
from opentelemetry import metrics as api

from harness_protocol import Tasks, TurnResult, __version__
from harness_protocol.errors import StorageError
from harness_protocol.transport._child import running_programs

_COUNT_SECONDS = 2
_WAIT_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)


class Inbox(Protocol):
    async def count_open(self) -> int: ...


class RequestStore(Protocol):
    """What the metrics need of a store."""

    @property
    def location(self) -> str: ...
    @property
    def inbox(self) -> Inbox: ...


class Metrics:
    """The instruments of one provider, which all the hosts of a process share."""

    def __init__(self, provider: api.MeterProvider) -> None:
        meter = provider.get_meter("harness_host", __version__)
        self._open_requests: dict[RequestStore, int | None] = {}
        self._programs: set[str] = set()
        self._turns = meter.create_counter("harness_host.turns", "{turn}", "Turns that have ended")
        self._queue_wait = meter.create_histogram(
            "harness_host.turn.queue_wait",
            "s",
            "The time from asking for a turn until it starts",
            explicit_bucket_boundaries_advisory=_WAIT_BUCKETS,
        )
        meter.create_observable_gauge(
            "harness_host.requests.open",
            [self._observe_requests],
            "{request}",
            "The store's approvals and questions that wait for a person",
        )
        meter.create_observable_up_down_counter(
            "harness_host.children",
            [self._observe_children],
            "{process}",
            "The programs that this process is running",
        )

    def count_turn(self, result: TurnResult) -> None:
        attributes: dict[str, str | None] = {
            "harness_host.turn.status": result.status,
            "error.type": result.error.kind if result.error else None,
            "harness_host.model": result.model,
            "harness_host.runtime": result.runtime,
        }
        self._turns.add(1, {name: value for name, value in attributes.items() if value})

    def record_queue_wait(self, seconds: float, *, is_submitted: bool) -> None:
        # The machine that submitted the turn may have a clock that is ahead of ours.
        self._queue_wait.record(max(seconds, 0), {"harness_host.turn.submitted": is_submitted})

    def watch_requests(self, store: RequestStore, tasks: Tasks) -> None:
        if store not in self._open_requests:
            self._open_requests[store] = None
            tasks.spawn(self._count_requests, store)

    async def _count_requests(self, store: RequestStore) -> None:
        """A parked turn has no process, so only the store can tell. An exporter cannot await it."""
        try:
            with suppress(RuntimeError):  # The store has closed.
                while True:
                    try:
                        self._open_requests[store] = await store.inbox.count_open()
                    except StorageError:
                        self._open_requests[store] = None
                    await anyio.sleep(_COUNT_SECONDS)
        finally:
            del self._open_requests[store]

    def _observe_requests(self, _: api.CallbackOptions) -> list[api.Observation]:
        counts = {s.location: n for s, n in self._open_requests.copy().items() if n is not None}
        return [api.Observation(n, {"harness_host.store": where}) for where, n in counts.items()]

    def _observe_children(self, _: api.CallbackOptions) -> list[api.Observation]:
        running = running_programs()
        self._programs |= (
            running.keys()
        )  # Without a 0, a backend would keep showing the last value.
        return [
            api.Observation(running[name], {"process.executable.name": name})
            for name in self._programs
        ]


def metrics() -> Metrics:
    return _metrics_of(api.get_meter_provider())


_metrics_of = lru_cache(maxsize=1)(Metrics)
