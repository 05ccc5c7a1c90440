"""Calling hooks and middleware. Those that guard something fail closed; observers only log."""

import logging
from typing import Any, TypeVar

import anyio
import msgspec
from msgspec.structs import astuple, replace

from harness_host._calls import call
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
    def __init__(self, registry: Registry, secrets: Secrets) -> None:
        self._registry, self._secrets = registry, secrets

    def has(self, name: HookName) -> bool:
        return bool(self._registry.hooks[name])

    async def observe(self, name: HookName, event: object) -> None:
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
        """The result after each step. If one fails, the model never sees the raw result."""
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
                result = await call(handler.function, event)
            if limit.cancel_called:  # Even if the handler swallowed its cancellation.
                raise TimeoutError(f"it took over {seconds} s")
            return None if result is None or returns is None else _checked(result, returns)
        except Exception as error:
            # The cause goes to the log alone: it may quote what the handler was there to hide.
            failure = _HandlerFailed(f"the {name} of plugin {handler.plugin} failed")
            log.error("%s: %s", failure, self._secrets.redact(repr(error)))
            raise failure from None


def _checked(result: object, kind: type[T]) -> T:
    """Making a record checks none of its fields."""
    if not isinstance(result, kind):
        raise TypeError(f"it must return None or a {kind.__name__}")
    fields = zip(result.__struct_encode_fields__, astuple(result), strict=True)
    return msgspec.convert(dict(fields), kind)
