"""`exec`: a shell command, with bounded time and output, that leaves no process behind."""

import codecs
import os
import shutil
from collections.abc import Callable
from typing import IO, Annotated

import anyio

from harness_embedded._tools._native import (
    MAX_OUTPUT_CHARS,
    CallContext,
    NativeResult,
    NativeTool,
    described,
)
from harness_protocol import Approval
from harness_protocol.transport import Child

MAX_STREAMED_CHARS = 1 << 20
_HALF = MAX_OUTPUT_CHARS // 2


class Exec(NativeTool):
    """Run a shell command in the workspace. It has no input, and what it starts ends with it."""

    name = policy_name = "exec"

    command: str
    timeout: Annotated[float, described("Seconds.", gt=0, le=3600)] = 120

    @property
    def title(self) -> str:
        return self.command

    def approval(self, context: CallContext) -> Approval | None:
        if context.access == "full":
            return None
        return Approval(
            tool=self.name,
            arguments={"command": self.command},
            command=self.command,
            reason="the command would run outside any sandbox",
        )

    async def run(self, context: CallContext) -> NativeResult:
        shell = shutil.which("bash") or "/bin/sh"
        # One pipe for both streams keeps them in order.
        child = Child([shell, "-c", f"exec 2>&1; {self.command}"], env={}, cwd=context.workspace)
        child.stdin.close()
        output = _Output(context.on_output)
        with child.stdout, anyio.move_on_after(self.timeout) as clock:
            async with anyio.create_task_group() as group:
                group.start_soon(output.read, child.stdout)
                await child.watch()
        text = f"{output}{child.stderr_tail}"
        if clock.cancelled_caught:
            return NativeResult(f"{text}\n[killed after {self.timeout:g} s]".lstrip(), failed=True)
        if child.status:
            text = f"{text}\n[exit code {child.status}]".lstrip()
        return NativeResult(text, exit_code=child.status, failed=bool(child.status))


class _Output:
    """Collects a command's output. If there is too much, only its start and its end are kept."""

    def __init__(self, on_output: Callable[[str], None]) -> None:
        self._on_output = on_output
        self._head = self._tail = ""
        self._length = 0

    def __str__(self) -> str:
        missing = self._length - len(self._head) - len(self._tail)
        return self._head + (f"\n[{missing} characters left out]\n" if missing else "") + self._tail

    async def read(self, pipe: IO[bytes]) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        while True:
            await anyio.wait_readable(pipe)
            data = os.read(pipe.fileno(), 1 << 16)
            self._add(decoder.decode(data, final=not data))
            if not data:
                return

    def _add(self, text: str) -> None:
        if text and self._length < MAX_STREAMED_CHARS:
            self._on_output(text)
        self._length += len(text)
        room = _HALF - len(self._head)
        self._head += text[:room]
        self._tail = (self._tail + text[room:])[-_HALF:]
