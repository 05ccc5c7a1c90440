"""The caller's code that a turn calls. It is kept apart from the turn's spec, which is data."""

from collections.abc import Awaitable, Callable, Mapping
from enum import Enum
from typing import Any, Final

from msgspec import Struct

from harness_protocol import Approval, Question, Record, Tool
from harness_protocol.hooks import TurnContext


class Defer(Enum):
    """The type of `DEFER`."""

    DEFER = "defer"

    def __repr__(self) -> str:
        return "DEFER"


DEFER: Final = Defer.DEFER
"""In place of a handler, or as its answer: leave the request open for `Host.answer`."""


class Always(Enum):
    """The type of `ALWAYS`."""

    ALWAYS = "always"

    def __repr__(self) -> str:
        return "ALWAYS"


ALWAYS: Final = Always.ALWAYS
"""As the answer to an approval: allow this call, and the identical one for the whole session."""


class ApprovalRequest(Approval, frozen=True, kw_only=True):
    """An action that waits for a person's consent, as the `approve` handler is given it."""

    id: str
    session: str | None
    turn_id: str


class InputRequest(Record, frozen=True, kw_only=True):
    """Questions that wait for a person's answers, as the `ask` handler is given them.

    `prompt` is the same questions as one text, ready to send.
    """

    id: str
    session: str | None
    turn_id: str
    questions: tuple[Question, ...]
    prompt: str


Decision = bool | Always | Defer
Reply = str | Mapping[str, Any] | Defer
Approve = Callable[[ApprovalRequest], Decision | Awaitable[Decision]] | Defer
Ask = Callable[[InputRequest], Reply | Awaitable[Reply]] | Defer
Credentials = Callable[[TurnContext], Awaitable[str | None] | str | None]


class Handlers(Struct, frozen=True, kw_only=True):
    """The options of a turn that are Python objects, and so exist only in this process.

    `output_type` is the `output` option, where that is a type and not a JSON Schema.
    """

    tools: tuple[Tool, ...] = ()
    approve: Approve | None = None
    ask: Ask | None = None
    credentials: Credentials | None = None
    output_type: type | None = None
