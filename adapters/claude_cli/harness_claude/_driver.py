"""Finding each attempt a child that holds its thread up to date."""

import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress

from msgspec.structs import replace

from harness_claude._applied import check_model, notice_of_thinking, notices_at_start
from harness_claude._attempt import ClaudeAttempt
from harness_claude._branch import copy_thread
from harness_claude._connection import ClaudeConnection
from harness_claude._failures import explain, how_to_log_in, refused_variable
from harness_claude._folder import ThreadFolder, erase_session
from harness_claude._launch import Launch
from harness_claude._launcher import Launcher
from harness_claude._program import find_command, how_to_install
from harness_claude._receipt import (
    Receipt,
    binding_during,
    binding_of,
    has_receipt,
    lacks_messages,
    read_receipt,
    write_receipt,
)
from harness_claude._sandbox import find_problem
from harness_claude._variables import chosen_clouds
from harness_claude._version import VersionQuery, check_version
from harness_claude._wire import Greeting
from harness_protocol import (
    Attempt,
    AttemptResult,
    AuthState,
    Binding,
    Branch,
    Entry,
    HarnessContext,
    HarnessSettings,
    HostLink,
    Report,
    Route,
    TokenUsage,
    run_in_thread,
)
from harness_protocol.errors import AuthError, HandshakeError, SelectionError
from harness_protocol.events import Notice
from harness_protocol.transport import Pool

_UNSAVED = "--no-session-persistence"
_DEFAULT_ROUTE = Route(provider="anthropic", model="")


class _ThreadLostError(Exception):
    """The CLI would not resume the thread, or the thread lacks part of the conversation."""


