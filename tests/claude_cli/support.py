import json
import sys
from pathlib import Path

import anyio

import programs
from disk import files_in
from harness_host import Host, events
from processes import descendants


def real_host(model, workspace, harness=None, config=None, **options):
    """A host on the real CLI."""
    base = model.config("claude-cli", programs.claude(), harness=harness)
    return Host(base | (config or {}), workspace=workspace, **options)


class StandIn:
    """Starts `stand_in.py` for the official Anthropic route, and reads what it logged."""

    def __init__(self, *options, **settings):
        self._log = Path.home() / "stand-in.jsonl"
        self._log.touch()
        script = Path(__file__).with_name("stand_in.py")
        command = [sys.executable, "-IS", str(script), str(self._log), *options]
        self.config = {
            "agents": {"defaults": {"model": "anthropic/claude-opus-4-8"}},
            "harnesses": {"claude-cli": {"command": command, **settings}},
        }

    def host(self, **options):
        return Host(self.config, runtime="claude-cli", **options)

    def logged(self, key):
        records = map(json.loads, self._log.read_text().splitlines())
        return [record[key] for record in records if key in record]


async def watch(runner, prompt, **options):
    """Run a turn on a host or a session. Returns its events and its result."""
    async with runner.stream(prompt, **options) as turn:
        seen = [event async for event in turn]
    return seen, turn.result


async def until(turn, kind):
    async for event in turn:
        if isinstance(event, kind):
            return event
    raise AssertionError(f"the turn ended without a {kind.__name__}")


def only(kind, seen):
    return [event for event in seen if isinstance(event, kind)]


def real_children():
    program = programs.claude()[0]
    return descendants(lambda argv: argv[:1] == [program])


async def eventually(condition):
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.01)


class Approver:
    """An `approve` handler that always gives one answer."""

    def __init__(self, answer):
        self.answer, self.requests = answer, []

    async def __call__(self, request):
        self.requests.append(request)
        return self.answer


def notices(seen):
    return [notice.message for notice in only(events.Notice, seen)]


def thread_files(home):
    return files_in(home / "state", "projects/*/*.jsonl")
