"""The steps that script a test double.

A script is a flat list, the same for every double and every runtime::

    think("Where is it?"), call("order_status", order_id="7"), say("It has shipped.")

The model's reply ends at a tool call, and its turn ends at `say`, `empty`, `fail` or `cut`.
"""

import json
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, Literal, TypeAlias, TypeVar

import anyio
import msgspec

_Asked = TypeVar("_Asked")
_POLL_SECONDS = 0.005


class Gate:
    """Holds a script at `wait(gate)` until the test opens it. It stays open from then on."""

    def __init__(self) -> None:
        self._arrivals: list[None] = []
        self._opened = threading.Event()

    def open(self) -> None:
        self._opened.set()

    async def reached(self, count: int = 1, *, timeout: float = 60) -> None:
        """Wait until `count` turns have come to the gate, or raise `TimeoutError`."""
        for delay in polls(self._arrivals.__len__, count, timeout, "turns reached the gate"):
            await anyio.sleep(delay)

    def wait_reached(self, count: int = 1, *, timeout: float = 60) -> None:
        """The blocking form of `reached`, for a test that is not async."""
        for delay in polls(self._arrivals.__len__, count, timeout, "turns reached the gate"):
            time.sleep(delay)

    def hold(self, closing: threading.Event) -> None:
        """For a double: block this thread until the gate opens or the double closes."""
        self._arrivals.append(None)
        while not (self._opened.wait(0.05) or closing.is_set()):
            pass


def polls(counted: Callable[[], int], count: int, timeout: float, what: str) -> Iterator[float]:
    """Yield delays to sleep until `counted()` reaches `count`, or raise `TimeoutError`.

    The caller does the sleeping, so this works on any thread and any event loop.
    """
    deadline = time.monotonic() + timeout
    while (so_far := counted()) < count:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{so_far} of {count} {what} in {timeout:g} s")
        yield _POLL_SECONDS


class Step(msgspec.Struct, frozen=True):
    """One thing that a double does. Make steps with the functions of this module."""


