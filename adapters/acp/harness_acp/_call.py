"""One tool call of the agent: what is known of it so far, and what that means to us."""

import difflib
import re
import shlex
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from harness_acp._wire import CallFields, ToolContent
from harness_protocol import Approval, Media, ToolStatus, events
from harness_protocol.mcp_tools import SERVER_NAME

_NAMES = {
    "execute": "exec",
    "edit": "apply_patch",
    "delete": "apply_patch",
    "move": "apply_patch",
    "read": "read",
    "search": "read",
    "fetch": "web_search",
}
ACTING = ("exec", "apply_patch")
_EXIT_KEYS = ("exit_code", "exitCode", "exit")


class Call:
    """`id` is ours, since an agent may use its own again once a call is over."""

    def __init__(self, id: str, first: CallFields) -> None:
        self.id, self.first, self.fields = id, first, first
        self.started = self.finished = self.asked = self.denied = self.overdue = False
        self.shown = ""

    def merge(self, news: CallFields) -> None:
        changed = {name: v for name, v in msgspec.structs.asdict(news).items() if v is not None}
        self.fields = msgspec.structs.replace(self.fields, **changed)

    @property
    def name(self) -> str:
        """Our name for its kind where one fits, else the agent's."""
        fields = self.fields
        if fields.kind in _NAMES:
            return _NAMES[fields.kind]
        if isinstance(fields.raw_input, dict) and "command" in fields.raw_input:
            return "exec"  # `kind` is optional, and a rule against commands must still hold.
        return fields.name or self.first.title or "tool"

    @property
    def has_input(self) -> bool:
        """False while the model is still writing the arguments. opencode knows `cwd` earlier."""
        given = self.fields.raw_input
        return bool(given.keys() - {"cwd"} if isinstance(given, dict) else given)

    @property
    def arguments(self) -> dict[str, Any]:
        """The raw input. For an agent that shows none, what the title and locations tell."""
        fields = self.fields
        if self.has_input:
            given = fields.raw_input
            return given if isinstance(given, dict) else {"input": given}
        if fields.kind == "execute" and fields.title:
            return {"command": fields.title}
        return {"paths": [place.path for place in fields.locations]} if fields.locations else {}

    @property
    def output(self) -> str:
        blocks = (item.content for item in self.fields.content or () if item.content)
        return "\n".join(filter(None, (block.words for block in blocks)))

    def named_host_tool(self, tools: Iterable[str]) -> str | None:
        """The host tool that the agent's own name for the call spells, such as `mcp__host__x`."""
        if self.fields.kind not in (None, "other"):
            return None  # Such a title may be a command, which the model writes.
        labels = (self.fields.name, self.first.title, _gemini_name(self.fields.meta))
        for tool in tools:
            spelling = rf"(mcp[_.]+)?{SERVER_NAME}[_./:]+{re.escape(tool)}"
            if any(re.fullmatch(spelling, label or "") for label in labels):
                return tool
        return None

    def likely_host_tools(self, tools: Sequence[str]) -> list[str]:
        """Those that it may be a call of. ACP does not link a call to its MCP request."""
        labels = f"{self.fields.name or ''} {self.first.title} {self.first.tool_call_id}"
        server = rf"{SERVER_NAME}[_./:]+" if _NAMES.get(self.fields.kind or "") in ACTING else ""
        if named := self.named_host_tool(tools):
            return [named]
        return [
            tool
            for tool in tools
            if re.search(rf"(?<![^\W_]){server}{re.escape(tool)}(?![^\W_])", labels)
        ]

    def approval(self) -> Approval:
        arguments, title = self.arguments, self.fields.title
        command = arguments.get("command", title) if self.name == "exec" else None
        if isinstance(command, list):
            command = shlex.join(map(str, command))
        diffs = (_diff(item) for item in self.fields.content or () if item.type == "diff")
        return Approval(
            tool=self.name,
            arguments=arguments,
            command=None if command is None else str(command),
            diff="".join(diffs) or None,
            reason=None if title == command else title,
        )

    def start_event(self) -> events.ToolStarted:
        return events.ToolStarted(self.id, self.name, self.arguments, self.fields.title or "")

    def end_event(self) -> events.ToolFinished:
        raw = self.fields.raw_output
        code = _exit_code(raw)
        status: ToolStatus = "failed" if code or self.fields.status == "failed" else "completed"
        output = self.output
        if not output and raw is not None:
            output = raw if isinstance(raw, str) else msgspec.json.encode(raw).decode()
        blocks = (item.content for item in self.fields.content or () if item.content)
        media = tuple(Media(b.data, b.mime_type) for b in blocks if b.data and b.mime_type)
        made = () if self.name == "read" else media  # The host delivers media to the user.
        return events.ToolFinished(self.id, status, output, code, made)


def _gemini_name(meta: dict[str, Any] | None) -> str | None:
    """gemini-cli leaves the server out of a title."""
    match meta:
        case {"gemini-cli": {"mcp": {"server_name": server, "tool_name": tool}}}:
            return f"{server}/{tool}"
    return None


def _exit_code(raw: Any) -> int | None:
    """ACP has no field for it, and calls a command that failed `completed`."""
    if not isinstance(raw, dict):
        return None
    codes = (raw[key] for key in _EXIT_KEYS if type(raw.get(key)) is int)
    return next(codes, _exit_code(raw.get("metadata")))


def _diff(change: ToolContent) -> str:
    old, new = (change.old_text or "").splitlines(), change.new_text.splitlines()
    lines = difflib.unified_diff(old, new, change.path, change.path, lineterm="")
    return "".join(f"{line}\n" for line in lines)
