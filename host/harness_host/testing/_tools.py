"""Turns a step into a call of whichever tool the runtime offers for it."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from harness_host.testing._request import Json, ModelRequest, offered_tools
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


def resolve(step: ToolUse, request: ModelRequest) -> ToolCall:
    offered = {tool.name: tool for tool in offered_tools(request)}
    if isinstance(step, Call):
        for prefix in _HOST_PREFIXES:
            if tool := offered.get(prefix + step.name):
                return ToolCall(tool.name, step.arguments, tool.namespace)
        return ToolCall(step.name, step.arguments)

    def is_offered(name: str, parameter: str | None) -> bool:
        if name not in offered:
            return False
        return parameter is None or parameter in offered[name].schema.get("properties", ())

    rows = _NATIVE[type(step)]
    name, _, build = next((row for row in rows if is_offered(*row[:2])), rows[-1])
    arguments = build(step)
    namespace = offered[name].namespace if name in offered else None
    if isinstance(arguments, str):
        return ToolCall(name, arguments, namespace, freeform=True)
    return ToolCall(name, json.dumps(arguments), namespace)
