"""One tool call as an editor shows it, from its start or its request for approval to its end."""

import json
import re
from collections.abc import Iterator
from typing import Any

from harness_host._acp import _diffs
from harness_host._acp._blocks import fenced, media_blocks, said, visible
from harness_protocol import Approval, FileChange, ToolKind
from harness_protocol import _acp as acp
from harness_protocol.events import ToolFinished, ToolStarted

RUNNING_CHARACTERS = 8 << 10
FINAL_CHARACTERS = 64 << 10
# Each update repeats the output before it. So a call may send this much, and from then on only a
# few times as much as the tool prints.
_FREE_CHARACTERS = 64 << 10
_TIMES_OVER = 4

_KINDS: dict[str, ToolKind] = {
    "exec": "execute",
    "apply_patch": "edit",
    "read": "read",
    "web_search": "fetch",
}
_VERBS = {
    "read": "Read",
    "edit": "Edit",
    "delete": "Delete",
    "move": "Move",
    "search": "Search",
    "fetch": "Look up",
}
# ACP has no status for these, so they fail, and say why.
_ENDINGS = {
    "denied": "Denied: this call did not run.",
    "unknown": "The outcome of this call is unknown: it may or may not have taken effect.",
}
_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


class Call:
    """What an editor has been told of one tool call. Each method gives the next update, if any.

    `started` is made up from the approval while the call has only been asked about.
    """

    def __init__(self, id: str, started: ToolStarted, cwd: str) -> None:
        self.id, self._started, self._cwd = id, started, cwd
        self.is_denied = self._is_announced = self._is_behind = False
        self._owner = self._tail = ""
        self._changes: tuple[FileChange, ...] = ()
        self._printed, self._credit = 0, _FREE_CHARACTERS

    @staticmethod
    def asked_by(id: str, approval: Approval, cwd: str) -> "Call":
        title = approval.command or ""
        return Call(id, ToolStarted(id, approval.tool, approval.arguments, title), cwd)

    def start(self, started: ToolStarted, owner: str, *, is_waiting: bool) -> acp.Update:
        """`owner` is the start of the title, which names the subagent that makes the call."""
        self._started, self._owner = started, owner
        self._changes = started.changes or self._changes
        return self._whole("pending" if is_waiting or self.is_denied else "in_progress")

    def ask(self, approval: Approval) -> acp.Update:
        self._changes = approval.changes or self._changes
        return self._whole("pending")

    def go_on(self) -> acp.Update:
        return acp.CallChanged(self.id, status="in_progress", content=self._running_content())

    def add_output(self, text: str) -> list[acp.Update]:
        self._tail = (self._tail + text)[-RUNNING_CHARACTERS:]
        self._printed += len(text)
        self._credit += _TIMES_OVER * len(text)
        self._is_behind = True
        cost = len(self._tail) + sum(map(len, _texts(self._changes)))
        if self._credit < cost:
            return []
        self._credit -= cost
        return self.flush()

    def flush(self) -> list[acp.Update]:
        was_behind, self._is_behind = self._is_behind, False
        return [self.go_on()] if was_behind else []

    def finish(self, end: ToolFinished) -> acp.Update:
        self._changes = end.changes or self._changes
        content = list(_diffs.diffs(self._changes, self._cwd))
        if end.status in _ENDINGS:
            content.append(said(_ENDINGS[end.status]))
        content += _output(_shortened(end.output) if end.output else self._latest_output())
        if end.exit_code:
            content.append(said(f"Exit code {end.exit_code}"))
        content += (acp.ToolContent("content", block) for block in media_blocks(end.media))
        facts = {
            "status": end.status if end.status in _ENDINGS else None,
            "exitCode": end.exit_code,
        }
        return acp.CallChanged(
            self.id,
            title=self._title(),
            kind=self._kind(),
            status="completed" if end.status == "completed" else "failed",
            content=tuple(content),
            locations=self._locations(),
            raw_output={name: fact for name, fact in facts.items() if fact is not None} or None,
        )

    def for_approval(self, approval: Approval) -> acp.CallFields:
        """The call with all that the person would consent to, uncut.

        That can differ from the call as it started, since a hook may change the arguments.
        """
        changes = approval.changes or self._changes
        content = list(_diffs.diffs(changes, self._cwd))
        if approval.diff and not changes:
            content.append(fenced(visible(approval.diff), "diff"))
        title = self._title()
        if approval.command:
            content.append(fenced(visible(approval.command), "" if changes else "sh"))
            title = title if changes else self._owner + visible(approval.command)
        shown = [approval.command or "", *_texts(changes)]
        if rest := {k: v for k, v in approval.arguments.items() if not _is_among(v, shown)}:
            content.append(fenced(visible(json.dumps(rest, indent=2, ensure_ascii=False)), "json"))
        if approval.reason:  # It is labelled, since the model may have written it.
            content.append(fenced(visible(f"Reason: {approval.reason}")))
        return acp.CallFields(
            self.id,
            title=title,
            name=self._started.name,
            kind=self._kind(),
            status="pending",
            content=tuple(content),
            locations=self._locations(),
            raw_input=approval.arguments,
        )

    def _whole(self, status: str) -> acp.Update:
        update = acp.CallChanged if self._is_announced else acp.CallBegun
        self._is_announced = True
        return update(
            self.id,
            title=self._title(),
            name=self._started.name,
            kind=self._kind(),
            status=status,
            content=self._running_content() or None,
            locations=self._locations(),
            raw_input=self._started.arguments,
        )

    def _kind(self) -> ToolKind:
        started = self._started
        if self._changes:
            return _diffs.kind_of(self._changes)
        return started.kind or (_KINDS.get(started.name, "other") if started.native else "other")

    def _title(self) -> str:
        started, kind = self._started, self._kind()
        paths = [change.path for change in self._changes] or started.paths or ()
        if paths and kind in ("read", "edit", "delete", "move"):
            names = dict.fromkeys(_diffs.relative(path, self._cwd) for path in paths)
            is_new = bool(self._changes) and all(c.old_text is None for c in self._changes)
            title = f"{'Create' if is_new else _VERBS[kind]} {', '.join(names)}"
        elif kind == "execute" or not started.title:
            title = started.title or started.name
        else:
            title = f"{_VERBS.get(kind, started.name)}: {started.title.splitlines()[0]}"
        return self._owner + visible(title)

    def _locations(self) -> tuple[acp.Location, ...] | None:
        return _diffs.locations(self._changes, self._started.paths or (), self._cwd) or None

    def _running_content(self) -> tuple[acp.ToolContent, ...]:
        return (*_diffs.diffs(self._changes, self._cwd), *_output(self._latest_output()))

    def _latest_output(self) -> str:
        earlier = self._printed - len(self._tail)
        return f"{_left_out(earlier)}\n{self._tail}" if earlier else self._tail


def _output(text: str) -> list[acp.ToolContent]:
    return [fenced(_TERMINAL_CODES.sub("", text))] if text.strip() else []


def _shortened(text: str) -> str:
    if (excess := len(text) - FINAL_CHARACTERS) <= 0:
        return text
    half = FINAL_CHARACTERS // 2
    return f"{text[:half]}\n{_left_out(excess)}\n{text[-half:]}"


def _left_out(count: int) -> str:
    return f"[{count:,} characters are left out]"


def _texts(changes: tuple[FileChange, ...]) -> Iterator[str]:
    for change in changes:
        yield from (change.path, change.old_text or "", change.new_text or "")


def _is_among(value: Any, shown: list[str]) -> bool:
    """Whether an argument would only repeat what the person is shown already."""
    if isinstance(value, list):
        return bool(value) and all(_is_among(each, shown) for each in value)
    return bool(value) and value in shown
