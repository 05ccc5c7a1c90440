"""Calling code that is not ours: plugins' hooks and middleware, and users' handlers."""

import inspect
import logging
import math
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import anyio
import msgspec
from msgspec.structs import astuple, replace

from harness_host._background import Background
from harness_host.plugins._registry import EVERY_RUNTIME, Handler, Registry
from harness_protocol import Record, Secrets, ToolResult
from harness_protocol.hooks import (
    HookName,
    PromptChange,
    PromptEvent,
    ToolCallEvent,
    ToolDecision,
    ToolResultEvent,
)

T = TypeVar("T", bound=Record)

DECIDE_SECONDS = 15
OBSERVE_SECONDS = 30

log = logging.getLogger("harness_host.plugins")


class _HandlerFailed(Exception):
    pass


class Hooks:
    """Runs the registered hooks and middleware, each within a time limit.

    One that guards a tool call fails closed: if it raises, the call is blocked or its result
    withheld. The failure of any other is only logged.
    """

    def __init__(self, registry: Registry, secrets: Secrets) -> None:
        self._registry, self._secrets = registry, secrets

    def has(self, name: HookName) -> bool:
        return bool(self._registry.hooks[name])

    async def observe(self, name: HookName, event: object) -> None:
        """Run the hooks that only watch, and whose return value is ignored."""
        for handler in self._registry.hooks[name]:
            try:
                await self._call(handler, name, event, None, OBSERVE_SECONDS)
            except _HandlerFailed:
                continue

    async def before_prompt_build(self, event: PromptEvent) -> list[PromptChange]:
        changes = []
        for handler in self._registry.hooks["before_prompt_build"]:
            try:
                change = await self._call(handler, "before_prompt_build", event, PromptChange)
            except _HandlerFailed:
                continue
            if change is not None:
                changes.append(change)
        return changes

    async def before_tool_call(self, event: ToolCallEvent) -> ToolDecision:
        """The hooks' joint decision. Each sees the arguments as the one before left them."""
        joint = ToolDecision()
        for handler in self._registry.hooks["before_tool_call"]:
            try:
                decision = await self._call(handler, "before_tool_call", event, ToolDecision)
            except _HandlerFailed as failure:
                return ToolDecision(block=True, reason=f"{failure}, so the call is blocked")
            if decision is None:
                continue
            if decision.block:
                return decision
            if decision.require_approval and not joint.require_approval:
                joint = replace(joint, require_approval=True, reason=decision.reason)
            if decision.arguments is not None:
                joint = replace(joint, arguments=decision.arguments)
                event = replace(event, call=replace(event.call, arguments=decision.arguments))
        return joint

    async def middleware(self, event: ToolResultEvent) -> ToolResult:
        """Pass a tool's result through each middleware. If one fails, the result is withheld."""
        for handler in self._registry.middleware:
            harness = self._registry.harnesses[event.turn.runtime]
            if not {EVERY_RUNTIME, harness.id, *harness.aliases}.isdisjoint(handler.runtimes):
                try:
                    result = await self._call(handler, "middleware", event, ToolResult)
                except _HandlerFailed as failure:
                    return ToolResult(f"The tool ran, but {failure}.", is_error=True)
                if result is not None:
                    event = replace(event, result=result)
        return event.result

    async def _call(
        self,
        handler: Handler[Any],
        name: str,
        event: object,
        returns: type[T] | None,
        seconds: float = DECIDE_SECONDS,
    ) -> T | None:
        try:
            with anyio.move_on_after(seconds) as limit:
                result = await call_user_code(handler.function, event)
            if limit.cancel_called:  # Even if the handler swallowed its cancellation.
                raise TimeoutError(f"it took over {seconds} s")
            return None if result is None or returns is None else _checked(result, returns)
        except Exception as error:
            # Only the log gets the cause, which may quote what the handler was there to hide.
            failure = _HandlerFailed(f"the {name} of plugin {handler.plugin} failed")
            log.error("%s: %s", failure, self._secrets.redact(repr(error)))
            raise failure from None


def _checked(result: object, kind: type[T]) -> T:
    """Check what a hook returned, field by field, since making a record checks nothing."""
    if not isinstance(result, kind):
        raise TypeError(f"it must return None or a {kind.__name__}")
    fields = zip(result.__struct_encode_fields__, astuple(result), strict=True)
    return msgspec.convert(dict(fields), kind)


class HookQueue:
    """Runs one turn's observer hooks in order, in the background, so that the turn goes on."""

    def __init__(self, hooks: Hooks, background: Background) -> None:
        self._hooks, self._background = hooks, background
        self._due: deque[tuple[HookName, object]] = deque()

    def add(self, name: HookName, event: object) -> None:
        if self._hooks.has(name):
            self._due.append((name, event))
            if len(self._due) == 1:
                self._background.spawn(self._work)

    async def _work(self) -> None:
        while self._due:
            await self._hooks.observe(*self._due[0])
            self._due.popleft()


async def call_user_code(function: Callable[..., Any], *args: object) -> Any:
    """Call a sync or async function. It ends with a result, an `Exception`, or our cancellation."""
    try:
        result = function(*args)
        return await result if inspect.isawaitable(result) else result
    except SystemExit as error:  # A script that was wrapped in a tool may call `exit`.
        raise RuntimeError(f"it called exit({error.code!r})") from None
    except anyio.get_cancelled_exc_class():
        if anyio.current_effective_deadline() == -math.inf or _asyncio_task_was_cancelled():
            raise
        # On asyncio, awaiting a future that someone else cancelled raises this too.
        raise RuntimeError("it awaited something that was cancelled") from None


def _asyncio_task_was_cancelled() -> bool:
    """When `asyncio.run` ends, it cancels every task directly, in no set order."""
    import asyncio

    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
