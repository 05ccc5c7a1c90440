"""Codex's native tool items, as our tool events."""

import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress

import msgspec

from harness_codex._wire import Change, Item, Json
from harness_protocol import Media, ToolStatus
from harness_protocol.events import ToolFinished, ToolStarted

# We strip only the system's shells from a command. The model can choose another shell, and whoever
# approves the command must see that.
_SYSTEM_SHELL = re.compile(r"(/usr|/usr/local|/opt/homebrew)?/bin/(ba|z|da)?sh -l?c ")
_STATUSES: dict[str | None, ToolStatus] = {
    None: "completed",
    "completed": "completed",
    "failed": "failed",
    "declined": "denied",
}


def script_of(command: str) -> str:
    """What the model wrote, without the shell that Codex wraps it in."""
    if wrapper := _SYSTEM_SHELL.match(command):
        with suppress(ValueError):
            (script,) = shlex.split(command[wrapper.end() :])
            return script
    return command


def as_arguments(value: object) -> Json:
    if value is None:
        return {}
    return value if isinstance(value, dict) else {"input": value}


def unified_diff(changes: Sequence[Change]) -> str:
    return "".join(map(_diff_of, changes))


def _diff_of(change: Change) -> str:
    old, new = change.path, change.kind.move_path or change.path
    lines = change.diff.removesuffix("\n").split("\n") if change.diff else []
    # For a file that comes or goes, Codex gives its content and not a diff.
    if change.kind.type == "add":
        old, lines = "/dev/null", [f"@@ -0,0 +1,{len(lines)} @@", *(f"+{x}" for x in lines)]
    elif change.kind.type == "delete":
        new, lines = "/dev/null", [f"@@ -1,{len(lines)} +0,0 @@", *(f"-{x}" for x in lines)]
    return "\n".join([f"--- {old}", f"+++ {new}", *lines, ""])


def _command(item: Item) -> ToolStarted:
    script = script_of(item.command)
    return ToolStarted(item.id, "exec", {"command": script, "cwd": item.cwd}, script)


def _patch(item: Item) -> ToolStarted:
    paths = [change.path for change in item.changes]
    arguments = {"paths": paths, "diff": unified_diff(item.changes)}
    return ToolStarted(item.id, "apply_patch", arguments, ", ".join(paths))


def _mcp_call(item: Item) -> ToolStarted:
    name, title = f"mcp__{item.server}__{item.tool}", f"{item.server}: {item.tool}"
    return ToolStarted(item.id, name, as_arguments(item.arguments), title)


def _subagent(item: Item) -> ToolStarted:
    name = re.sub("(?=[A-Z])", "_", item.tool).lower()
    return ToolStarted(item.id, name, {"prompt": item.prompt}, item.prompt or "")


TOOL_ITEMS: dict[str, Callable[[Item], ToolStarted]] = {
    "commandExecution": _command,
    "fileChange": _patch,
    "mcpToolCall": _mcp_call,
    "collabAgentToolCall": _subagent,
    "webSearch": lambda item: ToolStarted(item.id, "web_search", {"query": item.query}, item.query),
    "imageView": lambda item: ToolStarted(item.id, "read", {"path": item.path}, item.path),
    "imageGeneration": lambda item: ToolStarted(item.id, "image_generation"),
}


def tool_finished(item: Item) -> ToolFinished:
    output, media = item.aggregated_output or "", ()
    if item.type == "imageGeneration" and item.result:
        return ToolFinished(item.id, output=item.revised_prompt or "", media=(_png(item.result),))
    if item.error:
        output = item.error.message
    elif isinstance(item.result, dict):
        output = "\n".join(map(_block_text, item.result.get("content") or ()))
    status = _STATUSES.get(item.status, "unknown")
    return ToolFinished(item.id, status, output, item.exit_code, media)


def _png(encoded: object) -> Media:
    return Media(msgspec.convert(encoded, bytes), "image/png")


def _block_text(block: object) -> str:
    match block:
        case {"text": str(text)}:
            return text
        case {"type": str(kind)}:
            return f"({kind})"
    return ""
