"""Holding a turn to its `max_tokens` and its `max_tool_calls`."""

import math
from collections.abc import Callable

import anyio
import anyio.lowlevel
from msgspec import Struct

from harness_host._errors import CallBudgetError, TokenBudgetError
from harness_host._features import Features
from harness_protocol import Harness, TokenUsage, ToolCall, events
from harness_protocol.errors import HostError

# How long a call that is over the budget waits for the native calls that were let through.
FINISH_SECONDS = 10.0
START_SECONDS = 1.0  # Some are checked but never reported, so their end cannot be waited for.


class _Admitted(Struct):
    subagent: str | None
    is_native: bool
    at: float


class Budget:
    """Counts what one attempt spends, and calls `stop` once the turn is past a limit.

    `used` and `calls` are those of the turn's earlier attempts and runs. A call counts when it
    reaches `admit`, whether or not it is then allowed. A native call that never gets there counts
    when it is reported.
    """

    def __init__(
        self,
        limits: Features,
        harness: Harness,
        stop: Callable[[HostError], None],
        *,
        used: TokenUsage,
        calls: int,
    ) -> None:
        self._max_tokens, self._max_calls = limits.max_tokens, limits.max_tool_calls
        self._harness, self._stop = harness, stop
        self._earlier_tokens, self._earlier_calls = _tokens(used), calls
        self._counted: set[str] = set()
        self._started: set[str] = set()
        self._unfinished: dict[str, _Admitted] = {}
        self._changed: anyio.Event | None = None

    @property
    def tokens_left(self) -> int | None:
        return _left(self._max_tokens, self._earlier_tokens)

    @property
    def calls_left(self) -> int | None:
        return _left(self._max_calls, self._earlier_calls + len(self._counted))

    async def admit(self, call: ToolCall, is_native: bool) -> bool:
        """Count a call that is about to run. If there is no room for it, stop the turn."""
        if self._max_calls is None or call.id in self._counted:
            return True
        subagent = call.subagent or None
        if self.calls_left:
            self._counted.add(call.id)
            self._unfinished[call.id] = _Admitted(subagent, is_native, anyio.current_time())
            return True
        # A refusal would send the program back to its model, so the call waits for the stop.
        await self._wait_for_calls_of(subagent)
        self._stop_at(call.name)
        await anyio.lowlevel.checkpoint()
        return False

    def observe(self, event: events.HarnessEvent) -> None:
        match event:
            case events.Usage() if self._max_tokens is not None:
                if (spent := self._earlier_tokens + _tokens(event)) > self._max_tokens:
                    problem = f"the turn used {spent:,} tokens, and its max_tokens is"
                    self._stop(TokenBudgetError(f"{problem} {self._max_tokens:,}; raise it"))
            case events.ToolStarted() if self._max_calls is not None:
                self._started.add(event.item_id)
                if event.native and not self._harness.contract.native_tool_hooks:
                    self._count_ungated(event.item_id, event.name)
            case events.ToolFinished() if self._max_calls is not None:
                self._unfinished.pop(event.item_id, None)
                if self._changed is not None:
                    self._changed.set()
                    self._changed = None
                if event.status != "unknown":
                    self._count_ungated(event.item_id, event.name)

    def _count_ungated(self, item_id: str, name: str) -> None:
        if item_id not in self._counted:
            if not self.calls_left:
                self._stop_at(name)
            self._counted.add(item_id)

    def _stop_at(self, tool: str) -> None:
        problem = f"the model called {tool} after the turn had used up its max_tool_calls"
        self._stop(CallBudgetError(f"{problem} of {self._max_calls}; raise it"))

    async def _wait_for_calls_of(self, subagent: str | None) -> None:
        """Let the same agent's parallel calls finish, since they are within the budget.

        The calls of another agent may include the one that runs this subagent.
        """
        began = anyio.current_time()

        def patience(item_id: str, call: _Admitted) -> float:
            if not call.is_native:
                return math.inf
            return began + FINISH_SECONDS if item_id in self._started else call.at + START_SECONDS

        while True:
            ends = [patience(*it) for it in self._unfinished.items() if it[1].subagent == subagent]
            if (deadline := max(ends, default=began)) <= anyio.current_time():
                return
            self._changed = self._changed or anyio.Event()
            with anyio.CancelScope(deadline=deadline):
                await self._changed.wait()


def _tokens(usage: TokenUsage) -> int:
    return max(usage.total_tokens or 0, (usage.input_tokens or 0) + (usage.output_tokens or 0))


def _left(limit: int | None, spent: int) -> int | None:
    return None if limit is None else max(limit - spent, 0)
