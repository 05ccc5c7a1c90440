"""`exec`: a shell command, with bounded time and output, that leaves no process behind."""

import codecs
from collections.abc import Callable
from typing import Annotated

import anyio

from harness_embedded._tools._native import (
    MAX_OUTPUT_CHARS,
    CallContext,
    NativeResult,
    NativeTool,
    described,
)
from harness_protocol import Approval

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
        if context.folders.access == "full" or context.shell.is_sandboxed:
            return None
        return Approval(
            tool=self.name,
            arguments={"command": self.command},
            command=self.command,
            reason="the command would run outside any sandbox",
        )

    async def run(self, context: CallContext) -> NativeResult:
        output = _Output(context.on_output)
        with anyio.move_on_after(self.timeout):
            status = await context.shell.run(self.command, output.add)
            text = output.finish()
            if status:
                text = f"{text}\n[exit code {status}]".lstrip()
            return NativeResult(text, exit_code=status, failed=bool(status))
        text = f"{output.finish()}\n[killed after {self.timeout:g} s]"
        return NativeResult(text.lstrip(), failed=True)


class _Output:
    """Collects a command's output. If there is too much, only its start and its end are kept."""

    def __init__(self, on_output: Callable[[str], None]) -> None:
        self._on_output = on_output
        self._head = self._tail = ""
        self._length = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, data: bytes) -> None:
        self._keep(self._decoder.decode(data))

    def finish(self) -> str:
        self._keep(self._decoder.decode(b"", final=True))
        missing = self._length - len(self._head) - len(self._tail)
        return self._head + (f"\n[{missing} characters left out]\n" if missing else "") + self._tail

    def _keep(self, text: str) -> None:
        if text and self._length < MAX_STREAMED_CHARS:
            self._on_output(text)
        self._length += len(text)
        room = _HALF - len(self._head)
        self._head += text[:room]
        self._tail = (self._tail + text[room:])[-_HALF:]
