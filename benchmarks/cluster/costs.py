"""What turns and sessions cost. Every workload is submitted, and runs in one worker."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime

import anyio
import psutil
from temporalio.client import Client
from temporalio.service import RPCError

from benchmarks.cluster import meter
from benchmarks.cluster.bench import CODEX, NO_OP, PARK_SECONDS, PATIENCE_SECONDS, Bench
from benchmarks.cluster.worker import ANSWER
from benchmarks.servers import SESSION_WORKFLOW
from harness_host import Session, Turn, events
from harness_host.testing import Gate, say, wait

Figures = dict[str, float]

PROMPT = "Please see to the matter that we spoke of. " * 5
SESSIONS, ROUNDS, AT_ONCE = 25, 4, 4
STREAMING, PARKED, THREADS = 100, 100, 50
WATCH_SECONDS = 5
UNLOAD_SECONDS = 1.5  # Codex's idle threads are unloaded by then, as they are between real turns.


async def measure(bench: Bench) -> dict[str, Figures]:
    """Memory comes first, since a process that has freed some would use that again."""
    bench.servers.model.script(default=say(ANSWER))
    await _talk(bench.new_session())
    worker_kib = meter.memory_kib([bench.worker.process])
    streaming = await _streaming(bench)
    threads = await _threads(bench)
    await _end_workflows(bench)
    await anyio.sleep(2 * UNLOAD_SECONDS)
    idle = await _rates(bench) | {"worker_kib": worker_kib}  # By now the servers have warmed up.
    return {
        "idle": idle,
        "streaming": streaming,
        "threads": threads,
        "no-op turn": await _turns(bench, NO_OP, idle),
        "codex turn": await _turns(bench, CODEX, idle),
        "parked": await _parked(bench),
    }


async def _rates(bench: Bench) -> Figures:
    """What is used in each second as things stand, and the connections that are open."""
    before = meter.read(bench)
    await anyio.sleep(WATCH_SECONDS)
    used, servers = meter.since(bench, before), bench.servers
    rates = {name: amount / used["seconds"] for name, amount in used.items() if name != "seconds"}
    for who, process in (("worker", bench.worker.process), ("submitter", psutil.Process())):
        rates[f"{who}_to_postgres"] = meter.connections(process, servers.postgres.port)
    rates["worker_to_temporal"] = meter.connections(bench.worker.process, servers.temporal.port)
    return rates


async def _streaming(bench: Bench) -> Figures:
    """Rates with many turns that stream and have no reader, and the memory that each one takes."""
    before = meter.memory_kib([bench.worker.process])
    turns = await _bring_to(events.TextDelta, "stream", STREAMING, bench.new_session)
    rates = await _rates(bench)
    rates["worker_kib"] = (meter.memory_kib([bench.worker.process]) - before) / STREAMING
    await _for_each(turns, Turn.interrupt, at_once=len(turns))
    return rates


async def _threads(bench: Bench) -> Figures:
    """The memory of a real Codex with one thread, and of each further one that waits on a model."""

    async def size_with(count: int) -> float:
        turns.extend(
            [await bench.new_session(CODEX).submit(PROMPT) for _ in range(len(turns), count)]
        )
        with anyio.fail_after(PATIENCE_SECONDS):
            await gate.reached(count)
        return meter.memory_kib(bench.worker.process.children(recursive=True))

    gate, turns = Gate(), []
    bench.servers.model.script(default=[wait(gate), say(ANSWER)])
    child, children = await size_with(1), await size_with(1 + THREADS)
    gate.open()
    await _for_each(turns, Turn.wait)
    return {"child_kib": child, "thread_kib": (children - child) / THREADS}


async def _turns(bench: Bench, model: str, idle: Figures) -> Figures:
    """What one short turn uses, beyond what an idle worker and idle servers do in its time."""
    sessions = [bench.new_session(model) for _ in range(SESSIONS)]
    stored, began = meter.stored_bytes(bench), datetime.now(UTC)
    before = meter.read(bench)
    for _ in range(ROUNDS):
        await _for_each(sessions, _talk)
        await anyio.sleep(UNLOAD_SECONDS if model == CODEX else 0)
    used = meter.since(bench, before)
    seconds = used.pop("seconds")
    total = Counter({name: amount - idle[name] * seconds for name, amount in used.items()})
    total.update(await meter.history(bench, began), stored_bytes=meter.stored_bytes(bench) - stored)
    return {name: amount / (SESSIONS * ROUNDS) for name, amount in total.items()}


async def _parked(bench: Bench) -> Figures:
    """Rates with many parked turns, beside the idle sessions of all the earlier workloads."""
    await _end_workflows(bench)
    await _bring_to(events.ApprovalRequested, "ask", PARKED, bench.new_session)
    await anyio.sleep(3 * PARK_SECONDS)
    return await _rates(bench)


async def _end_workflows(bench: Bench) -> None:
    """An idle workflow ends by itself after a minute, which would be billed to a later workload."""
    client = await Client.connect(bench.servers.temporal.address)
    query = f"WorkflowType = '{SESSION_WORKFLOW}' AND ExecutionStatus = 'Running'"
    for id in [workflow.id async for workflow in client.list_workflows(query)]:
        with suppress(RPCError):  # It has just ended.
            await client.get_workflow_handle(id).terminate()


async def _talk(session: Session) -> None:
    with anyio.fail_after(PATIENCE_SECONDS):
        await (await session.submit(PROMPT)).wait()


async def _bring_to(
    kind: type, prompt: str, count: int, new_session: Callable[[], Session]
) -> list[Turn]:
    """Submit a turn to each of some new sessions, and read each until it has an event of a kind."""

    async def bring(session: Session) -> None:
        turns.append(turn := await session.submit(prompt))
        with anyio.fail_after(PATIENCE_SECONDS):
            async for _, event in turn.events():
                if isinstance(event, kind):
                    return
        raise RuntimeError(f"the turn ended too soon: {turn.result}")

    turns: list[Turn] = []
    await _for_each([new_session() for _ in range(count)], bring)
    return turns


async def _for_each(items: Iterable, step: Callable[..., Awaitable], at_once=AT_ONCE) -> None:
    async def take_steps() -> None:
        for item in left:
            await step(item)

    left = iter(items)
    async with anyio.create_task_group() as group:
        for _ in range(at_once):
            group.start_soon(take_steps)
