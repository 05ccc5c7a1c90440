"""`@tool`: a host tool from a plain function."""

import inspect
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from types import MethodType
from typing import Any, Generic, Self, TypeVar, overload

from harness_host.tools.define._returns import as_result
from harness_host.tools.define._signature import Signature, defining
from harness_host.tools.define._threads import run_in_daemon
from harness_protocol import Tool, ToolResult
from harness_protocol.errors import ConfigError
from harness_protocol.hooks import TurnContext

Returned = TypeVar("Returned")

_VALID_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


@dataclass(frozen=True, kw_only=True)
class FunctionTool(Tool, Generic[Returned]):
    """A tool that can still be called as the function, or the method, that it was made from."""

    function: Callable[..., Returned]
    signature: Signature

    def __call__(self, *args: Any, **kwargs: Any) -> Returned:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        if instance is None or not self.signature.is_method:
            return self
        method = MethodType(self.function, instance)
        return replace(self, function=method, run=_runner(method, self.signature))


@overload
def tool(
    function: Callable[..., Returned],
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    timeout: float = 90,
    needs_approval: bool = False,
    replay_safe: bool = False,
) -> FunctionTool[Returned]: ...


@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    timeout: float = 90,
    needs_approval: bool = False,
    replay_safe: bool = False,
) -> Callable[[Callable[..., Returned]], FunctionTool[Returned]]: ...


def tool(function: Any = None, /, **options: Any) -> Any:
    """Make a host tool of a sync or async function, or of a method.

    The schema comes from the annotations and the docstring; a parameter of type `TurnContext` gets
    the turn's context instead. `timeout` is in seconds, starts after any approval, and 0 is none.
    `replay_safe` says that running it twice is harmless. Raises `ConfigError` for a bad definition.
    """
    return partial(_define, **options) if function is None else _define(function, **options)


def _define(
    function: Callable[..., Returned],
    *,
    name: str | None = None,
    description: str | None = None,
    timeout: float = 90,
    needs_approval: bool = False,
    replay_safe: bool = False,
) -> FunctionTool[Returned]:
    if not callable(function):
        raise ConfigError(f"@tool takes a function, not {function!r}; give options by keyword")
    name = getattr(defining(function), "__name__", "") if name is None else name
    if not _VALID_NAME.fullmatch(name):
        raise ConfigError(f"tool {name!r} needs a name= of 1 to 64 ASCII letters, digits, _ or -")
    if not (isinstance(timeout, int | float) and timeout >= 0):
        raise ConfigError(f"tool {name}: timeout must be a number of seconds, or 0 for none")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigError(f"tool {name} is a generator; return its result instead")
    try:
        signature = Signature(function)
    except (TypeError, NameError, ValueError) as error:
        raise ConfigError(f"tool {name} has no schema: {error}") from None
    return FunctionTool(
        name=name,
        description=signature.description if description is None else description,
        input_schema=signature.schema,
        run=_runner(function, signature),
        timeout=timeout,
        needs_approval=needs_approval,
        replay_safe=replay_safe,
        checks_arguments=signature.check,
        function=function,
        signature=signature,
    )


def _runner(
    function: Callable[..., Any], signature: Signature
) -> Callable[[dict[str, Any], TurnContext], Awaitable[ToolResult]]:
    async def in_thread(**keywords: Any) -> Any:
        value = await run_in_daemon(partial(function, **keywords))
        return await value if inspect.isawaitable(value) else value

    call = function if inspect.iscoroutinefunction(function) else in_thread

    async def run(arguments: dict[str, Any], turn: TurnContext) -> ToolResult:
        value = await call(**signature.keywords(arguments, turn))
        return ToolResult(value) if type(value) is str else await as_result(value)

    return run