class Driver:
    """Runs attempts on a pool of CLI children. `on_version` hears the version of each one used.

    A child that is running has its thread in memory. A new child reads it from a file, which we
    check against the last attempt's receipt. A thread that fails the check is rebuilt.
    """

    def __init__(
        self,
        context: HarnessContext,
        settings: HarnessSettings,
        on_version: Callable[[str | None], None],
    ) -> None:
        self._context, self._settings, self._on_version = context, settings, on_version
        self._pool: Pool[ClaudeConnection] = Pool(context, settings)
        self._running: dict[str, ClaudeAttempt] = {}
        # Unlike the pool's list, this has the children that are still starting or closing.
        self._children: set[ClaudeConnection] = set()
        self._launcher = Launcher(context, settings, self._greet)

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def inspect(self, route: Route | None) -> Report:
        launch = await self._launcher.for_route(route or _DEFAULT_ROUTE)
        greeting = await self._greet(launch)
        program = self._command()[0]
        # The CLI looks for a cloud's credentials only when it sends a request.
        auth = AuthState(
            "unknown" if chosen_clouds(launch.env) else "ready",
            launch.account.describe(greeting.account),
        )
        missing = AuthState("missing", how_to_log_in(program))
        return Report(
            program=program,
            auth=missing if greeting.account.is_missing else auth,
            models=tuple(dict.fromkeys(m.resolved_model or m.value for m in greeting.models)),
            sandbox_problem=await find_problem(launch.env),
        )

    async def run(
        self, attempt: Attempt, host: HostLink, *, compact: bool = False
    ) -> AttemptResult:
        running = self._running[attempt.id] = ClaudeAttempt(attempt, host, compacts=compact)
        try:
            launch = await self._launcher.for_attempt(attempt, host)
            if attempt.branch is not None:
                with suppress(_ThreadLostError):  # The attempt has the whole history too.
                    return await self._branch(running, launch, attempt.branch)
            if attempt.binding is None:
                return await self._run_new(running, launch, attempt.missed)
            try:
                return await self._resume(running, launch, attempt.binding)
            except _ThreadLostError as why:
                host.emit(Notice(f"the Claude CLI's thread is being rebuilt, because {why}"))
            return await self._run_new(running, launch, await host.history())
        finally:
            del self._running[attempt.id]
            running.begun.set()

    def binds_again(self, binding: Binding) -> bool:
        return any(child.revision == binding.revision for child in self._pool.children())

    async def steer(self, attempt_id: str, text: str) -> bool:
        return (running := self._running.get(attempt_id)) is not None and await running.steer(text)

    async def reset(self, session: str, binding: Binding | None) -> None:
        for connection in self._children_of(session):
            await self._close(connection)
        shared = binding.thread if binding and not has_receipt(binding) else None
        await run_in_thread(erase_session, self._context.state_dir, session, shared)

    async def _resume(
        self, running: ClaudeAttempt, launch: Launch, binding: Binding
    ) -> AttemptResult:
        folder = self._folder(running.attempt.session, binding.thread)
        current = (launch, binding.revision, None)
        for connection in self._children_of(folder.session):
            is_current = (connection.launch, connection.revision, connection.failure) == current
            if not is_current or connection.origin.has_changed():
                await self._close(connection)
        if not has_receipt(binding):
            await run_in_thread(folder.take_from_shared_home)
        if (receipt := read_receipt(folder.receipt, binding)) is None:
            raise _ThreadLostError("its last turn may not have been saved")
        return await self._run_saved(running, launch, folder, receipt, running.attempt.missed)

    async def _branch(
        self, running: ClaudeAttempt, launch: Launch, branch: Branch
    ) -> AttemptResult:
        old = self._folder(branch.session, branch.binding.thread)
        new, tip = self._folder(running.attempt.session), branch.binding.data.get("point")
        for connection in self._children_of(new.session):
            await self._close(connection)
        if not (tip and await run_in_thread(copy_thread, old, tip, new, launch.account.users_home)):
            raise _ThreadLostError("it cannot be copied")
        return await self._run_saved(running, launch, new, Receipt(messages=(tip,), tip=tip), ())

    async def _run_saved(
        self,
        running: ClaudeAttempt,
        launch: Launch,
        folder: ThreadFolder,
        receipt: Receipt,
        missed: Sequence[Entry],
    ) -> AttemptResult:
        flags = [f"--resume={folder.thread}"]
        if receipt.tip:
            flags.append(f"--resume-session-at={receipt.tip}")
        async with self._lease(folder, launch, flags) as connection:
            home = launch.account.users_home or folder.home
            if not connection.revision:
                if await run_in_thread(lacks_messages, home, folder.thread, receipt):
                    raise _ThreadLostError("it lacks part of the conversation")
                connection.spent = await connection.totals()
            return await self._drive(connection, running, missed, receipt)

    async def _run_new(
        self, running: ClaudeAttempt, launch: Launch, history: Sequence[Entry]
    ) -> AttemptResult:
        folder = self._folder(session := running.attempt.session)
        for connection in self._children_of(session):
            await self._close(connection)
        flags = [_UNSAVED if session is None else f"--session-id={folder.thread}"]
        async with self._lease(folder, launch, flags) as connection:
            if session is None:
                self._pool.retire(connection)
            connection.spent = TokenUsage()
            return await self._drive(connection, running, history, Receipt())

    async def _drive(
        self,
        connection: ClaudeConnection,
        running: ClaudeAttempt,
        missed: Sequence[Entry],
        earlier: Receipt,
    ) -> AttemptResult:
        if connection.greeting.account.is_missing:
            self._pool.retire(connection)
            error = AuthError(
                f"the Claude CLI is not logged in; {how_to_log_in(connection.command[0])}"
            )
            return error.as_result(replay_safe=True)
        folder, launch, attempt = connection.folder, connection.launch, running.attempt
        check_model(connection, attempt.route.model)
        notices = [] if connection.revision else notices_at_start(connection)
        for message in filter(None, (*notices, notice_of_thinking(connection, attempt))):
            running.host.emit(Notice(message))
        await running.host.bind(binding_during(folder.thread, attempt.binding))
        connection.check()
        try:
            result = await running.run(connection, missed)
        finally:
            if running.translator.stopping:
                self._pool.retire(connection)  # We closed it, so it does not count as a crash.
            # The receipt is a file, since an interrupted attempt can no longer change its binding.
            if folder.session is not None and running.begun.is_set():
                write_receipt(folder.receipt, running.receipt(earlier))
        if result.error is None:
            return replace(result, binding=binding_of(folder.thread, running.translator.tip))
        if result.error.kind == "auth":  # A new child looks for the credential anew.
            self._pool.retire(connection)
        account, notice = (
            launch.account.describe(connection.greeting.account),
            launch.account.notice,
        )
        return replace(result, error=explain(result.error, launch.env, account, notice))

    @asynccontextmanager
    async def _lease(
        self, folder: ThreadFolder, launch: Launch, flags: Sequence[str]
    ) -> AsyncIterator[ClaudeConnection]:
        started: ClaudeConnection | None = None

        def make() -> ClaudeConnection:
            nonlocal started
            started = ClaudeConnection(
                self._command(),
                launch,
                folder,
                flags,
                on_gone=self._children.discard,
                context=self._context,
                settings=self._settings,
            )
            self._children.add(started)
            return started

        try:
            async with self._pool.lease(folder.thread, make) as connection:
                self._on_version(connection.greeting.claude_code_version)
                yield connection
        except HandshakeError as error:
            if refusal := refused_variable(error):
                raise refusal from None
            if started and started.thread_is_lost:
                raise _ThreadLostError("it is gone, or lacks its last answer") from None
            if started and started.greeting.claude_code_version is None:
                command = self._command()
                query = VersionQuery(command, context=self._context, settings=self._settings)
                if version := await query.ask():
                    check_version(version, self._settings, started.name)
            raise
        finally:
            if started and not started.revision:  # It ran no turn, and is of no use to another.
                self._pool.retire(started)

    def _folder(self, session: str | None, thread: str | None = None) -> ThreadFolder:
        for connection in self._children_of(session):
            if connection.folder.thread == thread:
                return connection.folder
        return ThreadFolder(self._context.state_dir, session, thread or str(uuid.uuid4()))

    def _children_of(self, session: str | None) -> list[ClaudeConnection]:
        return [] if session is None else [c for c in self._children if c.folder.session == session]

    async def _close(self, connection: ClaudeConnection) -> None:
        """Close a child, and wait, so that it writes its thread no more."""
        self._pool.retire(connection)
        await connection.aclose()

    async def _greet(self, launch: Launch) -> Greeting:
        async with self._lease(self._folder(None), launch, [_UNSAVED]) as connection:
            return connection.greeting

    def _command(self) -> tuple[str, ...]:
        if (command := find_command(self._settings)) is None:
            raise SelectionError(how_to_install(self._settings))
        return command
