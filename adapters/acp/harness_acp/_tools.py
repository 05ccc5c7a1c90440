"""The agent's tool calls, as our tool events. ACP reports each call in several partial updates."""

import difflib
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from harness_protocol import Approval, FileChange, Media, ToolKind, ToolStatus, events
from harness_protocol._acp import CallBegun, CallFields, ToolContent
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
# The kinds that say more than our name for them does.
_KINDS: dict[str | None, ToolKind] = {
    "delete": "delete",
    "move": "move",
    "search": "search",
    "think": "think",
}
ACTING = ("exec", "apply_patch")
_EXIT_KEYS = ("exit_code", "exitCode", "exit")

_ENDED = ("completed", "failed")
_NOT_ANSWERED = "it was stopped while it waited for permission"


class _Terminal:
    """A command's output and exit code, which Zed's extension puts in the `_meta` of updates."""

    def __init__(self) -> None:
        self.chunks: list[str] = []
        self.exit_code: int | None = None
        self._shown = 0

    def feed(self, meta: dict[str, Any] | None) -> None:
        match meta:
            case {"terminal_output": {"data": str(data)}} | {
                "terminal_output_delta": {"data": str(data)}
            }:
                self.chunks.append(data)
        match meta:
            case {"terminal_exit": {"exit_code": int(code)}}:
                self.exit_code = code

    def take_new(self) -> str:
        new, self._shown = self.chunks[self._shown :], len(self.chunks)
        return "".join(new)


class Call:
    """One tool call, with all that its updates have said so far.

    `id` is our own, since an agent may reuse its id once a call is over. `waiting` says that it
    has asked for permission, and has not been given it.
    """

    def __init__(self, id: str, first: CallFields) -> None:
        self.id, self.first, self.fields = id, first, first
        self.started = self.finished = self.asked = self.denied = self.overdue = False
        self.waiting = self.allowed = False
        self.shown = ""
        self.terminal = _Terminal()
        self.terminal.feed(first.meta)

    def merge(self, news: CallFields) -> None:
        if news is not self.first:
            self.terminal.feed(news.meta)
        changed = {name: v for name, v in msgspec.structs.asdict(news).items() if v is not None}
        self.fields = msgspec.structs.replace(self.fields, **changed)

    @property
    def name(self) -> str:
        """Our name for its kind where one fits, else the agent's."""
        fields = self.fields
        if self.mcp_name is not None:
            return self.mcp_name
        if fields.kind in _NAMES:
            return _NAMES[fields.kind]
        if isinstance(fields.raw_input, dict) and "command" in fields.raw_input:
            return "exec"  # `kind` is optional, and a rule against commands must still hold.
        return fields.name or self.first.title or "tool"

    @property
    def mcp_name(self) -> str | None:
        """The server and tool, if the agent marks this as an MCP call. Its kind may be any."""
        match self.first.meta, self.first.raw_input:
            case {"is_mcp_tool_call": True}, {"server": str(server), "tool": str(tool)}:
                return f"mcp__{server}__{tool}"
            case {"claudeCode": {"toolName": str(name)}}, _ if name.startswith("mcp__"):
                return name
        return None

    @property
    def subagent(self) -> str | None:
        """The call that started this one's subagent. Only claude-agent-acp tells it."""
        match self.first.meta:
            case {"claudeCode": {"parentToolUseId": str(parent)}}:
                return parent
        return None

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
        if self.terminal.chunks:
            return "".join(self.terminal.chunks)
        blocks = (item.content for item in self.fields.content or () if item.content)
        return "\n".join(filter(None, (block.words for block in blocks)))

    @property
    def changes(self) -> tuple[FileChange, ...] | UnsetType:
        diffs = (item for item in self.fields.content or () if item.type == "diff")
        return FileChange.to_show(_change(diff, self.fields.kind) for diff in diffs)

    def named_host_tool(self, tools: Iterable[str]) -> str | None:
        """The host tool that the agent's own name for the call spells, such as `mcp__host__x`."""
        if self.mcp_name is not None:
            return next((t for t in tools if self.mcp_name == f"mcp__{SERVER_NAME}__{t}"), None)
        if self.fields.kind not in (None, "other"):
            return None  # Such a title may be a command, which the model writes.
        labels = (self.fields.name, self.first.title, _gemini_name(self.fields.meta))
        for tool in tools:
            spelling = rf"(mcp[_.]+)?{SERVER_NAME}[_./:]+{re.escape(tool)}"
            if any(re.fullmatch(spelling, label or "") for label in labels):
                return tool
        return None

    def likely_host_tools(self, tools: Sequence[str]) -> list[str]:
        """The host tools that this may be a call of. ACP does not link it to an MCP request."""
        labels = f"{self.fields.name or ''} {self.first.title} {self.first.tool_call_id}"
        server = rf"{SERVER_NAME}[_./:]+" if _NAMES.get(self.fields.kind or "") in ACTING else ""
        if named := self.named_host_tool(tools):
            return [named]
        if self.mcp_name is not None:
            return []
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
            item_id=self.id,
            changes=self.changes,
        )

    def start_event(self) -> events.ToolStarted:
        return events.ToolStarted(
            self.id,
            self.name,
            self.arguments,
            self.fields.title or "",
            subagent=self.subagent,
            kind=_KINDS.get(self.fields.kind, UNSET),
            paths=tuple(place.path for place in self.fields.locations or ()) or UNSET,
            changes=self.changes,
        )

    def end_event(self, *, cut_short: bool) -> events.ToolFinished:
        raw = self.fields.raw_output
        code = _exit_code(raw) if self.terminal.exit_code is None else self.terminal.exit_code
        status: ToolStatus = "failed" if code or self.fields.status == "failed" else "completed"
        # Agents call a command that they killed `completed`, and any other stopped call `failed`.
        if cut_short and code is None and (self.name == "exec" or status == "failed"):
            status = "unknown"
        output = self.output
        if not output and raw is not None:
            output = raw if isinstance(raw, str) else msgspec.json.encode(raw).decode()
        blocks = (item.content for item in self.fields.content or () if item.content)
        media = tuple(Media(b.data, b.mime_type) for b in blocks if b.data and b.mime_type)
        made = () if self.name == "read" else media  # The host delivers media to the user.
        return events.ToolFinished(self.id, status, output, code, made, changes=self.changes)


