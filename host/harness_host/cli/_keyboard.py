"""Asking the person at the terminal, without blocking the event loop."""

import os
import sys
import termios
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import anyio
import click

from harness_host import ALWAYS, ApprovalRequest
from harness_host._handlers import Always
from harness_host.cli._print import paint, print_line
from harness_host.cli._request_text import (
    APPROVAL_COLOUR,
    QUESTION_COLOUR,
    bar,
    describe,
    describe_questions,
)
from harness_protocol import Question, parse_answers

_LOCAL_MODES = 3  # The index of the local modes in the list that `tcgetattr` returns.
_DECISIONS: dict[str, bool | Always] = {
    "y": True,
    "yes": True,
    "a": ALWAYS,
    "always": ALWAYS,
    "n": False,
    "no": False,
    "": False,
}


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

    async def approve(self, request: ApprovalRequest) -> bool | Always:
        lines = "".join(f"{line}\n" for line in describe(request, fd=2))
        hint = paint("(a: always allow this same call) ", dim=True)
        prompt = bar(APPROVAL_COLOUR) + paint("Allow? [y/N] ", bold=True) + hint
        while True:
            reply = await self._read(lines + prompt)
            if (word := reply.strip().lower()) in _DECISIONS:
                return _DECISIONS[word]
            lines = ""

    async def ask(self, questions: Sequence[Question]) -> dict[str, str]:
        return {question.id: await self._ask_one(question) for question in questions}

    def restore(self) -> None:
        """Undo what the open prompt, if any, did to the terminal."""
        if self._modes is not None:
            termios.tcsetattr(self._fd, termios.TCSAFLUSH, self._modes)
            self._modes = None

    async def _ask_one(self, question: Question) -> str:
        edge = bar(QUESTION_COLOUR)
        lines = "".join(f"{line}\n" for line in describe_questions([question], fd=2))
        prompt = paint("Answer (hidden): " if question.is_secret else "Answer: ", bold=True)
        while True:
            reply = await self._read(f"{lines}{edge}{prompt}", echo=not question.is_secret)
            if not reply.strip() or parse_answers([question], reply)[question.id]:
                return reply
            lines = f"{edge}That is not one of the choices. An empty line skips the question.\n"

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
