"""Reading what an agent sends, and the types for that beyond those of `harness_protocol._acp`."""

from typing import Any, TypeVar

import msgspec

from harness_protocol import Record
from harness_protocol import _acp as acp
from harness_protocol.errors import ProtocolError
from harness_protocol.forms import Form
from harness_protocol.transport import decode

T = TypeVar("T")

CANCELLED = {"outcome": {"outcome": "cancelled"}}
"""Our answer to a request for permission that has become moot."""
DISMISSED = {"action": "cancel"}
"""The same for an elicitation."""


class Tokens(Record, frozen=True):
    input_tokens: int | None = None
    output_tokens: int | None = None
    total_tokens: int | None = None
    thought_tokens: int | None = None
    cached_read_tokens: int | None = None
    cached_write_tokens: int | None = None


class SteerReply(Record, frozen=True):
    outcome: str = ""


class Elicitation(Record, frozen=True):
    """A request for a person's input. It has no session if it belongs to a request of ours."""

    message: str
    session_id: str | None = None
    requested_schema: Form | None = None


class Failing(Record, frozen=True):
    """The turn has failed, and the text that follows says why.

    This is the only sign of it from codex-acp, which then ends the turn as if it had completed.
    """


class Working(Record, frozen=True):
    """codex-acp's word that it has begun or ended a turn, whether we prompted it or not."""

    is_active: bool


class Spent(Record, frozen=True):
    """What the session has cost in all, from its first turn on."""

    usd: float


class Unknown(Record, frozen=True):
    """An update of a kind or a shape that we do not know."""

    params: Any


Update = acp.Update | Failing | Working | Spent | Unknown

# These are for an editor's own display. `usage_update` has the context's size, not a turn's tokens.
_FOR_EDITORS = ("available_commands_update", "session_info_update", "usage_update")


def read_update(params: msgspec.Raw | bytes, session_id: str | None) -> Update | None:
    """The update in a `session/update`, or None if it is another session's or of no use to us."""
    try:
        known = decode(params, acp.Notification, what="session/update")
    except ProtocolError:
        match other := decode(params, object, what="session/update"):
            case {"sessionId": id} if id != session_id:
                return None
            case {"update": {"_meta": {"codex": {"threadStatus": {"type": status}}}}}:
                return Failing() if status == "systemError" else Working(status == "active")
            case {"update": {"sessionUpdate": "usage_update", "cost": cost}}:
                return _spent(cost)
            case {"update": {"sessionUpdate": kind}} if kind in _FOR_EDITORS:
                return None
        return Unknown(other)
    return known.update if known.session_id == session_id else None


def _spent(cost: object) -> Spent | None:
    match cost:
        case {"amount": int(amount) | float(amount), "currency": "USD"} if 0 <= amount < 1e15:
            return Spent(amount)
    return None


def read_reply(reply: object, type: type[T], *, what: str) -> T:
    """Decode a reply. The schema reads a null in an optional field as that field's default."""
    return decode(msgspec.json.encode(_without_nulls(reply or {})), type, what=what)


def _without_nulls(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
