"""How each part of a turn looks. Every string becomes a `Text`, so none is read as markup."""

import re

import click
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from harness_host.cli._print import dollars, one_line, safe, to_json
from harness_protocol import TurnResult, events

_OUTPUT_LINES = 5
_LINE_CHARACTERS = 500  # More than a terminal shows, and little enough to lay out quickly.
_STEPS = {  # A mark, its style, and the style of the text.
    "completed": ("✓", "green", ""),
    "in_progress": ("▸", "cyan", "bold"),
    "pending": ("○", "dim", "dim"),
}
_TOOLS = {  # A mark, its style, and a word.
    "completed": ("✓", "green", ""),
    "failed": ("✗", "red", "failed"),
    "denied": ("✗", "yellow", "denied"),
    "unknown": ("?", "yellow", "did not finish"),
}


def aside(text: str) -> Text:
    return Text(safe(text), "dim")


def reasoning(text: str) -> Text:
    plain = re.sub(r"(?m)^\*\*(.+)\*\*$", r"\1", text)  # Summaries come with Markdown headings.
    return Text(safe(plain.strip("\n")), "dim italic")


def warning(message: str) -> RenderableType:
    return _marked(Text("!", "yellow"), Text(safe(message), "yellow"))


def checklist(plan: events.PlanUpdated) -> RenderableType:
    rows: list[RenderableType] = [Text("Plan", "bold")]
    if plan.text:
        rows.append(Text(safe(plan.text.strip())))
    for step in plan.steps:
        mark, mark_style, style = _STEPS[step.status]
        rows.append(_marked(Text(mark, mark_style), Text(one_line(step.text), style)))
    return Group(*rows)


def running_tool(started: events.ToolStarted, output: str) -> RenderableType:
    return Group(_marked(Text("▸", "cyan"), _title(started)), *_tail(output))


def finished_tool(
    started: events.ToolStarted, finished: events.ToolFinished, output: str
) -> RenderableType:
    mark, style, word = _TOOLS[finished.status]
    if finished.exit_code and finished.status != "denied":
        mark, style, _ = _TOOLS["failed"]
        word = f"exit {finished.exit_code}"
    title = Text.assemble(_title(started), (f"  {word}" if word else "", style))
    return Group(_marked(Text(mark, style), title), *_tail(output))


def summary(result: TurnResult, seconds: float | None) -> Text:
    usage = result.usage
    facts = [
        None if result.status == "completed" else result.status,
        "no reply, on purpose" if result.silent else None,
        result.model,
        " ".join(filter(None, (result.runtime, result.runtime_version))),
        None if seconds is None else f"{seconds:.1f} s",
        usage.input_tokens
        and f"{usage.input_tokens:,} tokens in, {usage.output_tokens or 0:,} out",
        None if usage.cost_usd is None else dollars(usage.cost_usd),
    ]
    return aside(" · ".join(str(fact) for fact in facts if fact))


def _marked(mark: Text, text: Text) -> RenderableType:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    grid.add_row(mark, text)
    return grid


def _title(started: events.ToolStarted) -> Text:
    detail = started.title.strip() or (to_json(started.arguments) if started.arguments else "")
    if len(detail) > _LINE_CHARACTERS:
        detail = detail[:_LINE_CHARACTERS] + "…"
    name = "$" if started.name == "exec" else one_line(started.name[:_LINE_CHARACTERS])
    detail = " " + safe(detail).replace("\n", " ↵ ") if detail else ""
    caller = "" if started.subagent is None else f"[subagent {one_line(started.subagent)}] "
    return Text.assemble((caller, "magenta"), (name, "bold"), detail)


def _tail(output: str) -> list[RenderableType]:
    lines = output.rstrip().splitlines()
    if len(lines) > _OUTPUT_LINES + 1:
        lines[:-_OUTPUT_LINES] = ["…"]
    texts = (safe(click.unstyle(line[:_LINE_CHARACTERS])) for line in lines)
    return [
        Padding(Text(text, "dim", no_wrap=True, overflow="ellipsis"), (0, 0, 0, 2), expand=False)
        for text in texts
    ]
