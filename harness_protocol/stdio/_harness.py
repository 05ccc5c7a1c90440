"""A configured program as a `Harness`: which routes it claims, and which child runs a turn."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from msgspec import Raw
from msgspec.structs import replace

from harness_protocol._contract.context import HarnessContext, HarnessSettings
from harness_protocol._contract.harness import Harness, HostLink, Report, Support
from harness_protocol._data.attempt import Attempt, Binding, Route
from harness_protocol._data.result import AttemptResult
from harness_protocol.errors import ConfigError, HandshakeError, HostError, StorageError
from harness_protocol.stdio import messages as wire
from harness_protocol.stdio._connection import StdioConnection
from harness_protocol.transport._jsonrpc import METHOD_NOT_FOUND, RpcError
from harness_protocol.transport._pool import Pool
from harness_protocol.transport._programs import configured_support
from harness_protocol.transport._recording import ReplayRules


class StdioHarness(Harness):
    """Runs attempts on a program that speaks Harness Protocol 1.

    A child runs the turns of one tenant's key, or else those that have no key of their own. So no
    mistake of the program can give one tenant's key or variables to another tenant's turn.
    """

    placement = "child process"

    def __init__(self, id: str, settings: HarnessSettings) -> None:
        if not settings.command:
            raise ConfigError(f"harnesses.{id} has no command; name the program to run")
        self.id = self.label = id
        self._settings = settings

    def supports(self, route: Route, *, pinned: bool) -> Support:
        return configured_support(self.id, self._settings, route, pinned=pinned)

    def replay_rules(self) -> ReplayRules:
        from harness_protocol.stdio._replay_rules import StdioRules

        return StdioRules()

    async def open(self, context: HarnessContext) -> None:
        self._context = context
        self._pool: Pool[StdioConnection] = Pool(context, self._settings)

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def negotiate(self) -> None:
        children = self._pool.children()
        outdated = [child for child in children if child.origin.has_changed()]
        for child in outdated:
            self._pool.retire(child)
        # The child that replaces an outdated one may have another contract.
        if self.version is None or len(outdated) == len(children):
            async with self._any_child():
                pass

    async def inspect(self, route: Route | None) -> Report:
        async with self._any_child() as child:
            try:
                report = await child.call("harness/inspect", wire.InspectParams(route), Report)
            except RpcError as error:
                _raise_unless_unknown(child, error)
                report = Report()
        return replace(report, program=report.program or self._settings.command[0])

    async def run(self, attempt: Attempt, host: HostLink) -> AttemptResult:
        async with self._child_for(attempt) as child:
            return await child.run("turn/run", attempt, host)

    async def compact(self, attempt: Attempt, host: HostLink) -> AttemptResult:
        if self.contract.compaction == "none":
            return await super().compact(attempt, host)
        async with self._child_for(attempt) as child:
            return await child.run("session/compact", attempt, host)

    async def steer(self, attempt_id: str, text: str) -> bool:
        child = next((c for c in self._pool.children() if attempt_id in c.attempts), None)
        if child is None or not self.contract.steering:
            return False
        params = wire.SteerParams(attempt_id, text)
        try:
            return (await child.call("turn/steer", params, wire.SteerResult)).accepted
        except HostError:
            return False

    async def reset(self, session: str, binding: Binding | None) -> None:
        try:
            await self._reset(wire.ResetParams(session, binding))
        except HostError as error:
            raise StorageError(f"{self.id} did not erase the session: {error}") from None

    async def _reset(self, params: wire.ResetParams) -> None:
        children = self._pool.children()
        holders = [child for child in children if params.session in child.sessions]
        for child in holders:
            await _reset(child, params)
            if any(turn.session == params.session for turn in child.abandoned.values()):
                raise StorageError("it has not yet ended a turn that was interrupted")
            child.sessions.pop(params.session, None)
        if params.binding is None or holders:
            return
        # The thread may be on disk. A lease could wait for the turns of a retired child to end.
        if len(children) >= self._settings.max_children:
            await _reset(children[0], params)
        else:
            async with self._any_child() as child:
                await _reset(child, params)

    @asynccontextmanager
    async def _any_child(self) -> AsyncIterator[StdioConnection]:
        async with self._pool.lease(self.id, self._make, turns=math.inf) as child:
            self._adopt(child)
            yield child

    @asynccontextmanager
    async def _child_for(self, attempt: Attempt) -> AsyncIterator[StdioConnection]:
        """Borrow a child with room for a turn, preferring the one that last ran the session."""
        session = attempt.session
        key = (self.id, attempt.route.api_key) if attempt.credentials else self.id
        holders = (child for child in self._pool.children(key) if session in child.sessions)
        last = max(holders, key=lambda child: child.sessions[session or ""], default=None)
        turns = self.contract.turns_per_child
        async with self._pool.lease(key, self._make, turns=turns, prefer=last) as child:
            self._require_same_contract(child)
            if session is not None:
                child.remember(session)
            try:
                yield child
            finally:
                if child.ignored_interrupt:
                    self._pool.retire(child)

    def _require_same_contract(self, child: StdioConnection) -> None:
        """Raise `HandshakeError` if the child's contract is not the one that the host checked.

        The two can differ when the program was replaced on disk after an earlier child started.
        """
        cleared = self.contract
        self._adopt(child)
        if self.contract != cleared:
            for other in self._pool.children():
                if other.hello.contract != self.contract:
                    self._pool.retire(other)
            raise HandshakeError(f"{child.name} has changed its contract; send the message again")

    def _make(self) -> StdioConnection:
        return StdioConnection(self.id, self._context, self._settings)

    def _adopt(self, child: StdioConnection) -> None:
        hello = child.hello
        self.label, self.version, self.contract = hello.name, hello.version, hello.contract


async def _reset(child: StdioConnection, params: wire.ResetParams) -> None:
    try:
        await child.request("session/reset", params, Raw)
    except RpcError as error:
        _raise_unless_unknown(child, error)


def _raise_unless_unknown(child: StdioConnection, error: RpcError) -> None:
    """Raise the error unless it is "method not found": a harness may omit optional methods."""
    if error.code != METHOD_NOT_FOUND:
        raise RpcError(error.code, f"{child.name} answered: {error}", error.data) from None
