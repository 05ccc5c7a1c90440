"""Gives each attempt a child that holds its thread, up to date."""

import os
import shutil
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio.to_thread
from msgspec.structs import replace

from harness_claude._account import (
    KEY_VARIABLE,
    TOKEN_VARIABLE,
    Account,
    how_to_log_in,
    keyed_account,
    needs_own_home,
    users_login,
)
from harness_claude._cli import Cli, VersionQuery, check_version
from harness_claude._launch import Launch, launch_for
from harness_claude._program import find_command, how_to_install
from harness_claude._turn import Turn
from harness_claude._wire import Greeting
from harness_protocol import (
    Attempt,
    AttemptResult,
    AuthState,
    Binding,
    Entry,
    Harness,
    HarnessContext,
    HarnessSettings,
    HostLink,
    Report,
    Route,
    prompt_with_history,
)
from harness_protocol.errors import AuthError, HandshakeError, SelectionError, StorageError
from harness_protocol.transport import Pool

_UNSAVED = "--no-session-persistence"
_DEFAULT_ROUTE = Route(provider="anthropic", model="")


class _ThreadLostError(HandshakeError):
    """The CLI would not resume the thread."""


class Runtime:
    """After an answer, a binding's data holds its id as `tip`.

    Resuming at the tip proves that the CLI's own file has lost no turn.
    """

    def __init__(
        self, harness: Harness, context: HarnessContext, settings: HarnessSettings
    ) -> None:
        self._harness, self._context, self._settings = harness, context, settings
        self._home = context.state_dir / "home"
        self._pool: Pool[Cli] = Pool(context, settings)
        self._turns: dict[str, Turn] = {}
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
        turn = self._turns[attempt.id] = Turn(attempt, host, compacts=compact)
        try:
            launch = launch_for(attempt, await self._account(attempt.route))
            if attempt.binding is None:
                return await self._run_new(turn, launch, attempt.missed)
            with suppress(_ThreadLostError):
                return await self._resume(turn, launch, attempt.binding)
            return await self._run_new(turn, launch, await host.history())
        finally:
            del self._turns[attempt.id]
            turn.begun.set()

    async def steer(self, attempt_id: str, text: str) -> bool:
        if (turn := self._turns.get(attempt_id)) is None or turn.compacts:
            return False
        await turn.begun.wait()
        for cli in self._pool.children():
            if cli.turn is turn and not turn.done.is_set():
                cli.prompt(text)
                return True
        return False

    async def reset(self, session: str, binding: Binding | None) -> None:
        if binding is not None:
            await self._release(binding.thread)
            await anyio.to_thread.run_sync(_remove_thread, self._home, binding.thread)

    async def _resume(self, turn: Turn, launch: Launch, binding: Binding) -> AttemptResult:
        current = (launch, binding.revision)
        if any((c.launch, c.revision) != current for c in self._pool.children(binding.thread)):
            await self._release(binding.thread)
        flags = [f"--resume={binding.thread}"]
        if tip := binding.data.get("tip"):
            flags.append(f"--resume-session-at={tip}")
        async with self._lease(binding.thread, launch, flags) as cli:
            return await self._drive(cli, turn, binding.thread, turn.attempt.missed)

    async def _run_new(self, turn: Turn, launch: Launch, history: Sequence[Entry]) -> AttemptResult:
        thread, one_off = str(uuid.uuid4()), turn.attempt.session is None
        flags = [_UNSAVED if one_off else f"--session-id={thread}"]
        async with self._lease(thread, launch, flags) as cli:
            if one_off:
                self._pool.retire(cli)
            return await self._drive(cli, turn, thread, history)

    async def _drive(
        self, cli: Cli, turn: Turn, thread: str, missed: Sequence[Entry]
    ) -> AttemptResult:
        attempt, host = turn.attempt, turn.host
        if cli.greeting.account.is_missing:
            self._pool.retire(cli)
            error = AuthError(f"the Claude CLI is not logged in; {how_to_log_in(cli.command[0])}")
            return error.as_result(replay_safe=True)
        await host.bind(Binding(thread))
        cli.check()
        cli.begin(turn)
        try:
            if turn.compacts:
                cli.compact(prompt_with_history("", missed))
            else:
                cli.prompt(prompt_with_history(attempt.prompt, missed), attempt.images)
            turn.begun.set()
            result = await cli.wait_result()
        finally:
            cli.turn = None
            if turn.translator.prompts and cli.failure is None:
                self._pool.retire(cli)
                await cli.stop()
        if tip := turn.translator.tip:
            await host.bind(Binding(thread, {"tip": tip}))
        return result

    @asynccontextmanager
    async def _lease(self, key: str, launch: Launch, flags: Sequence[str]) -> AsyncIterator[Cli]:
        command = self._command()
        spare = Cli(command, launch, flags, context=self._context, settings=self._settings)
        try:
            async with self._pool.lease(key, lambda: spare) as cli:
                self._harness.version = cli.greeting.claude_code_version
                yield cli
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
        for cli in self._pool.children(thread):
            self._pool.retire(cli)
            await cli.aclose()

    async def _greet(self, account: Account) -> Greeting:
        launch = Launch(account=account, workspace=os.sep)
        async with self._lease(str(uuid.uuid4()), launch, [_UNSAVED]) as cli:
            self._pool.retire(cli)
            return cli.greeting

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
