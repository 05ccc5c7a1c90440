"""The live display of a turn in a terminal.

Finished output scrolls up as usual. Work in progress is redrawn in place at the bottom of the
screen, in an area that this module calls the foot.
"""

import os
import sys
import time
from typing import TextIO

import anyio
from msgspec.structs import replace
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.segment import SegmentLines
from rich.spinner import Spinner
from rich.text import Text

from harness_host.cli import _widgets
from harness_host.cli._changes import print_changes
from harness_host.cli._print import safe
from harness_host.cli._progress import Progress
from harness_protocol import TurnResult, events

_FRAME_SECONDS = 0.08
_KEPT_CHARACTERS = 2000  # Of a running tool's output and of unfinished reasoning, for the foot.


class Screen(Progress):
    """The progress display that draws a turn's reasoning, plan and tools on stderr.

    If stdout is a terminal too, pass it as `stream`, and messages are written there as they arrive.
    Without it, the only messages drawn are commentary, and the caller prints the answer.
    """

    def __init__(self, stream: TextIO | None) -> None:
        super().__init__()
        self._stream = stream
        self._console = Console(
            file=sys.stderr,
            force_terminal=sys.stderr.isatty(),
            color_system=None if os.environ.get("NO_COLOR") or not sys.stderr.isatty() else "auto",
            # While the foot shows, log lines and what tools print pass through here.
            soft_wrap=True,
            markup=False,
            emoji=False,
            highlight=False,
        )
        self._spinner = Spinner("dots", style="cyan")
        self._live: Live | None = None
        self._begin()

    def _begin(self) -> None:
        self.answered = False
        self._began = time.monotonic()
        self._doing = "Working"
        self._waiting: str | None = None
        self._paused = self._interrupting = self._mid_line = False
        self._block: str | None = None  # A blank line goes between blocks.
        self._plan: events.PlanUpdated | None = None
        self._plan_printed = False
        self._reasoning: list[str] = []
        self._reasoning_id = ""
        self._running: dict[str, events.ToolStarted] = {}
        self._subagents: dict[str, int] = {}
        self._output: dict[str, str] = {}
        self._streamed: dict[str, list[str]] = {}

    def show(self, event: events.Event) -> None:
        self._paused = False
        match event:
            case events.TurnStarted():
                self._begin()
            case events.ReasoningDelta():
                self._think(event)
            case events.TextDelta() if self._stream:
                self._write(event.item_id, event.text)
            case events.Message():
                self._finish_message(event)
            case events.MessageDiscarded() if self._streamed.pop(event.item_id, None):
                self._print("note", _widgets.aside("(The text above was withdrawn.)"))
            case events.PlanUpdated():
                self._settle()
                self._plan, self._plan_printed = event, False
            case events.ToolStarted():
                self._settle()
                self._running[event.item_id] = self._numbered(event)
            case events.ToolOutput():
                output = self._output.get(event.item_id, "") + event.text
                self._output[event.item_id] = output[-_KEPT_CHARACTERS:]
            case events.ToolFinished():
                self._finish_tool(event)
            case events.ApprovalRequested() | events.InputRequested():
                self._settle()
            case events.Compaction(phase="started"):
                self._doing = "Compacting the history"
            case events.Compaction():
                self._doing = "Working"
                self._print("note", _widgets.aside("The history was compacted."))
            case events.Notice():
                self.warn(event.message)
            case events.TurnEnded():
                self._print_plan()
                if event.result.text and not self._stream:
                    self._open("answer")

    def warn(self, message: str) -> None:
        self._print("note", _widgets.warning(message))

    async def animate(self) -> None:
        while self._console.is_interactive:
            await anyio.sleep(_FRAME_SECONDS)
            if not (self._paused or self._mid_line):
                self._draw_foot()

    def waiting(self, label: str | None) -> None:
        self._waiting, self._paused = label, False

    def interrupting(self) -> None:
        self._interrupting = True
        self._end_line()

    def pause(self) -> None:
        self._paused = True
        self._hide_foot()
        self._settle()

    def make_room(self) -> None:
        self._open(f"prompt {time.monotonic()}")
        self.pause()

    def sum_up(self, result: TurnResult, *, timed: bool) -> None:
        if result.diff:
            self._open("changes")
            print_changes(result.diff, err=True)
        if result.runtime_version or result.status != "failed":
            seconds = time.monotonic() - self._began if timed else None
            self._print("summary", _widgets.summary(result, seconds))

    def _think(self, delta: events.ReasoningDelta) -> None:
        self._end_line()
        if delta.item_id != self._reasoning_id:
            self._settle()
        self._reasoning_id = delta.item_id
        ended, newline, rest = delta.text.rpartition("\n")
        self._reasoning.append(ended)
        if newline:
            self._settle()
        self._reasoning.append(rest)

    def _write(self, item_id: str, text: str) -> None:
        assert self._stream
        if not text:
            return
        if self._block != item_id or self._reasoning:
            self._print_plan()
            self._open(item_id)
        self._hide_foot()
        self._streamed.setdefault(item_id, []).append(text)
        self._stream.write(safe(text))
        self._stream.flush()
        self._mid_line = not text.endswith("\n")

    def _finish_message(self, message: events.Message) -> None:
        if self._stream:
            if message.text.strip() not in "".join(self._streamed.get(message.item_id, ())):
                self._write(f"{message.item_id} as corrected", message.text)
            self._streamed.pop(message.item_id, None)
            self.answered |= message.phase == "final"
            self._end_line()
        elif message.phase == "commentary":
            self._print(message.item_id, Text(safe(message.text)))

    def _finish_tool(self, finished: events.ToolFinished) -> None:
        # Whoever attaches in the middle of a turn may have missed the start.
        unseen = events.ToolStarted(finished.item_id, finished.name, subagent=finished.subagent)
        started = self._running.pop(finished.item_id, None) or self._numbered(unseen)
        streamed = self._output.pop(finished.item_id, "")
        self._print("tools", _widgets.finished_tool(started, finished, finished.output or streamed))

    def _numbered(self, started: events.ToolStarted) -> events.ToolStarted:
        """The event with a small number for its subagent, whose own id is long and says nothing."""
        if started.subagent is None:
            return started
        number = self._subagents.setdefault(started.subagent, len(self._subagents) + 1)
        return replace(started, subagent=str(number))

    def _print_plan(self) -> None:
        """Print the plan for good, before a message or at the end. Until then it is in the foot."""
        if self._plan and not self._plan_printed:
            self._plan_printed = True
            self._print("plan", _widgets.checklist(self._plan))

    def _print(self, block: str, renderable: RenderableType) -> None:
        self._open(block)
        self._console.print(renderable, soft_wrap=False)

    def _open(self, block: str) -> None:
        self._settle()
        if self._block not in (None, block):
            self._console.line()
        self._block = block

    def _settle(self) -> None:
        """Finish the line of text or reasoning that is under way."""
        self._end_line()
        reasoning = "".join(self._reasoning)
        self._reasoning.clear()
        if reasoning.strip():
            self._print("reasoning", _widgets.reasoning(reasoning))

    def _end_line(self) -> None:
        if self._mid_line:
            self._mid_line = False
            self._console.line()

    def _draw_foot(self) -> None:
        # `_hide_foot` drops the old `Live`, because a restarted one would erase as many lines as it
        # last drew.
        self._live = self._live or Live(
            console=self._console, get_renderable=self._foot, auto_refresh=False, transient=True
        )
        self._live.start()
        self._live.refresh()

    def _hide_foot(self) -> None:
        if self._live is not None:
            self._live.stop()
            self._live = None

    def _foot(self) -> RenderableType:
        parts: list[RenderableType] = []
        if reasoning := "".join(self._reasoning)[-_KEPT_CHARACTERS:].strip():
            parts += [Text()] if self._block not in (None, "reasoning") else []
            parts.append(_widgets.reasoning(reasoning))
        if self._running and self._block not in (None, "tools"):
            parts.append(Text())
        for item_id, started in self._running.items():
            parts.append(_widgets.running_tool(started, self._output.get(item_id, "")))
        if self._plan and not self._plan_printed:
            parts += [Text(), _widgets.checklist(self._plan)]
        if parts or self._block:
            parts.append(Text())
        doing = self._waiting or self._doing
        if self._interrupting:
            doing = "Stopping. Ctrl-C again leaves at once"
        self._spinner.update(
            text=_widgets.aside(f"{doing} · {time.monotonic() - self._began:.0f} s")
        )
        # Keep the foot shorter than the screen, since lines that scroll off cannot be erased.
        lines = self._console.render_lines(Group(*parts, self._spinner), pad=False)
        return SegmentLines(lines[-max(1, self._console.height - 2) :], new_lines=True)
