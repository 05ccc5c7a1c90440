"""How a request looks on a terminal. Its text is the model's, and so is not to be trusted."""

import json
import os
from collections.abc import Iterable, Iterator
from typing import Any

from harness_host import ApprovalRequest, InputRequest
from harness_host.cli._changes import DIFF_COLOURS
from harness_host.cli._print import paint, visible
from harness_protocol import Question, format_questions

APPROVAL_COLOUR, QUESTION_COLOUR = "yellow", "cyan"
_BAR = "┃ "

_Part = tuple[str, dict[str, Any]]  # Some lines, and their style.


def bar(colour: str) -> str:
    return paint(_BAR, fg=colour)


def describe(request: ApprovalRequest | InputRequest, *, fd: int) -> list[str]:
    """All of the request, uncut: nobody can consent to what they were not shown.

    The lines are painted, and fit the terminal at `fd` if there is one.
    """
    if isinstance(request, ApprovalRequest):
        return list(_barred(_approval_parts(request), APPROVAL_COLOUR, fd))
    return describe_questions(request.questions, fd=fd)


def describe_questions(questions: Iterable[Question], *, fd: int) -> list[str]:
    text = format_questions(list(questions)).rstrip("\n")
    return list(_barred([(text, {})], QUESTION_COLOUR, fd))


def describe_with_commands(request: ApprovalRequest | InputRequest, *, fd: int) -> list[str]:
    """As `describe`, followed by the commands that answer the request."""
    commands = (paint(f"To {verb}: ", dim=True) + line for verb, line in _commands(request).items())
    return [*describe(request, fd=fd), *commands]


def how_to_answer(request: ApprovalRequest | InputRequest) -> str:
    """The commands that answer the request, for use in a sentence."""
    return " or ".join(f"`{line}`" for line in _commands(request).values())


def _commands(request: ApprovalRequest | InputRequest) -> dict[str, str]:
    verbs = ("answer",) if isinstance(request, InputRequest) else ("approve", "deny")
    return {verb: f"harness-host requests {verb} {request.id}" for verb in verbs}


def _approval_parts(request: ApprovalRequest) -> Iterator[_Part]:
    yield f"{' '.join(request.tool.split())} needs your approval", {"bold": True}
    if request.reason:  # Labelled and indented, so that it cannot pose as the command.
        yield "Reason: " + request.reason.strip().replace("\n", "\n  "), {"dim": True}
    arguments = dict(request.arguments)
    if request.command:
        yield "$ " + request.command.rstrip("\n").replace("\n", "\n  "), {}
        if arguments.get("command") == request.command:
            del arguments["command"]
    if arguments:
        yield json.dumps(arguments, indent=2, ensure_ascii=False), {}
    for line in request.diff.rstrip("\n").split("\n") if request.diff else ():
        yield line, {"fg": DIFF_COLOURS.get(line[:1])}


def _barred(parts: Iterable[_Part], colour: str, fd: int) -> Iterator[str]:
    """Each line behind a bar. If the terminal wrapped one, its end could pose as our own text."""
    width = (os.get_terminal_size(fd).columns if os.isatty(fd) else 0) - len(_BAR)
    for text, style in parts:
        for line in map(visible, text.split("\n")):
            for piece in _fold(line, width) if width > 1 else [line]:
                yield bar(colour) + (paint(piece, **style) if style else piece)


def _fold(line: str, width: int) -> list[str]:
    from rich.cells import chop_cells  # rich is slow to import.

    return chop_cells(line.expandtabs(4), width) or [""]
