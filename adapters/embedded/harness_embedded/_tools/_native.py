"""`NativeTool`, the base class of the runtime's own tools, and the types that a call uses.

A tool is a struct whose fields are its arguments, and whose docstring the model reads. Its
`policy_name` is the name by which the tool policy and the hooks know it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec

from harness_embedded._folders import Folders
from harness_embedded._shell import Shell
from harness_protocol import Approval, FileChange, Media, ToolCall
from harness_protocol.events import ToolStarted

MAX_OUTPUT_CHARS = 40_000


@dataclass(frozen=True)
class CallContext:
    """Where a call runs, and where its output goes as it comes."""

    folders: Folders
    shell: Shell
    on_output: Callable[[str], None]


@dataclass(frozen=True)
class NativeResult:
    """How a native call ended."""

    text: str
    media: tuple[Media, ...] = ()
    exit_code: int | None = None
    failed: bool = False
    changes: tuple[FileChange, ...] = ()


class NativeTool(msgspec.Struct):
    name: ClassVar[str]
    policy_name: ClassVar[str]
    needs_write_access: ClassVar[bool] = False

    @property
    def title(self) -> str:
        raise NotImplementedError

    def start_event(self, call: ToolCall) -> ToolStarted:
        return ToolStarted(call.id, call.name, call.arguments, self.title)

    async def planned_changes(self, context: CallContext) -> tuple[FileChange, ...]:
        """What the call would do to files if it ran now."""
        return ()

    def approval(self, context: CallContext) -> Approval | None:
        """What a person must agree to first, if anything."""
        return None

    async def run(self, context: CallContext) -> NativeResult:
        """Run the call. Raises `Refused` if it is not allowed, or `OSError` or `ValueError`."""
        raise NotImplementedError


class ToolRunner:
    """Takes the two steps of a call that touch the machine. A replay overrides both."""

    async def approval(self, tool: NativeTool, context: CallContext) -> Approval | None:
        return tool.approval(context)

    async def run(self, tool: NativeTool, context: CallContext) -> NativeResult:
        return await tool.run(context)


def described(text: str, **constraints: Any) -> msgspec.Meta:
    return msgspec.Meta(description=text, **constraints)
