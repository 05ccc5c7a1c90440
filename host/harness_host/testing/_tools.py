"""Turns a step into a call of whichever tool the runtime offers for it."""

import json
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

from harness_host.testing._code_mode import SCRIPT_TOOL, write_script
from harness_host.testing._request import (
    Json,
    ModelRequest,
    OfferedTool,
    offered_tools,
    uses_scripts,
)
from harness_protocol.script import Call, Patch, Plan, Question, Shell, ToolUse


class ToolCall(NamedTuple):
    name: str
    arguments: str
    namespace: str | None = None
    freeform: bool = False  # The arguments are the tool's own text, not JSON.


def _exec_command(step: Shell) -> Json:
    escalation = {"sandbox_permissions": "require_escalated", "justification": step.approval}
    return {"cmd": step.command, **(escalation if step.approval else {})}


def _described(step: Shell) -> Json:
    return {"command": step.command, "description": step.approval or "Run a command"}


def _file(key: str) -> Callable[[Patch], Json]:
    return lambda step: {key: step.path, "content": step.content}


def _listed(key: str, *text_keys: str, **constant: str) -> Callable[[Plan], Json]:
    return lambda plan: {
        key: [
            {**dict.fromkeys(text_keys, text), "status": status, **constant}
            for text, status in plan.steps
        ]
    }


def _asked(**constant: object) -> Callable[[Question], Json]:
    def arguments(step: Question) -> Json:
        options = [{"label": label, "description": label} for label in step.options]
        asked = {"header": "Question", "question": step.text, "options": options}
        return {"questions": [{**asked, **constant}]}

    return arguments


# Each row has a tool's name, a parameter that tells it from other tools of that name, and a
# function that builds its arguments. The last row is used when the runtime offers none of them,
# since a model can call a tool that it was not given.
_NATIVE: dict[type[ToolUse], list[tuple[str, str | None, Callable[[Any], Json | str]]]] = {
    Shell: [
        ("exec_command", "cmd", _exec_command),
        ("Bash", "command", _described),
        ("bash", "command", _described),
        ("run_shell_command", "command", _described),
        ("exec", "command", lambda step: {"command": step.command}),
    ],
    Patch: [
        ("apply_patch", "patchText", lambda step: {"patchText": step.as_codex_patch()}),
        ("Write", "file_path", _file("file_path")),
        ("write_file", "file_path", _file("file_path")),
        ("write", "filePath", _file("filePath")),
        ("apply_patch", None, Patch.as_codex_patch),
        ("write", "path", _file("path")),
    ],
    Plan: [
        ("TodoWrite", "todos", _listed("todos", "content", "activeForm")),
        ("todowrite", "todos", _listed("todos", "content", priority="medium")),
        ("write_todos", "todos", _listed("todos", "description")),
        ("update_plan", "plan", _listed("plan", "step")),
    ],
    Question: [
        ("AskUserQuestion", "questions", _asked(multiSelect=False)),
        ("request_user_input", "questions", _asked(id="q")),
    ],
}
_HOST_PREFIXES = ("mcp__host__", "mcp_host_", "host_", "")
# Codex hides its first kind of subagent behind a search, but takes the calls without one.
_SUBAGENT_NAMESPACE = "multi_agent_v1"
_SUBAGENT_TOOLS = ("spawn_agent", "wait_agent", "send_input", "resume_agent", "close_agent")
_AGENT_ID = re.compile(r'"agent_id":\s*"([^"]+)"')


def resolve(uses: Sequence[ToolUse], request: ModelRequest) -> Iterator[ToolCall]:
    """The calls of one reply. Those that the model must make from a script share one."""
    offered = offered_tools(request)

    def needs_script(call: ToolCall) -> bool:
        return offered[call.name].in_script if call.name in offered else uses_scripts(offered)

    calls = (
        _named(use, offered, request) if isinstance(use, Call) else _native(use, offered)
        for use in uses
    )
    for in_script, group in groupby(calls, needs_script):
        if in_script:
            script = write_script([(call.name, call.arguments) for call in group])
            yield ToolCall(SCRIPT_TOOL, script, offered[SCRIPT_TOOL].namespace, freeform=True)
        else:
            yield from group


def _named(step: Call, offered: dict[str, OfferedTool], request: ModelRequest) -> ToolCall:
    names = (prefix + step.name for prefix in _HOST_PREFIXES)
    tool = next((offered[name] for name in names if name in offered), None)
    if tool is None:
        is_hidden = step.name in _SUBAGENT_TOOLS and "tool_search" in offered
        tool = OfferedTool(step.name, {}, _SUBAGENT_NAMESPACE if is_hidden else None)
    arguments = step.arguments
    if tool.name in _SUBAGENT_TOOLS:
        with suppress(ValueError, TypeError):  # The script asked for malformed arguments.
            arguments = json.dumps(_subagent_defaults(tool, request) | json.loads(arguments))
    is_script = tool.name == SCRIPT_TOOL and uses_scripts(offered)
    return ToolCall(tool.name, arguments, tool.namespace, freeform=is_script)


def _subagent_defaults(tool: OfferedTool, request: ModelRequest) -> Json:
    """The arguments that only one of Codex's two kinds of subagent needs."""
    is_second_kind = tool.namespace == "collaboration"
    if tool.name == "spawn_agent" and is_second_kind:
        return {"task_name": f"task_{uuid.uuid4().hex[:8]}", "fork_turns": "none"}
    agent_ids = _AGENT_ID.findall("\n".join(request.tool_results))
    if tool.name == "wait_agent" and agent_ids and not is_second_kind:
        return {"targets": agent_ids[-1:]}
    return {}


def _native(step: ToolUse, offered: dict[str, OfferedTool]) -> ToolCall:
    def is_offered(name: str, parameter: str | None) -> bool:
        if name not in offered:
            return False
        return parameter is None or parameter in offered[name].schema.get("properties", ())

    rows = _NATIVE[type(step)]
    # Where `exec` takes a script, it cannot stand in for a shell that was not offered.
    fallback = rows[0] if isinstance(step, Shell) and uses_scripts(offered) else rows[-1]
    name, _, build = next((row for row in rows if is_offered(*row[:2])), fallback)
    arguments = build(step)
    namespace = offered[name].namespace if name in offered else None
    if isinstance(arguments, str):
        return ToolCall(name, arguments, namespace, freeform=True)
    return ToolCall(name, json.dumps(arguments), namespace)
