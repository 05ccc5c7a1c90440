"""Finding each attempt its account, and a child that holds its thread up to date."""

import os
import shutil
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio.to_thread
from msgspec.structs import replace

from harness_claude._attempt import ClaudeAttempt
from harness_claude._connection import ClaudeConnection, VersionQuery, check_version
from harness_claude._launch import (
    KEY_VARIABLE,
    TOKEN_VARIABLE,
    Account,
    Launch,
    how_to_log_in,
    keyed_account,
    launch_for,
    needs_own_home,
    users_login,
)
from harness_claude._program import find_command, how_to_install
from harness_claude._wire import Greeting
from harness_protocol import (
    Attempt,
    AttemptResult,
    AuthState,
    Binding,
    Entry,
    HarnessContext,
    HarnessSettings,
    HostLink,
    Report,
    Route,
)
from harness_protocol.errors import AuthError, HandshakeError, SelectionError, StorageError
from harness_protocol.transport import Pool

_UNSAVED = "--no-session-persistence"
_DEFAULT_ROUTE = Route(provider="anthropic", model="")


class _ThreadLostError(HandshakeError):
    """The CLI would not resume the thread."""


class Driver:
    """Runs attempts on a pool of CLI children. `on_version` hears the version of each one used.

    The CLI keeps each thread in a file, which can lose turns without saying so. After an answer we
    therefore store that message's id in the binding, as `tip`. Resuming at the tip fails if the
    file lacks it, and the thread is then rebuilt.
    """

    def __init__(
        self,
        context: HarnessContext,
        settings: HarnessSettings,
        on_version: Callable[[str | None], None],
    ) -> None:
        self._context, self._settings, self._on_version = context, settings, on_version
        self._home = context.state_dir / "home"
        self._pool: Pool[ClaudeConnection] = Pool(context, settings)
        self._running: dict[str, ClaudeAttempt] = {}
        self._has_login: bool | None = None

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def inspect(self, route: Route | None) -> Report:
        account = await self._account(route or _DEFAULT_ROUTE)
        greeting = await self._greet(account)
        program = self._command()[0]
        missing = AuthState("missing", how_to_log_in(program))
        return Report(
            program=program,
            auth=missing if greeting.account.is_missing else AuthState("ready", account.source),
            models=tuple(dict.fromkeys(m.resolved_model or m.value for m in greeting.models)),
        )

    async def run(
        self, attempt: Attempt, host: HostLink, *, compact: bool = False
    ) -> AttemptResult:
        running = self._running[attempt.id] = ClaudeAttempt(attempt, host, compacts=compact)
        try:
            launch = launch_for(attempt, await self._account(attempt.route))
            if attempt.binding is None:
                return await self._run_new(running, launch, attempt.missed)
            with suppress(_ThreadLostError):
                return await self._resume(running, launch, attempt.binding)
            return await self._run_new(running, launch, await host.history())
        finally:
            del self._running[attempt.id]
            running.begun.set()

    async def steer(self, attempt_id: str, text: str) -> bool:
        return (running := self._running.get(attempt_id)) is not None and await running.steer(text)

    async def reset(self, session: str, binding: Binding | None) -> None:
        if binding is not None:
            await self._release(binding.thread)
            await anyio.to_thread.run_sync(_remove_thread, self._home, binding.thread)

    async def _resume(
        self, running: ClaudeAttempt, launch: Launch, binding: Binding
    ) -> AttemptResult:
        current = (launch, binding.revision)
        if any((c.launch, c.revision) != current for c in self._pool.children(binding.thread)):
            await self._release(binding.thread)
        flags = [f"--resume={binding.thread}"]
        if tip := binding.data.get("tip"):
            flags.append(f"--resume-session-at={tip}")
        async with self._lease(binding.thread, launch, flags) as connection:
            return await self._drive(connection, running, binding.thread, running.attempt.missed)

    async def _run_new(
        self, running: ClaudeAttempt, launch: Launch, history: Sequence[Entry]
    ) -> AttemptResult:
        thread, one_off = str(uuid.uuid4()), running.attempt.session is None
        flags = [_UNSAVED if one_off else f"--session-id={thread}"]
        async with self._lease(thread, launch, flags) as connection:
            if one_off:
                self._pool.retire(connection)
            return await self._drive(connection, running, thread, history)

    async def _drive(
        self,
        connection: ClaudeConnection,
        running: ClaudeAttempt,
        thread: str,
        missed: Sequence[Entry],
    ) -> AttemptResult:
        if connection.greeting.account.is_missing:
            self._pool.retire(connection)
            error = AuthError(
                f"the Claude CLI is not logged in; {how_to_log_in(connection.command[0])}"
            )
            return error.as_result(replay_safe=True)
        await running.host.bind(Binding(thread))
        connection.check()
        try:
            result = await running.run(connection, missed)
        finally:
            # With a prompt still unanswered, the turn was interrupted or we gave up on it.
            if running.translator.prompts and connection.failure is None:
                self._pool.retire(connection)
                await connection.stop()
        if tip := running.translator.tip:
            await running.host.bind(Binding(thread, {"tip": tip}))
        return result

    @asynccontextmanager
    async def _lease(
        self, key: str, launch: Launch, flags: Sequence[str]
    ) -> AsyncIterator[ClaudeConnection]:
        command = self._command()
        spare = ClaudeConnection(
            command, launch, flags, context=self._context, settings=self._settings
        )
        try:
            async with self._pool.lease(key, lambda: spare) as connection:
                self._on_version(connection.greeting.claude_code_version)
                yield connection
        except HandshakeError as error:
            if spare.thread_is_lost:
                raise _ThreadLostError(error.message) from None
            if spare.greeting.claude_code_version is None:
                query = VersionQuery(command, context=self._context, settings=self._settings)
                if version := await query.ask():
                    check_version(version, self._settings, spare.name)
            raise

    async def _release(self, thread: str) -> None:
        """Close the thread's child, and wait, so that two never write its file."""
        for connection in self._pool.children(thread):
            self._pool.retire(connection)
            await connection.aclose()

    async def _greet(self, account: Account) -> Greeting:
        launch = Launch(account=account, workspace=os.sep)
        async with self._lease(str(uuid.uuid4()), launch, [_UNSAVED]) as connection:
            self._pool.retire(connection)
            return connection.greeting

    async def _account(self, route: Route) -> Account:
        """The route's own key, else the user's login, else the key in the environment."""
        route = replace(route, api_key=self._settings.env.get(KEY_VARIABLE) or route.api_key)
        has_token = TOKEN_VARIABLE in self._settings.env
        if not (has_token or needs_own_home(route)):
            if not os.environ.get(KEY_VARIABLE):
                return users_login()
            if self._has_login is None:
                self._has_login = not (await self._greet(users_login())).account.is_missing
            if self._has_login:
                return users_login()
        try:
            self._home.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(f"cannot create {self._home}: {error.strerror}") from None
        return keyed_account(route, self._home, has_token=has_token)

    def _command(self) -> tuple[str, ...]:
        if (command := find_command(self._settings)) is None:
            raise SelectionError(how_to_install(self._settings))
        return command


def _remove_thread(home: Path, thread: str) -> None:
    for path in home.glob(f"projects/*/{uuid.UUID(thread)}*"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
