"""Finding each attempt a child that holds its session, up to date."""

import tempfile
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from harness_acp._attempt import AcpAttempt
from harness_acp._connection import AcpConnection
from harness_acp._session import Session, can_continue
from harness_acp._wire import Greeting
from harness_protocol import (
    Attempt,
    AttemptResult,
    AuthState,
    HarnessContext,
    HarnessSettings,
    HostError,
    HostLink,
    Report,
)
from harness_protocol.errors import AuthError, SelectionError
from harness_protocol.transport import Pool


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
        self._make = partial(AcpConnection, harness, context, settings, on_greeting)
        self._pool: Pool[AcpConnection] = Pool(context, settings)

    async def run(self, attempt: Attempt, host: HostLink) -> AttemptResult:
        result, lost = await self._try(attempt, host, rebuild=False)
        if lost:
            result, _ = await self._try(attempt, host, rebuild=True)
        return result

    async def inspect(self) -> Report:
        """Open a session, since only that tells the models, and whether the agent needs a login."""
        with tempfile.TemporaryDirectory() as cwd:
            async with self._pool.lease(object(), partial(self._make, cwd)) as connection:
                self._pool.retire(connection)
                program = connection.command[0]
                try:
                    await connection.new_session({"cwd": cwd, "mcpServers": []})
                except AuthError as error:
                    return Report(program=program, auth=AuthState("missing", error.message))
                models = connection.models.values if connection.models else ()
                auth = AuthState("ready", "the agent's own login or key")
                return Report(program=program, auth=auth, models=models)

    async def reset(self, session: str) -> None:
        for connection in self._pool.children(session):
            self._pool.retire(connection)

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def _try(
        self, attempt: Attempt, host: HostLink, *, rebuild: bool
    ) -> tuple[AttemptResult, bool]:
        """The result, and whether the bound session turned out to be gone."""
        key = object() if attempt.session is None else attempt.session
        for connection in self._pool.children(key):
            if rebuild or not can_continue(connection, attempt):
                self._pool.retire(connection)
                await connection.aclose()  # It must have stopped writing before another one loads.
        async with self._pool.lease(key, partial(self._make, attempt.workspace)) as connection:
            if attempt.session is None:
                self._pool.retire(connection)
            session = Session(connection, attempt, host)
            try:
                prompt = await self._set_up(connection, session, attempt, rebuild=rebuild)
            except HostError as error:
                return error.as_result(replay_safe=True), False
            running = AcpAttempt(connection, attempt, host)
            model = connection.models and connection.models.current
            result = await running.run(prompt)
            if session.resumed and running.session_lost:
                return result, True
            if result.status == "completed":
                await session.confirm(compacted=running.translator.compacted)
            if connection.models and (current := connection.models.current) and current != model:
                result = replace(result, model=current.removeprefix(f"{attempt.route.provider}/"))
            return result, False

    async def _set_up(
        self, connection: AcpConnection, session: Session, attempt: Attempt, *, rebuild: bool
    ) -> object:
        if attempt.images and not connection.can.prompt_capabilities.image:
            raise SelectionError(
                f"{connection.name} takes no images; send none, or use another runtime"
            )
        try:
            await session.open(rebuild=rebuild)
            return await session.prepare()
        except BaseException as error:
            if not (session.resumed and isinstance(error, SelectionError)):
                self._pool.retire(connection)  # Nobody knows what state its session is in.
            raise
