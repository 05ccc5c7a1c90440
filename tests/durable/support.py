"""Hosts that share a state directory, and a harness that plays a refund."""

import sqlite3
import subprocess
import sys
from contextlib import asynccontextmanager, closing, contextmanager

import anyio
from msgspec.structs import replace

import programs
from disk import contents
from each_store import expire_children, stored_rows
from harness_host import events, tool
from harness_protocol import Approval, AttemptResult, Binding, Question, ToolCall
from puppet import ABLE, Puppet, echo, host_of

PIN = Question(id="pin", question="Your PIN?", is_secret=True)
PUSH = Approval(tool="exec", arguments={"command": "git push"}, command="git push")


def refund_tool(ran):
    @tool(needs_approval=True)
    async def refund(order: int) -> str:
        """Refund an order."""
        ran.append(order)
        return f"order {order} is refunded"

    return refund


async def refunding(attempt, host):
    """Call `refund` for each number in the prompt. After parking, repeat what the host said."""
    said = [attempt.prompt]

    async def refund(order):
        call = ToolCall(f"call-{order}", "refund", {"order": order})
        said.append((await host.call_tool(call)).text)

    if attempt.continuation is None:
        async with anyio.create_task_group() as group:
            for word in filter(str.isdigit, attempt.prompt.split()):
                group.start_soon(refund, int(word))
        await anyio.lowlevel.checkpoint()
    host.emit(events.Message(f"answer {attempt.id}", "\n".join(said)))


def client(**options):
    """A host that runs nothing."""
    return host_of(Puppet(), **options)


@asynccontextmanager
async def worker(play=refunding, *, park=60, concurrency=16, **options):
    """A working host. `play` may also be a whole `Puppet`."""
    puppet = play if isinstance(play, Puppet) else Puppet(play)
    defaults = {"parkSeconds": park, **options.pop("defaults", {})}
    async with (
        host_of(puppet, defaults=defaults, **options) as host,
        anyio.create_task_group() as group,
    ):
        group.start_soon(host.work, concurrency)
        try:
            yield host
        finally:
            await host.aclose()


async def until(turn, kind, count=1):
    """Read a turn's log until it has had so many events of a kind, and return the last of them."""
    async for _, event in turn.events():
        if isinstance(event, kind) and not (count := count - 1):
            return event
    raise AssertionError(f"the turn ended with no {kind.__name__}: {turn.result}")


async def parked(host, turn):
    """Wait until no process has the turn."""
    await host._tracker.wait(turn.id, lambda stored: stored.has_begun and not stored.is_owned)


async def log_of(turn, after=0):
    return [event async for _, event in turn.events(after)]


def kinds(log):
    return [event.type for event in log if event.type != "text_delta"]


def connect(home):
    """A connection of the test's own to the store, with which to hold its locks."""
    return closing(sqlite3.connect(home / "state" / "sessions.db", isolation_level=None))


def on_disk(home):
    return b"".join(contents(home / "state").values()) + stored_rows()


@contextmanager
def process(code, *arguments):
    """Another process, which is killed as the block ends. `code` defines `async def main()`."""
    head = "import sys, anyio\nfrom durable.support import *\nfrom puppet import *\n"
    command = [sys.executable, "-c", f"{head}{code}\nanyio.run(main)", *map(str, arguments)]
    with subprocess.Popen(command, cwd=programs.ROOT / "tests", stdout=subprocess.PIPE) as child:
        try:
            yield child
        finally:
            child.kill()
            child.wait()
            expire_children()


class Threads(Puppet):
    """Keeps real threads. `heard` has the texts that its model was given in each attempt."""

    def __init__(self, play=echo, **contract):
        super().__init__(play, contract=replace(ABLE, **contract))
        self.threads, self.heard = {}, []

    async def run(self, attempt, host):
        self.attempts.append(attempt)
        name = attempt.binding.thread if attempt.binding else attempt.id
        thread = self.threads.setdefault(name, [])
        earlier = attempt.missed
        if self.contract.history == "host":
            earlier = await host.history()
        else:
            await host.bind(Binding(name))
        thread += [*(entry.text for entry in earlier if entry.role != "assistant"), attempt.prompt]
        self.heard.append(list(thread))
        host.emit(events.Usage(input_tokens=10))
        result = await self.play(attempt, host) or AttemptResult(replay_safe=True)
        is_native = self.contract.history == "harness"
        return replace(result, binding=Binding(name, {"at": attempt.prompt}) if is_native else None)

    async def reset(self, session, binding):
        self.threads.pop(binding and binding.thread, None)


async def talk(session, *prompts, **options):
    """Run a turn for each prompt, and return their ids."""
    ids = []
    for prompt in prompts:
        await (turn := await session.start(prompt, **options)).wait()
        ids.append(turn.id)
    return ids


async def said_in(session, **options):
    return [entry.text for entry in await session.transcript(**options) if entry.role == "user"]
