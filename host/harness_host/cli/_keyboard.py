"""Asking the person at the terminal, without blocking the event loop."""

import json
import os
import sys
import termios
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import anyio
import click

from harness_host import ApprovalRequest
from harness_host.cli._print import one_line, paint, print_line, safe
from harness_protocol import Question, format_questions, parse_answers

_DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
_LOCAL_MODES = 3  # The index of the local modes in the list that `tcgetattr` returns.


class Keyboard:
    """Asks for approvals and answers, prompting on stderr and reading from the terminal.

    The terminal's settings are restored even if a prompt is cancelled.
    """

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._modes: list[Any] | None = None

    @classmethod
    def find(cls) -> "Keyboard | None":
        """The terminal that the user watches, even if stdin is a pipe. None if there is none."""
        if not sys.stderr.isatty():
            return None
        if os.isatty(0):
            return cls(0)
        with suppress(OSError):
            return cls(os.open("/dev/tty", os.O_RDONLY))
        return None

    async def approve(self, request: ApprovalRequest) -> bool:
        bar = paint("┃ ", fg="yellow")
        lines = "".join(f"{bar}{line}\n" for line in _describe(request))
        while True:
            reply = await self._read(f"{lines}{bar}{paint('Allow? [y/N] ', bold=True)}")
            if (word := reply.strip().lower()) in ("y", "yes", "n", "no", ""):
                return word.startswith("y")
            lines = ""

    async def ask(self, questions: Sequence[Question]) -> dict[str, str]:
        return {question.id: await self._ask_one(question) for question in questions}

    def restore(self) -> None:
        """Undo what the open prompt, if any, did to the terminal."""
        if self._modes is not None:
            termios.tcsetattr(self._fd, termios.TCSAFLUSH, self._modes)
            self._modes = None

    async def _ask_one(self, question: Question) -> str:
        bar = paint("┃ ", fg="cyan")
        lines = "".join(f"{bar}{line}\n" for line in _lines(format_questions([question])))
        prompt = paint("Answer (hidden): " if question.is_secret else "Answer: ", bold=True)
        while True:
            reply = await self._read(f"{lines}{bar}{prompt}", echo=not question.is_secret)
            if not reply.strip() or parse_answers([question], reply)[question.id]:
                return reply
            lines = f"{bar}That is not one of the choices. An empty line skips the question.\n"

    async def _read(self, prompt: str, *, echo: bool = True) -> str:
        """One line, or nothing at the end of input."""
        self._modes = termios.tcgetattr(self._fd)
        modes = list(self._modes)
        if not echo:
            modes[_LOCAL_MODES] &= ~termios.ECHO
        line = b""
        try:
            # The flush drops what was typed earlier, which cannot be an answer to this.
            termios.tcsetattr(self._fd, termios.TCSAFLUSH, modes)
            click.echo(prompt, nl=False, err=True)
            await anyio.wait_readable(self._fd)
            line = os.read(self._fd, 65536)
        finally:
            self.restore()
            if not (echo and line.endswith(b"\n")):
                print_line(err=True)
        return line.decode(errors="replace").removesuffix("\n")


def _describe(request: ApprovalRequest) -> Iterator[str]:
    """All of the request, uncut: nobody can consent to what they were not shown."""
    yield paint(f"{one_line(request.tool)} needs your approval", bold=True)
    if request.reason:
        yield from (paint(line, dim=True) for line in _lines(request.reason))
    if request.command:
        yield from _lines("$ " + request.command.replace("\n", "\n  "))
    if request.diff:
        yield from (paint(line, fg=_DIFF_COLOURS.get(line[:1])) for line in _lines(request.diff))
    if request.arguments and not (request.command or request.diff):
        yield from _lines(json.dumps(request.arguments, indent=2, ensure_ascii=False))


def _lines(text: str) -> list[str]:
    return safe(text).rstrip("\n").split("\n")
