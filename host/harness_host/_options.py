"""The options of a host, a session and a turn. The narrowest wins, and tools add up."""

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict, cast, get_args

from harness_protocol import (
    ACCESS_LEVELS,
    Access,
    Approval,
    Media,
    Question,
    Record,
    Thinking,
    Tool,
)
from harness_protocol.errors import ConfigError, InputError

IfBusy = Literal["queue", "steer", "reject"]


class ApprovalRequest(Approval, frozen=True, kw_only=True):
    """What `approve` is given."""

    id: str
    session: str | None
    turn_id: str


class InputRequest(Record, frozen=True, kw_only=True):
    """What `ask` is given. `prompt` is the questions as text, ready to send to a person."""

    id: str
    session: str | None
    turn_id: str
    questions: tuple[Question, ...]
    prompt: str


Approve = Callable[[ApprovalRequest], Awaitable[bool]]
Ask = Callable[[InputRequest], Awaitable[str | Mapping[str, Any]]]


class Options(TypedDict, total=False):
    """For a host, a session or a turn. None is the same as leaving one out."""

    agent: str | None
    channel: str | None
    model: str | None
    runtime: str | None
    workspace: str | os.PathLike[str] | None
    access: Access | None
    instructions: str | None
    thinking: Thinking | None
    timeout: float | None
    approve: Approve | None
    ask: Ask | None
    tools: Iterable[Tool] | None


class TurnOptions(Options, total=False):
    """For a turn. `output` is a type or a JSON Schema."""

    images: Sequence[Media | str | os.PathLike[str]] | None
    output: type | Mapping[str, Any] | None
    if_busy: IfBusy | None


_TEXTS = ("agent", "channel", "model", "runtime", "instructions")
_CHOICES = {"access": ACCESS_LEVELS, "thinking": get_args(Thinking), "if_busy": get_args(IfBusy)}


def narrow(wider: Options, given: Mapping[str, Any], *, turn: bool = False) -> TurnOptions:
    """Lay `given` over `wider`. An unknown name is a `TypeError`, as for any keyword."""
    known = (TurnOptions if turn else Options).__optional_keys__
    if unknown := given.keys() - known:
        raise TypeError(f"unknown option {min(unknown)}; there are {', '.join(sorted(known))}")
    merged = {**wider, **{name: value for name, value in given.items() if value is not None}}
    if given.get("tools") is not None:
        tools = by_name(wider.get("tools") or ()) | by_name(given["tools"])
        merged["tools"] = tuple(tools.values())
    return cast(TurnOptions, merged)


def check_values(options: Mapping[str, Any]) -> None:
    """Raise `InputError` for a value that no runtime could use."""
    for name, choices in _CHOICES.items():
        if name in options and options[name] not in choices:
            raise InputError(f"{name} is {options[name]!r}; use one of {', '.join(choices)}")
    for name in _TEXTS:
        if name in options:
            check_text(options[name], name)
    for name in ("model", "runtime", "workspace"):
        if options.get(name) == "":  # As from an unset shell variable. A default would be a guess.
            raise InputError(f"{name} is empty; give one, or leave it out")
    timeout = options.get("timeout", 0)
    if not (isinstance(timeout, int | float) and timeout >= 0):
        raise InputError(f"timeout is {timeout!r}; give a number of seconds, or 0 for none")


def check_text(text: object, what: str) -> None:
    if not isinstance(text, str):
        raise InputError(f"{what} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{what} is not valid Unicode: character {error.start} is a lone surrogate"
        ) from None


def by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for tool in tools:
        if not isinstance(tool, Tool):
            raise ConfigError(f"{tool!r} is not a tool; put @tool above its definition")
        if named.setdefault(tool.name, tool) is not tool:
            raise ConfigError(f"two tools are called {tool.name}; rename one")
    return named
