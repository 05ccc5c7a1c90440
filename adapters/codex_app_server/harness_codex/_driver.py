"""Finding each attempt its account, its child and its thread."""

import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial

import anyio
from msgspec import Raw

from harness_codex import _params, _wire
from harness_codex._attempt import CodexAttempt
from harness_codex._connection import CodexConnection
from harness_codex._home import list_thread
from harness_codex._launch import PROVIDER
from harness_codex._permissions import Guard
from harness_codex._program import Program, how_to_log_in
from harness_codex._routes import Account, accounts_for
from harness_codex._threads import Thread
from harness_protocol import (
    Attempt,
    AttemptResult,
    AuthState,
    Binding,
    Entry,
    HarnessContext,
    HarnessSettings,
    HostError,
    HostLink,
    Report,
    Route,
)
from harness_protocol.errors import AuthError
from harness_protocol.transport import Pool

_CREDENTIALS = {
    "route": "the provider's config",
    "login": "the Codex login",
    "environment": "OPENAI_API_KEY",
}


class _Running:
    """An attempt in progress. A steer that comes before its turn exists waits for `known`."""

    def __init__(self) -> None:
        self.attempt: CodexAttempt | None = None
        self.known = anyio.Event()


class Driver:
    """Runs attempts on a pool of Codex children. `version` is that of the child used last."""

    def __init__(
        self, program: Program, context: HarnessContext, settings: HarnessSettings
    ) -> None:
        self._program, self._settings = program, settings
        self._make = partial(CodexConnection, program, context=context, settings=settings)
        self._pool = Pool[CodexConnection](context, settings)
        self._running: dict[str, _Running] = {}
        self._logged_out: set[Account] = set()
        self.version: str | None = None

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def run(self, attempt: Attempt, host: HostLink, *, compact: bool) -> AttemptResult:
        running = self._running[attempt.id] = _Running()
        try:
            async with self._lease(attempt.route, Guard.of(attempt), attempt.binding) as connection:
                if connection.lacks_login:
                    raise AuthError(f"Codex is not logged in; {how_to_log_in(self._settings)}")
                return await self._run_on(connection, attempt, host, running, compact=compact)
        except HostError as error:  # Nothing has run: a turn that began returns a result.
            return error.as_result(replay_safe=True)
        finally:
            del self._running[attempt.id]
            running.known.set()

    async def steer(self, attempt_id: str, text: str) -> bool:
        if (running := self._running.get(attempt_id)) is None:
            return False
        await running.known.wait()
        return running.attempt is not None and await running.attempt.steer(text)

    async def unload(self, thread_id: str) -> None:
        self._release(thread_id)
        for connection in self._pool.children():
            await connection.threads.wait_released(thread_id)

    async def inspect(self, route: Route) -> Report:
        async with self._lease(route, Guard(), None) as connection:
            auth = AuthState("ready", _CREDENTIALS[connection.account.source])
            if connection.lacks_login:
                auth = AuthState("missing", how_to_log_in(self._settings))
            models = await _list_models(connection)
        return Report(program=self._program.command[0], auth=auth, models=models)

    def _release(self, thread_id: str) -> None:
        for connection in self._pool.children():
            connection.threads.release_idle(thread_id)

    @asynccontextmanager
    async def _lease(
        self, route: Route, guard: Guard, binding: Binding | None
    ) -> AsyncIterator[CodexConnection]:
        """Borrow a child of the first account that has a credential, or else of the last one."""
        *preferred, last = accounts_for(route, self._settings)
        while True:
            account = next((a for a in preferred if a not in self._logged_out), last)
            make = partial(self._make, account, guard)
            async with self._pool.lease((account, guard), make, turns=math.inf) as connection:
                self.version = connection.version
                # An older Codex cannot drop its stale copy of a thread.
                stale = (
                    binding and not connection.is_modern and connection.threads.is_behind(binding)
                )
                # A child reads the login only once, so a later `codex login` needs a new one.
                if stale or connection.lacks_login or connection.threads.worn_out:
                    self._pool.retire(connection)
                if connection.lacks_login and account != last:
                    self._logged_out.add(account)
                elif not stale and not connection.threads.worn_out:
                    yield connection
                    return

    async def _run_on(
        self,
        connection: CodexConnection,
        attempt: Attempt,
        host: HostLink,
        running: _Running,
        *,
        compact: bool,
    ) -> AttemptResult:
        guarded = connection.guard.turn_params(
            attempt.access, modern=connection.is_modern, fails_closed=connection.hooks_fail_closed
        )
        data = _params.fingerprint(attempt)
        resumed = await self._resume(connection, attempt, data)
        thread = resumed or await connection.threads.start(
            {
                **_params.start_params(attempt, connection.is_modern),
                "config": connection.thread_config,
            }
        )
        try:
            if not resumed and attempt.session is not None and connection.account.source == "route":
                list_thread(connection.context.state_dir, attempt.session, thread.id)
            missed: Sequence[Entry] = attempt.missed
            if attempt.binding and not resumed:
                missed = await host.history()
            elif attempt.binding and attempt.binding.data.get("setup") != data["setup"]:
                data["setup"] = None  # From now on, every turn sends its own setup.
            await _catch_up(connection, thread, attempt, host, data, missed)
            running.attempt = on_thread = CodexAttempt(connection, thread, attempt, host)
            running.known.set()
            if compact:
                return await on_thread.run("thread/compact/start", {})
            params = _params.turn_params(attempt, override_setup=data["setup"] is None)
            return await on_thread.run("turn/start", params | guarded)
        finally:
            runaway = running.attempt is not None and not running.attempt.stopped
            if runaway:
                self._pool.retire(connection)
            if runaway or attempt.session is None:
                connection.threads.release(thread)
            else:
                connection.threads.give_back(thread)

    async def _resume(
        self, connection: CodexConnection, attempt: Attempt, data: _wire.Json
    ) -> Thread | None:
        """The bound thread, unless it is gone or cannot serve this attempt."""
        if (binding := attempt.binding) is None:
            return None
        fits = all(binding.data.get(key) == data[key] for key in ("provider", "tools"))
        if fits and (thread := connection.threads.take(binding)):
            return thread
        self._release(binding.thread)
        if not fits:
            return None
        params = {**_params.thread_params(attempt), "config": connection.thread_config}
        if connection.account.has_own_provider:
            params["modelProvider"] = PROVIDER
        return await connection.threads.resume(binding.thread, params)


async def _catch_up(
    connection: CodexConnection,
    thread: Thread,
    attempt: Attempt,
    host: HostLink,
    data: _wire.Json,
    missed: Sequence[Entry],
) -> None:
    """Bind the thread before anything is written to it, then tell it what it missed."""
    thread.revision = attempt.id
    if attempt.session is not None:
        await host.bind(Binding(thread.id, data))
    for items in _params.history_batches(missed):
        await connection.call("thread/inject_items", {"threadId": thread.id, "items": items}, Raw)


async def _list_models(connection: CodexConnection) -> tuple[str, ...]:
    page = await connection.call_if_known("model/list", {"limit": 1000}, _wire.ModelPage)
    return tuple(entry.model for entry in page.data) if page else ()