class Text(Step, frozen=True):
    text: str
    deltas: int | None = None
    pace: float = 0

    def pieces(self) -> list[str]:
        """The deltas: one for each word, unless a count was given."""
        if self.deltas is None:
            return re.findall(r"\S+\s*|\s+", self.text)
        size, count = len(self.text), min(self.deltas, len(self.text))
        return [self.text[size * n // count : size * (n + 1) // count] for n in range(count)]


class Say(Text, frozen=True):
    phase: Literal["final_answer", "commentary"] | None = "final_answer"


class Partial(Text, frozen=True):
    pass


class Think(Text, frozen=True):
    pass


class ToolUse(Step, frozen=True):
    pass


class Plan(ToolUse, frozen=True):
    steps: tuple[tuple[str, str], ...]  # Each is a text and its status.


class Shell(ToolUse, frozen=True):
    command: str
    approval: str | None
    output: str
    exit_code: int


class Patch(ToolUse, frozen=True):
    path: str
    content: str

    def as_codex_patch(self) -> str:
        added = "".join(f"+{line}\n" for line in self.content.splitlines())
        return f"*** Begin Patch\n*** Add File: {self.path}\n{added}*** End Patch\n"


class Question(ToolUse, frozen=True):
    text: str
    options: tuple[str, ...]


class Call(ToolUse, frozen=True):
    name: str
    arguments: str  # JSON, unless the test wants it malformed.


class Together(Step, frozen=True):
    uses: tuple[ToolUse, ...]


class Usage(Step, frozen=True):
    input_tokens: int = 100
    output_tokens: int = 10
    cached_tokens: int = 0
    reasoning_tokens: int = 0


class Reroute(Step, frozen=True):
    model: str


class Empty(Step, frozen=True):
    pass


class Fail(Step, frozen=True):
    status: int
    code: str | None
    message: str
    retry_after: float | str | None
    in_stream: bool


class Cut(Step, frozen=True):
    pass


class Wait(Step, frozen=True):
    gate: Gate


class Pause(Step, frozen=True):
    seconds: float


def say(text: str, *, deltas: int | None = None, pace: float = 0, labelled: bool = True) -> Step:
    """Give the final answer, which ends the turn.

    The text streams word by word, or in `deltas` pieces, `pace` seconds apart. With
    `labelled=False` the message is not marked as final, which is how most models answer.
    """
    return Say(text, deltas, pace, "final_answer" if labelled else None)


def comment(text: str, *, deltas: int | None = None, pace: float = 0) -> Step:
    """Say something on the way to the answer."""
    return Say(text, deltas, pace, "commentary")


def partial(text: str, *, deltas: int | None = None, pace: float = 0) -> Step:
    """Begin a message. A later `say` or `comment` finishes it; `cut` or `fail` abandons it."""
    return Partial(text, deltas, pace)


def think(text: str, *, deltas: int | None = None, pace: float = 0) -> Step:
    """Stream reasoning."""
    return Think(text, deltas, pace)


def plan(*steps: str, done: int = 0) -> ToolUse:
    """Publish a plan: the first `done` steps are completed, and the next is in progress."""
    statuses = ["completed"] * done + ["in_progress"] + ["pending"] * len(steps)
    return Plan(tuple(zip(steps, statuses, strict=False)))


def shell(
    command: str, *, approval: str | None = None, output: str = "", exit_code: int = 0
) -> ToolUse:
    """Use the runtime's shell tool. `approval` is a reason to ask to leave Codex's sandbox.

    A real runtime runs the command. A fake one runs nothing, and reports `output` and `exit_code`.
    """
    return Shell(command, approval, output, exit_code)


def patch(path: str, content: str) -> ToolUse:
    """Create a file with the runtime's editing tool."""
    return Patch(path, content)


def question(text: str, *options: str) -> ToolUse:
    """Ask the user, with the runtime's tool for that."""
    return Question(text, options)


def call(name: str, given: Mapping[str, Any] | str | None = None, /, **arguments: Any) -> ToolUse:
    """Call a tool, under whatever prefix the runtime gives `name`.

    The arguments are keywords or a mapping. A string is sent as it is, so it can be bad JSON.
    """
    if isinstance(given, str):
        return Call(name, given)
    return Call(name, json.dumps({**(given or {}), **arguments}))


def together(*uses: ToolUse) -> Step:
    """Use several tools in one reply."""
    return Together(uses)


def usage(input_tokens: int, output_tokens: int, *, cached: int = 0, reasoning: int = 0) -> Step:
    """Set the token counts of the next reply, which are otherwise 100 in and 10 out.

    `input_tokens` includes `cached`, and `output_tokens` includes `reasoning`.
    """
    return Usage(input_tokens, output_tokens, cached, reasoning)


def reroute(model: str) -> Step:
    """Have another model than was asked for serve the reply that follows."""
    return Reroute(model)


def empty() -> Step:
    """End the turn without an answer."""
    return Empty()


def fail(
    status: int = 500,
    code: str | None = None,
    *,
    message: str | None = None,
    retry_after: float | str | None = None,
    in_stream: bool = False,
) -> Step:
    """Fail with an HTTP status and the provider's error `code`, such as `insufficient_quota`.

    `retry_after` is the `Retry-After` header: a number of seconds, or a text such as a date.
    Once the reply has any content, or with `in_stream`, the error comes inside the stream.
    """
    return Fail(status, code, message or f"scripted {code or status}", retry_after, in_stream)


def cut() -> Step:
    """Drop the connection to the model in the middle of its reply."""
    return Cut()


def wait(gate: Gate) -> Step:
    """Stop here until the gate opens."""
    return Wait(gate)


def pause(seconds: float) -> Step:
    """Be silent for a while."""
    return Pause(seconds)


def ends_turn(step: Step) -> bool:
    if isinstance(step, Say):
        return step.phase != "commentary"
    return isinstance(step, Empty | Fail | Cut)


def ends_reply(step: Step) -> bool:
    return isinstance(step, ToolUse | Together) or ends_turn(step)


Steps: TypeAlias = Step | Sequence[Step]
Default: TypeAlias = Steps | Callable[[_Asked], Steps]


class Script(Generic[_Asked]):
    """The queue of steps that a test double has yet to play. It is safe across threads.

    `default` gives the steps to play once the queue is empty.
    """

    def __init__(self, steps: Iterable[Step], default: Default[_Asked]) -> None:
        self._steps = deque(_checked(steps))
        self._default = default
        self._lock = threading.Lock()

    def extend(self, steps: Iterable[Step], default: Default[_Asked] | None) -> None:
        with self._lock:
            self._steps.extend(_checked(steps))
            if default is not None:
                self._default = default

    def take(self, last: Callable[[Step], bool]) -> list[Step]:
        """Remove and return the steps up to and including the first for which `last` is true."""
        taken: list[Step] = []
        with self._lock:
            while self._steps and not (taken and last(taken[-1])):
                taken.append(self._steps.popleft())
        return taken

    def default(self, asked: _Asked) -> list[Step]:
        steps = self._default(asked) if callable(self._default) else self._default
        return _checked(steps if isinstance(steps, list | tuple) else [steps])


def _checked(steps: Iterable[Any]) -> list[Step]:
    listed = list(steps)
    for step in listed:
        if not isinstance(step, Step):
            raise TypeError(f"{step!r} is not a step; make one with say(), call() or the like")
    return listed
