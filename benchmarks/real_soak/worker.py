"""The process that holds the host. It takes orders on stdin, and writes records to stdout."""

import gc
import logging
import sys
from pathlib import Path

import anyio
import msgspec
import psutil

from benchmarks.real_soak import marks, records
from benchmarks.real_soak.acts import Player, read_transcript
from benchmarks.real_soak.plan import Act
from harness_codex import CodexHarness
from harness_host import Host, Tool, tool
from harness_protocol import HarnessSettings, Manifest, Plugin, run_in_thread

# Long enough for idle threads to be unloaded, and for work that outlived its turn to leave a mark.
SETTLE_SECONDS = 1.5


class CodexFloor(CodexHarness):
    """Codex under a second id, so that one host runs two releases, each in its own home."""

    id = "codex-floor"
    aliases = ()


def floor_plugins(setup: records.Setup) -> list[Plugin]:
    if (command := setup.commands.get(CodexFloor.id)) is None:
        return []
    floor = CodexFloor(HarnessSettings(command=tuple(command)))
    return [Plugin(floor.id, Manifest(), lambda api: api.register_harness(floor))]


def report(record: records.Record) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(record) + b"\n")
    sys.stdout.buffer.flush()


async def next_order() -> records.Order:
    line = await run_in_thread(sys.stdin.buffer.readline)
    return msgspec.json.decode(line, type=records.Order) if line else records.Close()


class Worker:
    def __init__(self, setup: records.Setup) -> None:
        self._setup = setup
        self._players: dict[str, Player] = {}

    async def run(self) -> None:
        state_dir = Path(self._setup.folder) / "state"
        async with Host(
            self._setup.config,
            state_dir=state_dir,
            plugins=floor_plugins(self._setup),
            tools=self._tools(),
        ) as host:
            while not isinstance(order := await next_order(), records.Close):
                if isinstance(order, records.Wave):
                    await self._play_wave(host, order)
                else:
                    for key in order.keys:
                        report(await read_transcript(host.session(key)))
                report(measure())
        report(measure())
        await next_order()

    async def _play_wave(self, host: Host, wave: records.Wave) -> None:
        async def converse(acts: list[Act]) -> None:
            for act in acts:
                self._players[act.id] = Player(act, host, self._setup, group, report)
                await self._players[act.id].play()
                del self._players[act.id]

        async with anyio.create_task_group() as group:
            for acts in wave.sessions:
                group.start_soon(converse, acts)
        await anyio.sleep(SETTLE_SECONDS)

    def _tools(self) -> list[Tool]:
        async def mark(act: str) -> str:
            """Leave a mark."""
            # This comes first, so that even a call for an act that is long over is noticed.
            marks.leave_mark(Path(self._setup.folder), act, 0)
            return await self._players[act].use_tool()

        return [tool(mark), tool(mark, name="guarded_mark", needs_approval=True)]


def measure() -> records.Rest:
    gc.collect()
    me = psutil.Process()
    return records.Rest(me.memory_info().rss / 2**20, me.num_fds(), len(me.children()))


def main() -> None:
    logging.basicConfig(format="%(created).3f %(levelname)s %(message)s")
    setup = msgspec.json.decode(sys.stdin.buffer.readline(), type=records.Setup)
    anyio.run(Worker(setup).run, backend=setup.loop)


if __name__ == "__main__":
    main()
