"""The CLI's tools: our names for them, and what each access level lets them do unasked."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from msgspec import UNSET

from harness_claude._edits import EDITING_TOOLS, planned_changes, unified_diff
from harness_claude._wire import Json, ToolRequest
from harness_protocol import Approval, Attempt, ToolKind
from harness_protocol.events import ToolStarted
from harness_protocol.mcp_tools import SERVER_NAME

PLAN_TOOL = "TodoWrite"
QUESTION_TOOL = "AskUserQuestion"
SUBAGENT_TOOL = "Agent"
SKILL_TOOL = "Skill"
_HOST_PREFIX = f"mcp__{SERVER_NAME}__"

# Each tool's name in the tool policy, and the argument that says what it acts on.
_NATIVE = {
    "Bash": ("exec", "command"),
    "Edit": ("apply_patch", "file_path"),
    "Write": ("apply_patch", "file_path"),
    "NotebookEdit": ("apply_patch", "notebook_path"),
    "Read": ("read", "file_path"),
    "Glob": ("read", "pattern"),
    "Grep": ("read", "pattern"),
    "WebSearch": ("web_search", "query"),
    "WebFetch": ("web_search", "url"),
    SUBAGENT_TOOL: ("spawn_agent", "description"),
    SKILL_TOOL: ("skill", "skill"),
}
_KINDS: dict[str, ToolKind] = {"Glob": "search", "Grep": "search"}  # The policy calls these `read`.


def offered_tools(denied: Collection[str], *, has_skills: bool) -> list[str]:
    native = (tool for tool in _NATIVE if has_skills or tool != SKILL_TOOL)
    return [PLAN_TOOL, QUESTION_TOOL, *(tool for tool in native if our_name(tool) not in denied)]


def is_native(tool: str) -> bool:
    """False for host tools, plans and questions, which the host checks and reports its own way."""
    return not (tool.startswith(_HOST_PREFIX) or tool in (PLAN_TOOL, QUESTION_TOOL))


def our_name(tool: str) -> str:
    tool = SUBAGENT_TOOL if tool == "Task" else tool  # The CLI still takes the tool's old name.
    return _NATIVE[tool][0] if tool in _NATIVE else tool


def subject(tool: str, arguments: Json) -> str:
    """The command, path, pattern or address that a call acts on."""
    return str(arguments.get(_NATIVE[tool][1], "")) if tool in _NATIVE else ""


def tool_started(id: str, tool: str, arguments: Json, subagent: str | None) -> ToolStarted:
    title = subject(tool, arguments)
    paths = (title,) if title and _NATIVE[tool][1].endswith("_path") else UNSET
    kind = _KINDS.get(tool, UNSET)
    return ToolStarted(id, our_name(tool), arguments, title, True, subagent, kind, paths)


def permission(tool: str, arguments: Json, attempt: Attempt) -> Literal["allow", "ask"] | None:
    """Whether a native call needs consent. None leaves it to the CLI.

    The CLI lets a call through only if it does no more than read inside the workspace. Even after
    `allow` it asks about files that can run code, such as git's hooks.
    """
    name = our_name(tool)
    if attempt.access == "full" or (name == "exec" and attempt.os_sandbox):
        return "allow"
    if tool in (SUBAGENT_TOOL, SKILL_TOOL):  # Whatever they lead to is a call of its own.
        return "allow"
    if name in ("exec", "read"):
        return None
    if name == "apply_patch" and attempt.access == "workspace-write":
        path, folders = subject(tool, arguments), (attempt.workspace, *attempt.writable)
        return "allow" if any(_is_inside(path, folder) for folder in folders) else "ask"
    return "ask"


def _is_inside(path: str, folder: str) -> bool:
    real = Path(os.path.realpath(path))
    return os.path.isabs(path) and real.is_relative_to(os.path.realpath(folder))


def describe(request: ToolRequest) -> Approval:
    """The request as a person should see it. It may read a file."""
    tool, arguments = request.tool_name, request.input
    target, is_edit = subject(tool, arguments), tool in EDITING_TOOLS
    return Approval(
        tool=our_name(tool).removeprefix(_HOST_PREFIX),
        arguments=arguments,
        command=target if tool == "Bash" else None,
        diff=unified_diff(target, arguments) if is_edit else None,
        reason=request.decision_reason or request.description,
        item_id=request.tool_use_id,
        changes=planned_changes(arguments) if is_edit else UNSET,
    )
