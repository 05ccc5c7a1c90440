"""The check of Temporal."""

from harness_host._api.host import Host
from harness_host.doctor._finding import Finding
from harness_host.doctor._wording import counted
from harness_protocol.errors import HostError

_START = "start one with `harness-host worker` or `host.work()`"


async def check_engine(host: Host, *, has_store: bool) -> list[Finding]:
    if (settings := host.config.temporal) is None:
        return []
    server, queue = f"Temporal at {settings.address}", f"task queue {settings.task_queue}"
    if not has_store:  # Our names in Temporal are made from the store's identity.
        return [Finding("engine", server, "note", "not checked, since that needs the store")]
    try:
        engine = host._open_engine()
        assert engine is not None
        status = await engine.status()
    except HostError as error:
        return [Finding("engine", server, "error", error.message.removeprefix(f"{server} "))]
    findings = [Finding("engine", server, "ok", f"reachable, with namespace {status.namespace}")]
    if status.pollers:
        workers = counted(status.pollers, "worker")
        findings.append(Finding("engine", queue, "ok", f"polled lately by {workers}"))
    else:
        findings.append(Finding("engine", queue, "warning", f"no worker polls it; {_START}"))
    schedule = f"schedule {status.schedule_id}"
    risk = "so a turn whose signal got lost is not picked up"
    if status.schedule == "running":
        findings.append(
            Finding("engine", schedule, "ok", "it picks up turns whose signal got lost")
        )
    elif status.schedule == "paused":
        remedy = f"run `temporal schedule toggle --unpause --schedule-id {status.schedule_id}`"
        findings.append(Finding("engine", schedule, "warning", f"it is paused, {risk}; {remedy}"))
    elif status.pollers:
        remedy = "restart a worker, which makes it"
        findings.append(Finding("engine", schedule, "warning", f"it is missing, {risk}; {remedy}"))
    return findings