def _gemini_name(meta: dict[str, Any] | None) -> str | None:
    """gemini-cli leaves the server out of a title."""
    match meta:
        case {"gemini-cli": {"mcp": {"server_name": server, "tool_name": tool}}}:
            return f"{server}/{tool}"
    return None


def _exit_code(raw: Any) -> int | None:
    """ACP has no field for it, and calls a command that failed `completed`."""
    while isinstance(raw, dict):
        if codes := [raw[key] for key in _EXIT_KEYS if type(raw.get(key)) is int]:
            return int(codes[0])
        raw = raw.get("metadata")
    return None


def _change(diff: ToolContent, kind: str | None) -> FileChange:
    """ACP shows a deleted file as an empty one, so we look for other signs."""
    marked = diff.meta.get("kind") if isinstance(diff.meta, dict) else None
    is_deleted = "delete" in (kind, marked) and not diff.new_text
    after = None if is_deleted else diff.new_text or ""
    # An agent may give only a part of the file, so we cannot number its lines.
    return msgspec.structs.replace(FileChange.between(diff.path, diff.old_text, after), line=None)


def _diff(change: ToolContent) -> str:
    old, new = (change.old_text or "").splitlines(), (change.new_text or "").splitlines()
    lines = difflib.unified_diff(old, new, change.path, change.path, lineterm="")
    return "".join(f"{line}\n" for line in lines)


