"""The methods that a remote caller has, with params that hold only what it may set.

A method or a field that is added to `METHODS` is closed to remote callers until it is added here.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any

from msgspec import Meta

from harness_host._errors import ForbiddenError
from harness_host._spec import IfBusy
from harness_host.server import _messages as wire
from harness_protocol import Media, Record, Thinking
from harness_protocol.stdio.messages import Method

_Budget = Annotated[int, Meta(ge=0, le=2**53 - 1)]


class AgentParams(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An agent of the config, or null for the one that a turn gets if it names none."""

    agent: str | None = None


class AgentSessionParams(AgentParams, frozen=True, kw_only=True):
    """A session, with the agent and the model that its turns name, if they do."""

    session: str
    model: str | None = None


class RemoteSubmitParams(AgentSessionParams, frozen=True, kw_only=True):
    """A user message for a session. `model` must be one that the config names for the agent.

    `timeout`, `maxTokens` and `maxToolCalls` count only where they are lower than the operator's.
    """

    prompt: str
    thinking: Thinking | None = None
    images: tuple[Media, ...] = ()
    files: tuple[Media, ...] = ()
    output_schema: dict[str, Any] | None = None
    if_busy: Annotated[IfBusy, Meta(title="IfBusy")] | None = None
    idempotency_key: str | None = None
    timeout: wire.Seconds | None = None
    max_tokens: _Budget | None = None
    max_tool_calls: _Budget | None = None


class RemoteSteerParams(wire.TurnIdParams, frozen=True, forbid_unknown_fields=True):
    """A user message for a turn that has not ended."""

    text: str


def _narrowed(method: str, **types: Any) -> tuple[str, Method]:
    return method, replace(wire.METHODS[method], **types)


REMOTE_METHODS = dict(
    [
        _narrowed("turn/submit", params=RemoteSubmitParams),
        _narrowed("turn/status"),
        _narrowed("turn/wait"),
        _narrowed("turn/steer", params=RemoteSteerParams),
        _narrowed("turn/interrupt", params=wire.TurnIdParams),
        _narrowed("request/list"),
        _narrowed("request/answer"),
        _narrowed("session/list"),
        _narrowed("session/usage"),
        _narrowed("session/prune"),
        _narrowed("session/search"),
        _narrowed("session/status", params=AgentSessionParams),
        _narrowed("session/transcript"),
        _narrowed("session/setModel"),
        _narrowed("session/interrupt"),
        _narrowed("session/compact", params=AgentSessionParams, result=wire.Submitted),
        _narrowed("session/fork"),
        _narrowed("session/rewind"),
        _narrowed("session/reset"),
        _narrowed("session/delete"),
        _narrowed("model/list", params=AgentParams),
    ]
)

_OPERATORS_FIELDS = frozenset(wire.RunParams.__struct_encode_fields__).difference(
    RemoteSubmitParams.__struct_encode_fields__
)


def refuse_fields(names: Iterable[str]) -> None:
    """Raise `ForbiddenError` if any of these JSON names is an option that only the operator sets.

    Decoding would refuse it too, but as if it were a typo.
    """
    if refused := sorted(_OPERATORS_FIELDS.intersection(names)):
        raise ForbiddenError(
            f"a remote caller cannot set `{'` or `'.join(refused)}`; "
            "pick an `agent` whose config has what you need"
        )
