"""Codex's names and items for tools, as ours."""

import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress

import msgspec

from harness_codex._patches import item_changes, written_changes
from harness_codex._wire import Change, HookInput, Item, Json
from harness_protocol import Media, ToolCall, ToolSpec, ToolStatus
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
_OUR_NAMES = {"Bash": "exec", "view_image": "read"}
# A hook joins a tool's namespace and its name with nothing between, and a user can rename the
# namespace of the subagents' tools.
_RENAMED_IN_NAMESPACE = {"webrun": "web_search", "image_genimagegen": "image_generation"}
_IN_NAMESPACE = re.compile(
    r"(?!mcp__).+((spawn|wait|close|resume|interrupt)_agent|list_agents|followup_task|send_input"
    r"|send_message|(?<=clock)(sleep|curr_time))"
)
_ACTIVITIES = {
    "started": "spawn_agent",
    "interacted": "send_message",
    "interrupted": "interrupt_agent",
}
# In a script, a host tool would lose to these tools of Codex's, or take their place.
_SCRIPT_NAMES = (
    "apply_patch clock__curr_time exec_command image_gen__imagegen list_agent_models "
    "list_mcp_resource_templates list_mcp_resources read_mcp_resource request_permissions "
    "request_user_input_async send_message_to_user_async update_plan view_image wait web__run "
    "write_stdin"
)


def hooked_call(hook: HookInput) -> ToolCall:
    """The native call that a hook is about, under the name that its events have."""
    hooked, arguments = hook.tool_name, as_arguments(hook.tool_input)
    found, subagent = _IN_NAMESPACE.fullmatch(hooked), hook.agent_id or msgspec.UNSET
    if name := found[1] if found else _RENAMED_IN_NAMESPACE.get(hooked):
        return ToolCall(
            hook.tool_use_id, name, arguments, namespaced_name=hooked, subagent=subagent
        )
    name, patch = _OUR_NAMES.get(hooked, hooked), arguments.get("command")
    changes = written_changes(str(patch), hook.cwd) if name == "apply_patch" else msgspec.UNSET
    return ToolCall(hook.tool_use_id, name, arguments, subagent=subagent, changes=changes)


def is_host_tool(hooked: str, tools: Sequence[ToolSpec]) -> bool:
    return hooked not in _OUR_NAMES and hooked in offered_names(tools).values()


def offered_names(tools: Sequence[ToolSpec]) -> dict[str, str]:
    """The name under which Codex gets each host tool.

    Codex makes a JavaScript identifier of each name, and silently drops a tool whose identifier is
    taken. Such a tool gets a prefix.
    """

    def identifier(name: str) -> str:
        return re.sub(r"^\d|-", "_", name)

    taken, offered = set(_SCRIPT_NAMES.split()), {}
    for name in sorted((tool.name for tool in tools), key=lambda n: (identifier(n) != n, n)):
        offered[name] = name
        while identifier(offered[name]) in taken:
            offered[name] = f"host_{offered[name]}"
        taken.add(identifier(offered[name]))
    return offered


def image_message(tool: str, media: Sequence[Media]) -> Json:
    """A message that shows the model the images in a tool's result."""
    label = {"type": "input_text", "text": f'<tool_images tool="{tool}" />'}
    images = [{"type": "input_image", "image_url": m.data_url} for m in media if m.is_image]
    return {"type": "message", "role": "user", "content": [label, *images]}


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
    changes = item_changes(item.changes)
    return ToolStarted(item.id, "apply_patch", arguments, ", ".join(paths), changes=changes)


def _image_view(item: Item) -> ToolStarted:
    return ToolStarted(item.id, "read", {"path": item.path}, item.path, paths=(item.path,))


def _mcp_call(item: Item) -> ToolStarted:
    name, title = f"mcp__{item.server}__{item.tool}", f"{item.server}: {item.tool}"
    return ToolStarted(item.id, name, as_arguments(item.arguments), title)


def _subagent(item: Item) -> ToolStarted:
    name = "wait_agent" if item.tool == "wait" else re.sub("(?=[A-Z])", "_", item.tool).lower()
    return ToolStarted(item.id, name, {"prompt": item.prompt}, item.prompt or "")


def _activity(item: Item) -> ToolStarted:
    return ToolStarted(item.id, _ACTIVITIES[item.kind], {"agent": item.agent_path}, item.agent_path)


_TOOL_ITEMS: dict[str, Callable[[Item], ToolStarted]] = {
    "commandExecution": _command,
    "fileChange": _patch,
    "mcpToolCall": _mcp_call,
    "collabAgentToolCall": _subagent,
    "subAgentActivity": _activity,
    "webSearch": lambda item: ToolStarted(item.id, "web_search", {"query": item.query}, item.query),
    "imageView": _image_view,
    "imageGeneration": lambda item: ToolStarted(item.id, "image_generation"),
}


def is_tool(item: Item) -> bool:
    # The second kind of subagent reports its calls as activity, but also that it has finished.
    if item.type == "subAgentActivity":
        return isinstance(item.kind, str) and item.kind in _ACTIVITIES
    return item.type in _TOOL_ITEMS


def tool_started(item: Item) -> ToolStarted:
    return msgspec.structs.replace(_TOOL_ITEMS[item.type](item), subagent=item.subagent)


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
