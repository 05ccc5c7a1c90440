"""Code mode: the host's side of the sandbox."""

import importlib.util
import sys
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any

import msgspec

from harness_host.config import CodeMode
from harness_host.tools._attachments import label, text_of
from harness_host.tools._process import open_process
from harness_protocol import Media, ToolResult
from harness_protocol.errors import ConfigError
from harness_protocol.transport import decode

CallTool = Callable[[str, dict[str, Any]], Awaitable[ToolResult]]

_SANDBOX = (sys.executable, "-P", str(Path(__file__).with_name("_sandbox.py")))


class _Call(msgspec.Struct, tag="call"):
    name: str
    arguments: dict[str, Any]


class _Done(msgspec.Struct, tag="done"):
    text: str
    failed: bool


def require_sandbox() -> None:
    if importlib.util.find_spec("pydantic_monty") is None:
        raise ConfigError("tools.codeMode needs its sandbox: pip install 'harness-host[code-mode]'")


async def run_code(code: str, tools: Iterable[str], limits: CodeMode, call: CallTool) -> ToolResult:
    """What the code printed, then its last expression, with the media of the tools that it called.

    The time limit counts only the code's own work. Cancelling kills the sandbox.
    """
    job = {
        "code": code,
        "tools": list(tools),
        "seconds": limits.timeout_ms / 1000,
        "memoryBytes": limits.memory_limit_bytes,
        "outputBytes": limits.max_output_bytes,
        "calls": limits.max_tool_calls,
    }
    media: list[Media] = []
    calls = 0
    # The child must find pydantic-monty wherever this process would.
    async with open_process(_SANDBOX, env={"PYTHONPATH": ":".join(filter(None, sys.path))}) as box:
        box.write(msgspec.json.encode(job))
        async for line in box.lines:
            message: _Call | _Done = decode(line, _Call | _Done, what="a message of the sandbox")  # type: ignore[arg-type]
            if isinstance(message, _Done):
                return ToolResult(message.text, tuple(media), message.failed)
            if (calls := calls + 1) > limits.max_tool_calls:
                problem = (
                    f"The code was stopped at its limit of {limits.max_tool_calls} tool calls."
                )
                return ToolResult(problem, tuple(media), is_error=True)
            result = await call(message.name, message.arguments)
            media += result.media
            box.write(msgspec.json.encode({"text": _value(result), "isError": result.is_error}))
        return ToolResult(f"The sandbox failed: {await box.stop()}", is_error=True)


def _value(result: ToolResult) -> str:
    """What a call gives the code. Nothing is added to a tool's text, which the code may parse."""
    return result.text or "\n".join(text_of(item) or label(item) for item in result.media)
