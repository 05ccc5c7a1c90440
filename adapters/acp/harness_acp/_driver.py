"""Finding each attempt a child that holds its session, up to date."""

import math
import os
import tempfile
from collections.abc import Callable
from functools import partial

import anyio
from msgspec.structs import replace

from harness_acp._agents import ERASING, Agent, identify
from harness_acp._attempt import AcpAttempt
from harness_acp._connection import AcpConnection
from harness_acp._launch import for_any_agent
from harness_acp._options import describe_skills, needs_known_agent, require_options
from harness_acp._session import Session, can_continue, deletable_sessions
from harness_protocol import (
    Attempt,
    AttemptResult,
    AuthState,
    Binding,
    HarnessContext,
    HarnessSettings,
    HostError,
    HostLink,
    Report,
    Waits,
    events,
    run_in_thread,
)
from harness_protocol._acp import Greeting
from harness_protocol.errors import AuthError, HandshakeError, SelectionError
from harness_protocol.transport import Pool


class _Underway:
    """An attempt that the driver has. `ready` is set once its prompt is sent, or never will be."""

    def __init__(self) -> None:
        self.ready = anyio.Event()
        self.running: AcpAttempt | None = None


class Driver:
    """Runs attempts on a pool of agents, one child for each session.

    `on_greeting` is given each child's reply to `initialize`.
    """

    def __init__(
        self,
        harness: str,
        context: HarnessContext,
        settings: HarnessSettings,
        on_greeting: Callable[[Greeting], None],
    ) -> None:
        self._settings, self._on_greeting = settings, on_greeting
        self._make = partial(AcpConnection, harness, context, self._identify)
        self._agent: Agent | None = None
        self._underway: dict[str, _Underway] = {}
        self._pool: Pool[AcpConnection] = Pool(context, settings)

    async def run(self, attempt: Attempt, host: HostLink) -> AttemptResult:
        self._underway[attempt.id] = _Underway()
        try:
            if self._agent is None and needs_known_agent(attempt):
                await self._meet_agent(attempt.workspace)
            if attempt.skills:
                skills = await run_in_thread(describe_skills, attempt.skills)
                parts = filter(None, (attempt.instructions, skills))
                attempt = replace(attempt, instructions="\n\n".join(parts))
            result, lost = await self._try(attempt, host, rebuild=False)
            if lost:
                result, _ = await self._try(attempt, host, rebuild=True)
            return result
        finally:
            self._underway.pop(attempt.id).ready.set()

    async def steer(self, attempt_id: str, text: str) -> bool:
        if (underway := self._underway.get(attempt_id)) is None:
            return False
        await underway.ready.wait()
        return underway.running is not None and await underway.running.steer(text)

    async def inspect(self) -> Report:
        """Open a session, since only that tells the models, and whether the agent needs a login."""
        with tempfile.TemporaryDirectory() as cwd:
            make = partial(self._make, self._settings, cwd)
            async with self._pool.lease(object(), make) as connection:
                self._pool.retire(connection)
                program = connection.command[0]
                try:
                    await connection.new_session({"cwd": cwd, "mcpServers": []})
                except AuthError as error:
                    return Report(program=program, auth=AuthState("missing", error.message))
                models = connection.models.values if connection.models else ()
                auth = AuthState("ready", "the agent's own login or key")
                return Report(program=program, auth=auth, models=models)

    async def reset(self, session: str, binding: Binding | None) -> None:
        """Stop the session's child, so that it writes no more, and have a new one erase it."""
        for connection in self._pool.children(session):
            self._pool.retire(connection)
            await connection.aclose()
        if binding is None or not (ids := deletable_sessions(binding)):
            return
        workspace = binding.data.get("workspace", "")  # The command may be relative to it.
        cwd = workspace if os.path.isdir(workspace) else tempfile.gettempdir()
        make = partial(self._make, self._settings, cwd, ERASING)
        async with self._pool.lease(object(), make) as connection:
            self._pool.retire(connection)
            for id in ids:
                await connection.delete_session(id)
            await connection.aclose()

    async def aclose(self) -> None:
        await self._pool.aclose()

    def _identify(self, greeting: Greeting) -> None:
        self._agent = identify(greeting)
        self._on_greeting(greeting)

    async def _meet_agent(self, cwd: str) -> None:
        """Start a child only to hear which agent it is. Attempts that wait for that share it."""
        make = partial(self._make, self._settings, cwd)
        async with self._pool.lease(self, make, turns=math.inf) as connection:
            self._pool.retire(connection)

    def _settings_for(self, agent: Agent | None, attempt: Attempt) -> HarnessSettings:
        settings = for_any_agent(self._settings, attempt)
        return agent.launch(settings, attempt) if agent and agent.launch else settings

    async def _try(
        self, attempt: Attempt, host: HostLink, *, rebuild: bool
    ) -> tuple[AttemptResult, bool]:
        """The result, and whether the bound session turned out to be gone."""
        key = object() if attempt.session is None else attempt.session
        settings = self._settings_for(self._agent, attempt)
        for connection in self._pool.children(key):
            is_stale = connection.origin.has_changed() or connection.settings != settings
            if rebuild or is_stale or not can_continue(connection, attempt):
                self._pool.retire(connection)
                await connection.aclose()  # It must have stopped writing before another one loads.
        make = partial(self._make, settings, attempt.workspace)
        async with self._pool.lease(key, make) as connection:
            if attempt.session is None:
                self._pool.retire(connection)
            connection.off_duty = False
            if connection.session_id is None:
                self._warn_of_variables(connection, host)
            session = Session(connection, attempt, host)
            try:
                prompt = await self._set_up(connection, session, attempt, rebuild=rebuild)
            except HostError as error:
                return error.as_result(replay_safe=True), False
            underway = self._underway[attempt.id]
            underway.running = running = AcpAttempt(connection, attempt, host)
            model = connection.models and connection.models.current
            try:
                result = await running.run(prompt, underway.ready.set)
            finally:
                if running.closed_child:
                    self._pool.retire(connection)  # We closed it, so it does not count as a crash.
            if session.resumed and running.session_lost:
                return result, True
            if result.error is not None and result.error.kind == "auth":
                self._pool.retire(connection)  # Only a new child is sure to read a new login.
                await connection.aclose()
            if result.status == "completed":
                binding = session.completed(compacted=running.translator.compacted)
                result = replace(result, binding=binding)
            if connection.models and (current := connection.models.current) and current != model:
                result = replace(result, model=current.removeprefix(f"{attempt.route.provider}/"))
            return result, False

    def _warn_of_variables(self, connection: AcpConnection, host: HostLink) -> None:
        """Without one of these, the agent may use another account than it does when run alone."""
        wanted = (name for name in connection.agent.variables if os.environ.get(name))
        if dropped := [name for name in wanted if name not in self._settings.env]:
            host.emit(
                events.Notice(
                    f"{connection.harness} is not given {', '.join(dropped)} from the host's "
                    f"environment; to pass a variable, add it to harnesses.{connection.harness}.env"
                )
            )

    async def _set_up(
        self, connection: AcpConnection, session: Session, attempt: Attempt, *, rebuild: bool
    ) -> object:
        require_options(connection, attempt)
        if connection.settings != self._settings_for(connection.agent, attempt):
            raise HandshakeError(f"{connection.name} is now another agent; send the message again")
        try:
            with Waits.current().before_prompt():
                await session.open(rebuild=rebuild)
                return await session.prepare()
        except BaseException as error:
            if not (session.resumed and isinstance(error, SelectionError)):
                self._pool.retire(connection)  # Nobody knows what state its session is in.
            connection.end_duty(replied=False)
            raise
