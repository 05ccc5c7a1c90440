"""Has the clients play the plan against the fleet, and gathers the evidence in the ledger."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import anyio
import anyio.abc
from msgspec.structs import replace

from benchmarks.real_soak import marks
from benchmarks.real_soak.durable import records
from benchmarks.real_soak.durable.clients import RESTLESS
from benchmarks.real_soak.durable.fleet import LOOPS, Fleet
from benchmarks.real_soak.durable.ledger import INSPECTOR, Ledger, Story
from benchmarks.real_soak.durable.member import GivenUp, Member, open_member
from benchmarks.real_soak.durable.model import SoakModel
from benchmarks.real_soak.durable.plan import PARK_SECONDS, Blow
from benchmarks.real_soak.processes import adopt_orphans, end_survivors
from benchmarks.real_soak.supervisor import COMMANDS, ORPHAN_SECONDS, host_config

SUBMITTERS = ("submitter-0", "submitter-1")
DESKS = ("desk-0", "desk-1")
READERS = ("reader", RESTLESS)
# Overload may make turns wait, so this is only meant to tell a wait from a hang.
HANG_SECONDS = 120


class Supervisor:
    """Runs one soak in `folder`."""

    def __init__(self, ledger: Ledger, folder: Path, seed: int) -> None:
        self._ledger, self._folder, self._seed = ledger, folder, seed
        self._runtimes = {stories[0].job.runtime for stories in ledger.sessions}
        self._commands = {name: COMMANDS[name]() for name in self._runtimes if name in COMMANDS}
        self._clients: dict[str, Member] = {}

    def run(self, workers: int, blows: Iterable[Blow]) -> None:
        ledger, folder = self._ledger, self._folder
        adopt_orphans()
        for name in ("home", "logs"):
            (folder / name).mkdir()
        for stories in ledger.sessions:
            marks.make_workspace(folder, stories[0].job.key)
        with SoakModel(ledger) as model:
            with self._open_site(model, workers) as config:
                place = (str(folder), config, self._commands, "", self._seed, str(folder / "state"))
                setup = records.Setup("asyncio", *place)
                self._run_stage(self._play, setup, workers, blows)
                self._run_stage(self._inspect, setup)
            ledger.survivors += end_survivors((), ORPHAN_SECONDS)
        for mark in marks.read_marks(folder):
            ledger.add_mark(*mark)
        for log in sorted((folder / "logs").iterdir()):
            if "Traceback" in (text := log.read_text(errors="replace")):
                ledger.mishaps.append(f"{log.name} has a traceback, and ends:\n{text[-1500:]}")

    @contextmanager
    def _open_site(self, model: SoakModel, workers: int) -> Iterator[dict[str, object]]:
        """Set up whatever the hosts share, and give their config."""
        config = host_config(model, self._runtimes, self._commands)
        yield config | {"agents": {"defaults": {"parkSeconds": PARK_SECONDS}}}

    def _new_fleet(self, setup: records.Setup, processes: anyio.abc.TaskGroup) -> Fleet:
        return Fleet(self._ledger, setup, processes)

    async def _wait_to_submit(self, story: Story) -> None:
        if (job := story.job).number >= job.lead:
            await self._wait_end(self._ledger.sessions[job.session][job.number - job.lead])

    def _run_stage(self, stage: Callable, *arguments: object) -> None:
        try:
            anyio.run(stage, *arguments)
        except* GivenUp as errors:
            self._ledger.mishaps.append(f"the run was given up: {_first(errors)}")

    async def _play(self, setup: records.Setup, workers: int, blows: Iterable[Blow]) -> None:
        async with anyio.create_task_group() as processes:
            fleet = self._new_fleet(setup, processes)
            for place in range(workers):
                fleet.hire(place)
            for number, name in enumerate((*SUBMITTERS, *DESKS, *READERS)):
                own = replace(setup, name=name, loop=LOOPS[number % len(LOOPS)])
                await processes.start(self._keep_client, own)
            async with anyio.create_task_group() as faults:
                faults.start_soon(fleet.torment, blows)
                faults.start_soon(self._watch)
                async with anyio.create_task_group() as sessions:
                    for stories in self._ledger.sessions:
                        sessions.start_soon(self._converse, stories)
                faults.cancel_scope.cancel()
            await self._dismiss_clients()
            with anyio.move_on_after(HANG_SECONDS):
                return await fleet.retire()
            raise GivenUp("a worker never finished its drain")

    async def _inspect(self, setup: records.Setup) -> None:
        """A new process reads every turn, so what it finds comes from the disk."""
        async with anyio.create_task_group() as processes:
            await processes.start(self._keep_client, replace(setup, name=INSPECTOR))
            for story in self._ledger.submitted():
                await self._give(INSPECTOR, records.Inspect(story.job, story.turn_id))
            await self._dismiss_clients()

    async def _converse(self, stories: list[Story]) -> None:
        async with anyio.create_task_group() as group:
            for story in stories:
                job = story.job
                await self._wait_to_submit(story)
                for name in SUBMITTERS[: 2 if job.repeat == "at once" else 1]:
                    await self._give(name, records.Submit(job))
                await self._until(lambda s=story: s.submitted, f"{job.id} was never submitted")
                group.start_soon(self._see_through, story)

    async def _see_through(self, story: Story) -> None:
        job, id = story.job, story.turn_id
        for name in READERS:
            story.logs[name] = []  # So that a reader is judged even if it sees nothing.
            await self._give(name, records.Follow(job, id))
        if any(call.is_guarded for call in job.calls):
            for name, value in zip(DESKS, job.answers, strict=False):
                await self._give(name, records.Attend(job, id, value))
        if job.disturbance:
            await self._give(DESKS[job.number % len(DESKS)], records.Disturb(job, id))
        await self._wait_end(story)
        if job.repeat == "after its end":
            await self._give(SUBMITTERS[1], records.Submit(job))

    async def _wait_end(self, story: Story) -> None:
        await self._until(lambda: story.job.id in self._ledger.ended, f"{story.job.id} never ended")

    async def _keep_client(
        self, setup: records.Setup, *, task_status: anyio.abc.TaskStatus
    ) -> None:
        try:
            async with open_member("clients", setup) as self._clients[setup.name]:
                task_status.started()
                member = self._clients[setup.name]
                if status := await member.listen(lambda each: self._ledger.add(setup.name, each)):
                    raise GivenUp(f"{setup.name} ended with status {status}")
        finally:
            self._clients.pop(setup.name, None)

    async def _give(self, name: str, order: records.Order) -> None:
        await self._clients[name].send(order)

    async def _dismiss_clients(self) -> None:
        for member in list(self._clients.values()):
            await member.dismiss()
        await self._until(lambda: not self._clients, "a client never finished its calls")

    async def _watch(self) -> None:
        """Runs for as long as the turns do."""
        while True:
            await anyio.sleep(20)
            ended, planned = len(self._ledger.ended), len(self._ledger.stories)
            print(f"{ended} of {planned} turns have ended", file=sys.stderr)

    async def _until(self, condition: Callable[[], object], failure: str) -> None:
        """Wait for a condition. The time limit starts again whenever any turn ends."""
        ended, since = len(self._ledger.ended), anyio.current_time()
        while not condition():
            if ended < len(self._ledger.ended):
                ended, since = len(self._ledger.ended), anyio.current_time()
            elif anyio.current_time() - since > HANG_SECONDS:
                raise GivenUp(failure)
            await anyio.sleep(0.05)


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