class CallTracker:
    """Follows one turn's calls: each starts once its input is known, and ends at most once.

    The host reports the calls of its own tools, so we must not report them too. A call that looks
    like one of them is held back, and is dropped only if the host really served such a call. That
    way a native call cannot hide behind a host tool's name. `stopping` says that we have cancelled
    the turn.
    """

    def __init__(
        self,
        emit: Callable[[events.HarnessEvent], None],
        host_tools: Sequence[str],
        on_ran: Callable[[Call], None],
    ) -> None:
        self._emit, self._host_tools, self._on_ran = emit, host_tools, on_ran
        self._by_id: dict[str, Call] = {}
        self._all: list[Call] = []
        self._served: list[str] = []
        self._unexplained = self.stopping = False

    @property
    def ran_command(self) -> bool:
        return any(c.name == "exec" and not (c.denied or c.waiting) for c in self._all)

    @property
    def may_have_acted(self) -> bool:
        return self._unexplained or any(call.started and not call.denied for call in self._all)

    def is_new(self, news: CallFields) -> bool:
        known = self._by_id.get(news.tool_call_id)
        if known is None:
            return isinstance(news, CallBegun) or news.title is not None
        return known.finished and isinstance(news, CallBegun) and news != known.first

    def update(self, news: CallFields) -> None:
        call = self._add(news) if self.is_new(news) else self._by_id.get(news.tool_call_id)
        if call is None or (call.denied and news.status == "completed"):
            self._unexplained = True
        elif not call.finished:
            call.merge(news)
            self._advance(call)

    def asked(self, fields: CallFields) -> Call:
        """The call that the agent asks permission for. It may not have announced it."""
        call = self._by_id.get(fields.tool_call_id)
        if call is None or call.finished:
            call = self._add(fields)
        call.merge(fields)
        call.asked = True
        if not call.named_host_tool(self._host_tools):
            self._start(call)
        return call

    def parent_of(self, call: Call) -> Call | None:
        """The call that started this one's subagent."""
        return self._by_id.get(call.subagent or "")

    def deny(self, call: Call, reason: str) -> None:
        if not call.finished:
            self._start(call)
            call.finished = call.denied = True
            self._emit(events.ToolFinished(call.id, "denied", reason))

    def served(self, tool: str) -> str | None:
        """Hear that the host was called over MCP. Returns the calling subagent, if that is sure."""
        self._served.append(tool)
        callers = {c.subagent for c in self._all if not c.finished and c.named_host_tool([tool])}
        return callers.pop() if len(callers) == 1 else None

    def tick(self) -> None:
        """Start the calls that have shown no input for two ticks: some agents never show any."""
        for call in self._all:
            if call.fields.raw_input is None and not (call.finished or self._looks_ours(call)):
                if call.overdue:
                    self._start(call)
                call.overdue = True

    def end(self) -> None:
        """Deny the calls that still wait, and start those held back, which end as `unknown`."""
        for call in self._all:
            if call.waiting:
                self.deny(call, _NOT_ANSWERED)
            elif not call.finished:
                call.finished = self._was_ours(call)  # That holds only once, and we may end twice.
                if not call.finished:
                    self._start(call)

    def _add(self, fields: CallFields) -> Call:
        id = fields.tool_call_id
        call = Call(f"{id}#{len(self._all)}" if id in self._by_id else id, fields)
        self._by_id[id] = call
        self._all.append(call)
        return call

    def _advance(self, call: Call) -> None:
        if call.waiting and call.fields.status == "failed":
            self.deny(call, _NOT_ANSWERED)
        elif call.fields.status in _ENDED:
            call.finished, call.waiting = True, False
            if not self._was_ours(call):
                self._start(call)
                self._emit(call.end_event(cut_short=self.stopping))
                self._on_ran(call)
        else:
            self._show_progress(call)

    def _show_progress(self, call: Call) -> None:
        working = call.fields.status == "in_progress"
        has_output = call.terminal.chunks or call.output
        shows_work = working and (has_output or call.fields.raw_input is not None)
        if (call.has_input or shows_work) and not self._looks_ours(call):
            self._start(call)
        if call.started and (working or call.terminal.chunks):
            self._stream_output(call)

    def _start(self, call: Call) -> None:
        if not call.started:
            call.started = True
            self._emit(call.start_event())

    def _stream_output(self, call: Call) -> None:
        """A terminal's updates each add to the output. Any other update repeats all of it."""
        if call.terminal.chunks:
            if new := call.terminal.take_new():
                self._emit(events.ToolOutput(call.id, new))
        elif (output := call.output) != call.shown:
            self._emit(events.ToolOutput(call.id, output.removeprefix(call.shown)))
            call.shown = output

    def _looks_ours(self, call: Call) -> bool:
        return not call.started and bool(call.likely_host_tools(self._host_tools))

    def _was_ours(self, call: Call) -> bool:
        tools = [] if call.started else call.likely_host_tools(self._served)
        if tools:
            self._served.remove(max(tools, key=len))
        return bool(tools)
