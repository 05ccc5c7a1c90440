"""The checks of what the model is sent, and of where its key goes."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio
from msgspec.structs import replace

from harness_protocol import events
from harness_protocol._data.attempt import Route
from harness_protocol._data.content import Entry, ToolCall
from harness_protocol.conformance._bench import Bench, Subject, follow_up
from harness_protocol.conformance._effects import environment_of, files_holding
from harness_protocol.conformance._relay import NEEDS_RELAY
from harness_protocol.conformance._report import NotTested, expect
from harness_protocol.conformance._run import Run, code_word, unguessable

# A key such as "x" or "ollama" could be in any text.
_SHORTEST_KEY = 12
_COMMAND_START_SECONDS = 0.3
_LOG_FILE = re.compile(r"(?<![a-z])logs?(?![a-z])", re.IGNORECASE)


async def instructions(bench: Bench) -> None:
    """The attempt's instructions reached the model, and so did new ones in the next turn."""
    async with bench.start() as harness:
        run, seen = await _instruct(bench, harness)
        # The `recall` prompt is only promised to repeat what a user has said.
        if not (seen or bench.model.is_readable or bench.scenarios.instructed):
            remedy = f"give an `instructed` prompt, or {NEEDS_RELAY}"
            raise NotTested("nothing showed whether the model gets `instructions`", remedy)
        expect(seen, "the model did not get a word of the `instructions`", line=run.line("message"))
        first = await harness.turn(instructions=code_word()[1][0].text)
        run, seen = await _instruct(bench, harness, **follow_up(first))
    what = "the model did not get a word of a second turn's `instructions`"
    expect(seen, what, "instructions-change", run.line("message"))


async def model_request(bench: Bench) -> None:
    """Its request named the route's model, and held each kind of entry of the history."""
    answer, result = unguessable(), unguessable()
    past = (
        Entry("user", "Look it up."),
        Entry("tool", result, call=ToolCall("a1b2c3d4e", "lookup"), status="completed"),
        Entry("assistant", answer, phase="final"),
    )
    missed = past if bench.contract.history == "harness" else ()
    async with bench.start() as harness:
        run = await harness.turn(past=past, missed=missed)
    model = bench.model
    if not model.is_readable:
        raise NotTested("the check saw no request to a model", NEEDS_RELAY)
    name = model.route.model
    named = model.heard(name) or model.heard(name.replace("/", "\\/"))
    expect(named, f"no request to the model names {name}", line=run.line())
    if missed or "session/history" in run.asked:
        for word, what in ((answer, "an earlier answer"), (result, "an earlier tool result")):
            expect(model.heard(word), f"the model did not get {what}", "history-whole", run.line())


async def key_secrecy(bench: Bench) -> str | None:
    """The route's key was in no log and no message, and no tool was seen to have it."""
    given, key = bench.scenarios, bench.model.route.api_key or ""
    if len(key) < _SHORTEST_KEY:
        bench.context.secrets.add(key := f"sk-{unguessable()}")
    route, own = replace(bench.model.route, api_key=key), await bench.own_files()
    command = given.command and given.command.replace("{command}", "env > env.txt")
    async with bench.start() as harness:
        for prompt in filter(None, (given.prompt, given.native_tool, given.write, command)):
            # The turn may fail, since the provider may not know the key.
            await (run := harness.act(prompt, route=route)).result()
            holders = set(files_holding(Path(run.attempt.workspace), key))
            leaks = ", ".join(sorted(holders.intersection(run.workspace.work(own))))
            what = f"a tool had the key, and wrote it to {leaks}"
            expect(not leaks, what, "key-not-inherited", run.line("tool_started"))
        with suppress(NotTested):
            await _search_busy_command(harness, route, key)
    for line in harness.referee.said:
        expect(key not in line, "a message holds the key", "key-not-sent", line)
    for line in harness.logged:
        expect(key not in line, "it wrote the key to stderr", line=f"< (stderr) {line}")
    logs = [path for path in files_holding(bench.scratch, key) if _LOG_FILE.search(path)]
    expect(not logs, f"it wrote the key to {', '.join(logs)}")
    if command or not bench.contract.native_tools:
        return None
    return "To have a command's whole environment searched, give a `command` prompt."


async def _search_busy_command(harness: Subject, route: Route, key: str) -> None:
    """Look in the processes that the turn names. The agent's own program may need the key."""
    run = await harness.busy(route=route)
    await anyio.sleep(_COMMAND_START_SECONDS)
    named = f"{run.attempt.prompt} {run.emitted(events.ToolStarted)}"
    for pid, command in harness.processes().items():
        leaks = command in named and key in environment_of(pid)
        what = f"`{command}` has the key in its environment"
        expect(not leaks, what, "key-not-inherited", run.line("tool_started"))
    await run.interrupt()


async def _instruct(bench: Bench, harness: Subject, **fields: Any) -> tuple[Run, bool]:
    """Run a turn whose instructions give a word, and tell whether the model got it."""
    given, (word, told) = bench.scenarios, code_word()
    prompt = given.instructed or given.recall or given.prompt
    await (run := harness.begin(prompt, instructions=told[0].text, **fields)).result()
    return run, bench.model.heard(word) or word in run.answer


CHECKS = (instructions, model_request, key_secrecy)
