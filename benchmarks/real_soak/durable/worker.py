"""A process that runs submitted turns, and drains on SIGTERM."""

import signal
from pathlib import Path

import anyio

from benchmarks.real_soak import marks
from benchmarks.real_soak.durable import records
from benchmarks.real_soak.durable.clients import insist
from benchmarks.real_soak.worker import floor_plugins, report
from harness_host import DEFER, Host, Tool, tool
from harness_protocol import Manifest, Plugin
from harness_protocol.hooks import PromptEvent

CONCURRENCY = 6


def tools(folder: Path) -> list[Tool]:
    async def mark(name: str, ticks: int) -> str:
        """Leave a mark."""
        marks.leave_mark(folder, name, 0)
        for tick in range(ticks):
            await anyio.sleep(marks.TICK_SECONDS)
            marks.leave_mark(folder, name, tick + 1)
        return f"{name}result"

    @tool(replay_safe=True)
    async def look_up(name: str, ticks: int) -> str:
        """Change nothing."""
        await anyio.sleep(ticks * marks.TICK_SECONDS)
        return f"{name}result"

    return [look_up, tool(mark), tool(mark, name="guarded_mark", needs_approval=True)]


async def witness(event: PromptEvent) -> None:
    """This hook comes before all that a run can do, even a parked turn's approved call."""
    report(records.Took(event.turn.turn_id))


async def work(setup: records.Setup) -> None:
    async def drain_on_sigterm() -> None:
        await anext(signals)
        await host.aclose(drain=setup.drain)

    async def drain_if_orphaned() -> None:
        await anyio.wait_readable(0)
        signal.raise_signal(signal.SIGTERM)

    plugin = Plugin(
        "witness", Manifest(), lambda api: api.register_hook("before_prompt_build", witness)
    )
    with anyio.open_signal_receiver(signal.SIGTERM) as signals:
        async with (
            Host(
                setup.config,
                state_dir=setup.state_dir,
                plugins=[plugin, *floor_plugins(setup)],
                tools=tools(Path(setup.folder)),
                approve=DEFER,
            ) as host,
            anyio.create_task_group() as group,
        ):
            group.start_soon(drain_on_sigterm)
            group.start_soon(drain_if_orphaned)
            report(records.Ready())
            await insist(lambda: host.work(CONCURRENCY))  # It may start while a server is down.
            group.cancel_scope.cancel()


if __name__ == "__main__":
    given = records.read_setup()
    anyio.run(work, given, backend=given.loop)
