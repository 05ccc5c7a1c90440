"""Many sessions under random kills, interrupts and cancellations. Exits 1 if a promise breaks."""

import argparse
import gc
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import anyio
import psutil

from harness_host import Host, HostError, events, tool

STAND_IN = [sys.executable, "-IS", str(Path(__file__).with_name("stand_in.py"))]
HANG_SECONDS = 60
MEMORY_SLACK_MIB = 8
# Each child, and each turn that holds or waits for its session, has a few descriptors open.
DESCRIPTOR_SLACK = 8

ME = psutil.Process()


@tool
async def echo(n: int) -> int:
    """Answer at once."""
    return n


class Soak:
    def __init__(self, host, chance):
        self.host, self.chance = host, chance
        self.ended = {}  # (session, turn id): status
        self.counts = Counter()
        self.children = set()

    async def converse(self, key, turns):
        acts = [self.read, self.call_tools, self.interrupt, self.cancel, self.time_out, self.kill]
        for act in self.chance.choices(acts, [70, 10, 8, 8, 3.8, 0.2], k=turns):
            with anyio.fail_after(HANG_SECONDS):
                turn = await act(self.host.session(key))
            result = turn.result
            self.counts[result.error.kind if result.error else result.status] += 1
            self.ended[key, turn.id] = result.status

    async def read(self, session, prompt=None, **options):
        ends = 0
        async with session.stream(prompt or "deltas 200", **options) as turn:
            with suppress(HostError):
                async for event in turn:
                    ends += isinstance(event, events.TurnEnded)
        assert ends == 1
        return turn

    async def call_tools(self, session):
        return await self.read(session, "tools 3")

    async def time_out(self, session):
        return await self.read(session, "sleep 600", timeout=self.chance.uniform(0.01, 0.5))

    async def interrupt(self, session):
        async with session.stream("sleep 600") as turn:
            await anyio.sleep(self.chance.uniform(0, 0.5))
            await turn.interrupt()
        return turn

    async def cancel(self, session):
        with anyio.move_on_after(self.chance.uniform(0, 0.5)), suppress(HostError):
            async with session.stream("sleep 600") as turn:
                await turn.wait()
        return turn

    async def kill(self, session):
        async with session.stream("paced 50 5") as turn:
            await anyio.sleep(0.05)
            self.children.update(children := ME.children(recursive=True))
            for child in children[-1:]:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
                    self.counts["(children killed)"] += 1
        return turn

    async def wave(self, sessions, turns):
        """Run some turns in every session, then measure the host at rest."""
        async with anyio.create_task_group() as group:
            for n in range(sessions):
                group.start_soon(self.converse, f"session {n}", turns)
        self.children.update(ME.children(recursive=True))
        gc.collect()
        return ME.memory_info().rss / 2**20, ME.num_fds()


async def soak(args, state_dir):
    provider = {"baseUrl": "http://127.0.0.1:9/v1", "agentRuntime": {"id": "codex"}}
    config = {
        "models": {"providers": {"local": provider}},
        "harnesses": {"codex": {"command": STAND_IN}},
    }
    each = args.turns // args.sessions // args.waves
    async with Host(config, state_dir=state_dir, model="local/m", tools=[echo]) as host:
        run = Soak(host, random.Random(args.seed))
        rests = [await run.wave(args.sessions, each) for _ in range(args.waves)]
    async with Host(config, state_dir=state_dir) as host:
        stored = {
            (info.key, entry.turn_id): entry.turn_status
            for info in await host.sessions()
            for entry in await host.session(info.key).transcript()
        }
    # The first wave is the warm-up.
    (memory, descriptors), (last_memory, last_descriptors) = rests[1], rests[-1]
    print(f"{each * args.sessions * args.waves} turns: {dict(run.counts.most_common())}")
    print("MiB after each wave:", *(f"{rest[0]:.1f}" for rest in rests))
    print("descriptors after each wave:", *(rest[1] for rest in rests))
    return {
        "orphans": sum(child.is_running() for child in run.children),
        "ended turns missing from the store": len(run.ended.items() - stored.items()),
        "memory grew": last_memory - memory > MEMORY_SLACK_MIB,
        "descriptors grew": last_descriptors - descriptors > DESCRIPTOR_SLACK,
        "unexpected failures": sum(run.counts[kind] for kind in ("storage", "protocol", "stalled")),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=200)
    parser.add_argument("--turns", type=int, default=10_000)
    parser.add_argument("--waves", type=int, default=5)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    broken = False
    for backend in ("asyncio", "trio"):
        began = time.monotonic()
        with tempfile.TemporaryDirectory(dir="/var/tmp") as state_dir:
            faults = anyio.run(soak, args, state_dir, backend=backend)
        print(f"{backend}: no hang in {time.monotonic() - began:.0f} s; {faults}\n")
        broken |= any(faults.values())
    sys.exit(broken)


if __name__ == "__main__":
    main()
