"""What a native tool is: a struct of its arguments, whose docstring the model reads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec

from harness_protocol import Access, Approval, Media

MAX_OUTPUT_CHARS = 40_000


class Refused(Exception):
    """The call is not allowed. The message tells the model why."""


@dataclass(frozen=True)
class CallContext:
    """Where a call runs, and where its output goes as it comes."""

    workspace: str
    access: Access
    on_output: Callable[[str], None]


@dataclass(frozen=True)
class NativeResult:
    """How a native call ended."""

    text: str
    media: tuple[Media, ...] = ()
    exit_code: int | None = None
    failed: bool = False


class NativeTool(msgspec.Struct):
    name: ClassVar[str]
    policy_name: ClassVar[str]
    needs_write_access: ClassVar[bool] = False

    @property
    def title(self) -> str:
        raise NotImplementedError

    def approval(self, context: CallContext) -> Approval | None:
        """What a person must agree to first, if anything."""
        return None

    async def run(self, context: CallContext) -> NativeResult:
        """Raises `Refused`, or `OSError` or `ValueError` for a call that failed."""
        raise NotImplementedError


def described(text: str, **constraints: Any) -> msgspec.Meta:
    return msgspec.Meta(description=text, **constraints)
