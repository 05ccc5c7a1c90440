"""A worker with a harness that costs almost nothing. Its argument is its config, as a path.

The prompt is the work: `start` prints the times at which its activity and its attempt began,
`stream` sends deltas until the turn is interrupted, and `ask` waits for an approval. Any other is
answered at once.
"""

import sys
import time

import anyio

from harness_host import DEFER, Host, Manifest, Plugin, events
from harness_host._temporal._dispatch import Dispatcher
from harness_protocol import Approval, AttemptResult, Contract, Harness, Support

ANSWER = "Here is a little more of the answer. " * 27  # A kilobyte.
DELTAS_PER_SECOND = 20
CONCURRENCY = 128

offered_at = 0.0


class NoOp(Harness):
    """It claims tools of its own, as Codex does, so a commit comes before each of its attempts."""

    id, contract = "no-op", Contract(native_tools=True, approvals=True)

    def supports(self, route, *, pinned):
        return Support(pinned)

    async def run(self, attempt, host):
        match attempt.prompt:
            case "start":
                print(offered_at, time.monotonic(), flush=True)
            case "ask":
                await host.approve(Approval(tool="exec", arguments={"command": "git push"}))
            case "stream":
                while True:
                    host.emit(events.TextDelta("answer", "a few words "))
                    await anyio.sleep(1 / DELTAS_PER_SECOND)
        host.emit(events.Message("answer", ANSWER))
        return AttemptResult()


PLUGIN = Plugin(NoOp.id, Manifest(), lambda api: api.register_harness(NoOp()))


def time_offers() -> None:
    async def timed(*arguments):
        global offered_at
        offered_at = time.monotonic()
        return await run_turn(*arguments)

    run_turn, Dispatcher.run_turn = Dispatcher.run_turn, timed


async def work(config: str) -> None:
    time_offers()
    async with Host(config, plugins=[PLUGIN], approve=DEFER, access="full") as host:
        await host.work(CONCURRENCY)


if __name__ == "__main__":
    anyio.run(work, sys.argv[1])
