"""The steps that only the fake app-server can play, and the names of its faults."""

import json
from collections.abc import Mapping
from typing import Any

from harness_protocol import script
from harness_protocol.script import Step, ToolUse

Json = dict[str, Any]

PROCESS_FAULTS = {
    "stubborn": "Ignores end of input and SIGTERM, and has children, some in new sessions.",
    "pipe-holder": "Has a child that keeps its stdout and stderr open after it exits.",
    "exit-at-start": "Prints a reason and exits with status 3 before the handshake.",
    "banner": "Prints text that is not JSON before the handshake.",
    "bytewise": "Writes one byte at a time.",
    "no-handshake": "Never answers `initialize`.",
    "no-thread": "Never answers `thread/start`.",
    "overloaded": "Refuses its first `thread/start` as overloaded.",
    "thread-gone": "Finds no thread to resume.",
    "thread-held": "Finds that another process holds any thread to resume.",
}
"""For `FakeCodex(fault=NAME)`. Each lasts as long as the process."""

_LAST_STEPS = {
    "crash": "Prints a reason and exits with status 3.",
    "crash-in-command": "Crashes between a command's start and its end.",
    "half-line": "Crashes in the middle of a line.",
    "closed-stdout": "Closes stdout and stays alive.",
    "hang": "Stops reading and answering altogether.",
    "overlong-line": "Sends a line of 65 MiB.",
    "self-interrupt": "Ends the turn as interrupted, although nobody asked.",
    "usage-limit-retry": "Reports a usage limit, marked as to be retried, and waits.",
}
TURN_FAULTS = {
    **_LAST_STEPS,
    "noise": "Prints a log line, invalid UTF-8 and JSON that is no message.",
    "stderr-flood": "Writes 50 MB to stderr with no newline.",
    "long-line": "Runs a command whose output makes a line of 20 MiB.",
    "deep-nesting": "Sends a notification nested 100,000 deep.",
    "unknown-messages": "Sends an unknown notification, an unknown item and an unknown field.",
    "unknown-request": "Sends a request of an unknown kind and waits for the answer.",
    "retry": "Abandons the message that has begun, with an error marked as to be retried.",
    "subagent": "Streams a whole turn under another thread's id.",
    "late-item": "Starts a command that completes only after the turn has.",
    "duplicates": "From here on, sends everything but deltas twice.",
    "lost-end": "Never sends `turn/completed`.",
    "early-events": "Sends the whole turn before the reply that names it.",
    "late-start": "Names the turn, but begins it only after refusing an interrupt.",
    "late-end": "Holds back the turn's end until the thread's next turn has started.",
    "deaf": "Ignores interrupts of this turn.",
    "late-steer": "Waits for a steer, finishes the turn, and only then refuses the steer.",
}
"""For the step `fault(NAME)`."""


class Fault(Step, frozen=True):
    name: str


class McpCall(ToolUse, frozen=True):
    server: str
    tool: str
    arguments: Json
    result: str


class WebSearch(ToolUse, frozen=True):
    query: str


class Elicit(ToolUse, frozen=True):
    message: str
    schema: Json


class Compaction(Step, frozen=True):
    pass


class Notify(Step, frozen=True):
    method: str
    params: Json


class Hold(Step, frozen=True):
    """A `wait` as the child gets it: the gate itself stays in the test's process."""

    gate: int


class Unscripted(Step, frozen=True):
    """Marks where the script ran out. What follows is the default."""


def fault(name: str) -> Step:
    """Misbehave here, in one of the ways of `TURN_FAULTS`."""
    check_fault(name, TURN_FAULTS)
    return Fault(name)


def mcp_call(server: str, tool: str, /, *, result: str = "", **arguments: Any) -> ToolUse:
    """Call a tool of one of Codex's own MCP servers."""
    return McpCall(server, tool, arguments, result)


def web_search(query: str) -> ToolUse:
    """Search the web."""
    return WebSearch(query)


def elicit(message: str, **properties: Json) -> ToolUse:
    """Have an MCP server ask the user to fill in a form. Each keyword is a field's schema."""
    return Elicit(message, {"type": "object", "properties": properties})


def compaction() -> Step:
    """Compact the thread, as Codex does by itself when the context is full."""
    return Compaction()


def flood(deltas: int) -> Step:
    """Answer in this many deltas, as fast as they are read."""
    return script.say("word " * deltas, deltas=deltas)


def notify(method: str, /, **params: Any) -> Step:
    """Send any notification. `threadId` and `turnId` are filled in unless given."""
    return Notify(method, json.loads(json.dumps(params)))


def check_fault(name: str, among: Mapping[str, str]) -> None:
    if name in among:
        return
    if name in TURN_FAULTS:
        raise ValueError(f"{name!r} strikes in a turn: put fault({name!r}) among the steps")
    if name in PROCESS_FAULTS:
        raise ValueError(f"{name!r} is a fault of the process: use FakeCodex(fault={name!r})")
    raise ValueError(f"there is no fault {name!r}; choose from {', '.join(among)}")


def ends_turn(step: Step) -> bool:
    return step.name in _LAST_STEPS if isinstance(step, Fault) else script.ends_turn(step)
