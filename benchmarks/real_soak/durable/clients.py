"""A process that runs no turn. It carries out its orders side by side, until its stdin ends."""

import random
import re
import sys
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

import anyio
import msgspec

from benchmarks.real_soak import marks
from benchmarks.real_soak.acts import read_transcript
from benchmarks.real_soak.durable import records
from benchmarks.real_soak.durable.plan import Job
from benchmarks.real_soak.words import word
from benchmarks.real_soak.worker import report
from harness_host import Host, HostError, events
from harness_protocol import run_in_thread

T = TypeVar("T")
Log = AsyncIterator[tuple[int, events.AnyEvent]]

RESTLESS = "restless-reader"
RETRY_SECONDS = 0.5
# With a long backlog at once, the restless reader would leave each host before its first event.
LOGS_AT_ONCE = 40
MOMENTS = {
    "text": events.TextDelta,
    "tool": events.ToolStarted,
    "approval": events.ApprovalRequested,
}


async def insist(call: Callable[[], Awaitable[T]]) -> T:
    """Make a call again while the store fails it. The checks look for each failure's cause."""
    while True:
        try:
            return await call()
        except HostError as error:
            if error.kind != "storage":
                raise
            report(records.LockedOut(error.message))
        await anyio.sleep(RETRY_SECONDS)


async def next_of(log: Log, kind: type[T]) -> T | None:
    """The log's next event of a kind, or None if the turn ends first."""
    while pair := await insist(lambda: anext(log, None)):
        if isinstance(pair[1], kind):
            return pair[1]
    return None


class RestlessReader:
    """Reads logs from cursors. It often drops a log, and every few seconds its whole host."""

    def __init__(self, setup: records.Setup) -> None:
        self._setup, self._chance = setup, random.Random(setup.seed)
        self._cursors: dict[tuple[str, str], int] = {}
        self._has_orders = True

    async def obey(self, order: records.AnyOrder) -> None:
        self._cursors[order.job.id, order.turn_id] = 0

    async def run(self) -> None:
        async with anyio.create_task_group() as group:
            group.start_soon(self._take_orders)
            while self._has_orders or self._cursors:
                await self._connect_for(self._chance.uniform(0.1, 3))

    async def _take_orders(self) -> None:
        await take_orders(self.obey)
        self._has_orders = False

    async def _connect_for(self, seconds: float) -> None:
        async with open_host(self._setup) as host, anyio.create_task_group() as group:
            for job, id in islice(self._cursors, LOGS_AT_ONCE):
                group.start_soon(insist, partial(self._read, host, job, id))
            await anyio.sleep(seconds)
            group.cancel_scope.cancel()

    async def _read(self, host: Host, job: str, id: str) -> None:
        while (job, id) in self._cursors:
            async for seq, event in (await host.turn(id)).events(after=self._cursors[job, id]):
                report(records.Saw(job, seq, event))
                self._cursors[job, id] = seq
                if self._chance.random() < 0.2:
                    break
            else:
                del self._cursors[job, id]


class Client:
    """Carries out any order, with one host."""

    def __init__(self, setup: records.Setup, host: Host) -> None:
        self._setup, self._host = setup, host
        self._chance = random.Random(f"{setup.seed} {setup.name}")

    async def obey(self, order: records.AnyOrder) -> None:
        job, id = order.job, order.turn_id
        try:
            match order:
                case records.Submit():
                    await self._submit(job)
                case records.Follow():
                    await self._follow(job, id)
                case records.Attend():
                    await self._attend(job, id, order.value)
                case records.Disturb():
                    await self._disturb(job, id)
                case records.Inspect():
                    await self._inspect(job, id)
        except Exception:
            report(records.Raised(f"for {job.id}: {traceback.format_exc()}"))

    async def _submit(self, job: Job) -> None:
        asks = any(call.tool == "guarded_command" for call in job.calls)
        session = self._host.session(
            job.key,
            model=job.model,
            workspace=marks.workspace(Path(self._setup.folder), job.key),
            access="workspace-write" if asks else "full",
        )
        prompt = f"Please see to {word(job, 'prompt')}"
        turn = await insist(lambda: session.submit(prompt, idempotency_key=job.id))
        report(records.Submitted(job.id, turn.id))

    async def _follow(self, job: Job, id: str) -> None:
        log = await self._log(id)
        while pair := await insist(lambda: anext(log, None)):
            report(records.Saw(job.id, *pair))

    async def _attend(self, job: Job, id: str, value: bool) -> None:
        """The log tells of each request at once, so that two desks really race to answer it."""
        log = await self._log(id)
        async with anyio.create_task_group() as group:
            while request := await next_of(log, events.ApprovalRequested):
                group.start_soon(self._answer, job, request, value)

    async def _answer(self, job: Job, request: events.ApprovalRequested, value: bool) -> None:
        await anyio.sleep(job.seconds + self._chance.choice([0, self._chance.uniform(0, 0.3)]))
        call, since = re.search(rf"{job.id}c\d", str(request.arguments))[0], time.time()
        listed = [each.id for each in await insist(lambda: self._host.requests(job.key))]
        was_first = await insist(lambda: self._host.answer(request.id, value))
        report(records.Answered(job.id, request.id, call, value, since, was_first))
        if was_first and request.id not in listed:
            report(records.Raised(f"request {request.id} was open, but was not listed"))

    async def _disturb(self, job: Job, id: str) -> None:
        if job.moment != "start":
            await next_of(await self._log(id), MOMENTS[job.moment])
        await anyio.sleep(job.delay)
        turn = await insist(lambda: self._host.turn(id))
        if job.disturbance == "interrupt":
            report(records.Interrupting(job.id))
            await insist(turn.interrupt)
        else:
            was_taken = await insist(lambda: turn.steer(f"And also {word(job, 'steer')}"))
            report(records.Steered(job.id, was_taken))

    async def _log(self, id: str) -> Log:
        return (await insist(lambda: self._host.turn(id))).events()

    async def _inspect(self, job: Job, id: str) -> None:
        status = await (await self._host.turn(id)).status()
        if status.state == "ended":
            await self._follow(job, id)
        if job.number == 0:
            report(await read_transcript(self._host.session(job.key)))
        state = ", for ".join(filter(None, [status.state, status.waits_for]))
        report(records.Inspected(job.id, state))


def open_host(setup: records.Setup) -> Host:
    return Host(setup.config, state_dir=setup.state_dir)


async def take_orders(obey: Callable[[records.AnyOrder], Awaitable[None]]) -> None:
    async with anyio.create_task_group() as group:
        while line := await run_in_thread(sys.stdin.buffer.readline):
            group.start_soon(obey, msgspec.json.decode(line, type=records.AnyOrder))


async def serve(setup: records.Setup) -> None:
    if setup.name == RESTLESS:
        await RestlessReader(setup).run()
    else:
        async with open_host(setup) as host:
            await insist(host.requests)  # A host bears with an outage only after a first contact.
            await take_orders(Client(setup, host).obey)


if __name__ == "__main__":
    given = records.read_setup()
    anyio.run(serve, given, backend=given.loop)
