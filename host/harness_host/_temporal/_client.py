"""A connection to Temporal, and the calls that we make on it."""

import asyncio
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Literal

from temporalio import client as sdk
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.failure.v1 import Failure
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, DescribeTaskQueueRequest
from temporalio.converter import DataConverter, DefaultFailureConverter, PayloadConverter
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.service import KeepAliveConfig, RPCError, RPCStatusCode, TLSConfig

from harness_host._temporal._messages import Start, Wake
from harness_host._temporal._names import Names, control_queue
from harness_host._temporal._workflows import SessionWorkflow, SweepWorkflow
from harness_host.config import TemporalSettings, Tls
from harness_protocol import Secrets
from harness_protocol.errors import ConfigError, StorageError

PATIENCE_SECONDS = 5
SWEEP_SECONDS = 5
_RETRY_SECONDS = 0.25
# A frozen worker's open polls are still given tasks, which are lost until this time is up.
_WORKFLOW_TASK_TIMEOUT = timedelta(seconds=2)
_REFUSALS = (RPCStatusCode.UNAUTHENTICATED, RPCStatusCode.PERMISSION_DENIED)


class Connection:
    """Each call raises `StorageError` if it fails, or takes more than `PATIENCE_SECONDS`."""

    def __init__(self, client: sdk.Client, settings: TemporalSettings, names: Names, start: Start):
        self.client, self.names = client, names
        self._settings, self._start = settings, start

    @staticmethod
    async def open(settings: TemporalSettings, names: Names, start: Start, id: str) -> "Connection":
        """Connect as `id`, and check the namespace. A server that is starting is waited for."""
        tls, failures = _tls(settings.tls), list[Exception]()
        async with _reporting(settings, failures):
            while True:
                try:
                    return Connection(await _connect(settings, tls, id), settings, names, start)
                except (RPCError, RuntimeError) as error:
                    if _status(error) in (RPCStatusCode.NOT_FOUND, *_REFUSALS):
                        raise
                    failures.append(error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def again(self) -> "Connection":
        """Another connection like this one."""
        return await self.open(self._settings, self.names, self._start, self.client.identity)

    async def signal(self, session: str, wake: Wake) -> None:
        """Signal a session's workflow, which starts if it is not running."""
        async with _reporting(self._settings):
            await self.client.start_workflow(
                SessionWorkflow.run,
                self._start,
                id=self.names.workflow(session),
                task_queue=self.names.task_queue,
                task_timeout=_WORKFLOW_TASK_TIMEOUT,
                start_signal="wake",
                start_signal_args=[wake],
                rpc_timeout=timedelta(seconds=PATIENCE_SECONDS),
            )

    async def create_schedule(self) -> None:
        """Make the store's schedule of sweeps, unless it is there.

        No sweep starts while the last is open, so with no worker there is just one, which waits.
        """
        sweep = sdk.ScheduleActionStartWorkflow(
            SweepWorkflow.run,
            self._start,
            id=self.names.schedule,
            task_queue=self.names.task_queue,
            task_timeout=_WORKFLOW_TASK_TIMEOUT,
        )
        schedule = sdk.Schedule(
            sweep,
            sdk.ScheduleSpec(
                intervals=[sdk.ScheduleIntervalSpec(timedelta(seconds=SWEEP_SECONDS))]
            ),
            sdk.SchedulePolicy(sdk.ScheduleOverlapPolicy.SKIP, timedelta(seconds=10)),
        )
        async with _reporting(self._settings):
            with suppress(sdk.ScheduleAlreadyRunningError):
                await self.client.create_schedule(self.names.schedule, schedule)

    async def count_pollers(self) -> int:
        """How many of the store's workers the server has seen in the last few minutes."""
        request = DescribeTaskQueueRequest(
            namespace=self._settings.namespace,
            task_queue=TaskQueue(name=control_queue(self.names.queues)),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY,
        )
        async with _reporting(self._settings):
            return len((await self.client.workflow_service.describe_task_queue(request)).pollers)

    async def schedule_state(self) -> Literal["running", "paused", "missing"]:
        async with _reporting(self._settings):
            try:
                found = await self.client.get_schedule_handle(self.names.schedule).describe()
            except RPCError as error:
                if error.status is RPCStatusCode.NOT_FOUND:
                    return "missing"
                raise
        return "paused" if found.schedule.state.paused else "running"


class _BareFailures(DefaultFailureConverter):
    """Keeps only a failure's type, since a message or a stack trace can hold paths and text."""

    def to_failure(self, exception: BaseException, _: PayloadConverter, failure: Failure) -> None:
        super().to_failure(exception, _, failure)
        failure.message, failure.stack_trace = type(exception).__name__, ""
        failure.ClearField("cause")


async def _connect(settings: TemporalSettings, tls: TLSConfig | bool | None, id: str) -> sdk.Client:
    client = await sdk.Client.connect(
        settings.address,
        namespace=settings.namespace,
        api_key=settings.api_key or None,
        tls=tls,
        identity=id,  # The default has the machine's name.
        data_converter=replace(DataConverter.default, failure_converter_class=_BareFailures),
        # A connection that has gone silent holds our polls. Servers refuse more frequent pings.
        keep_alive_config=KeepAliveConfig(interval_millis=15_000, timeout_millis=5_000),
        runtime=_runtime(os.getpid()),
    )
    request = DescribeNamespaceRequest(namespace=settings.namespace)
    await client.workflow_service.describe_namespace(request)
    return client


@cache
def _runtime(pid: int) -> Runtime:
    """The SDK's native threads, which a fork does not inherit. Their log would bypass Python's."""
    return Runtime(telemetry=TelemetryConfig(logging=None), worker_heartbeat_interval=None)


def _tls(tls: Tls | bool | None) -> TLSConfig | bool | None:
    if not isinstance(tls, Tls):
        return tls  # With None, the SDK turns TLS on if there is an API key.
    return TLSConfig(
        server_root_ca_cert=_read_pem(tls.ca_file, "caFile"),
        client_cert=_read_pem(tls.cert_file, "certFile"),
        client_private_key=_read_pem(tls.key_file, "keyFile"),
        domain=tls.server_name,
    )


def _read_pem(path: str | None, key: str) -> bytes | None:
    if not path:
        return None
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise ConfigError(f"engine.temporal.tls.{key}: {path}: {error.strerror}") from None
    if b"-----BEGIN " not in data:
        raise ConfigError(f"engine.temporal.tls.{key}: {path} is not a PEM file")
    return data


@asynccontextmanager
async def _reporting(
    settings: TemporalSettings, failures: list[Exception] | None = None
) -> AsyncIterator[None]:
    """Limit a call's time, and name the server in its error. `failures` are its earlier tries'."""
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            yield
    except (RPCError, RuntimeError, ValueError, TimeoutError) as error:
        secrets = Secrets()
        secrets.add(settings.api_key)
        cause = failures[-1] if failures and isinstance(error, TimeoutError) else error
        problem = secrets.redact(_describe(cause, settings))
        raise StorageError(f"Temporal at {settings.address} {problem}") from None


def _describe(error: Exception, settings: TemporalSettings) -> str:
    if isinstance(error, TimeoutError):
        return f"did not answer within {PATIENCE_SECONDS} s"
    if _status(error) is RPCStatusCode.NOT_FOUND:
        return f"has no namespace {settings.namespace!r}; create it, or name another"
    if _status(error) in _REFUSALS:
        return f"refused us; check engine.temporal.apiKey and the namespace: {error}"
    return f"cannot be reached: {_cause_and_remedy(str(error))}"


def _cause_and_remedy(text: str) -> str:
    """The SDK describes a failure to connect as nested Rust values, with the cause innermost."""
    if "InvalidContentType" in text:
        return (
            "it does not speak TLS, which engine.temporal.apiKey also turns on; "
            "set engine.temporal.tls to false"
        )
    if found := re.search(r"InvalidCertificate\((.*)", text):
        why = " ".join(re.sub(r'[{}()"\\]', " ", found[1]).split())
        return f"its certificate is refused ({why}); check engine.temporal.tls"
    *_, cause = text, *re.findall(r'(?:message|error): "([^"]+)"', text)
    return f"{cause}; check that it is running there, and engine.temporal's address and tls"


def _status(error: Exception) -> RPCStatusCode | None:
    return error.status if isinstance(error, RPCError) else None
