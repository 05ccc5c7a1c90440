"""Finding each attempt its thread on a child, and running it there."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path

import anyio
from msgspec.structs import replace

from harness_codex import _params, _wire
from harness_codex._attempt import CodexAttempt
from harness_codex._children import Children
from harness_codex._connection import CodexConnection
from harness_codex._guard import Guard
from harness_codex._history import catch_up, is_marked, mark, rewound, take_up
from harness_codex._keeper import Keeper, has_stale_thread
from harness_codex._litter import Litter
from harness_codex._program import how_to_log_in
from harness_codex._sandbox import Sandbox, is_sealed
from harness_codex._settings import settings_error
from harness_codex._setup import Configuration
from harness_codex._skills import list_skills, with_skills
from harness_codex._temp import own_temp
from harness_codex._thinking import UNIVERSAL, nearest_level
from harness_codex._thread_plan import ThreadPlan, plan_thread
from harness_codex._threads import Thread
from harness_protocol import (
    Attempt,
    AttemptResult,
    AuthState,
    Binding,
    HarnessSettings,
    HostError,
    HostLink,
    Report,
    Route,
    Waits,
)
from harness_protocol.errors import AuthError, SelectionError


class _Running:
    """An attempt in progress. A steer that comes before its turn exists waits for `known`."""

    def __init__(self, litter: Litter) -> None:
        self.litter = litter
        self.attempt: CodexAttempt | None = None
        self.known = anyio.Event()


class Driver:
    """Runs attempts on Codex children."""

    def __init__(self, children: Children, settings: HarnessSettings, state_dir: Path) -> None:
        self._settings = settings
        self._children = children
        self._pool = self._children.pool
        self._running: dict[str, _Running] = {}
        self._keeper = Keeper(self._pool, state_dir)

    @property
    def version(self) -> str | None:
        return self._children.version

    async def aclose(self) -> None:
        try:
            await self._pool.aclose()
        finally:
            self._keeper.close()

    async def run(self, attempt: Attempt, host: HostLink, *, compact: bool) -> AttemptResult:
        running = self._running[attempt.id] = _Running(Litter(_written_in_sandbox(attempt)))
        connection = None
        try:
            _require_shell(attempt)
            with Waits.current().before_prompt():
                skills = await list_skills(attempt.skills)
            attempt = replace(attempt, instructions=with_skills(attempt.instructions, skills))
            async with own_temp(attempt) as temp, self._lease(attempt, temp) as (connection, found):
                await self._require_fit(connection, attempt)
                plan = plan_thread(attempt, temp, connection, found)
                with Waits.current().before_prompt():
                    attempt = await _with_nearest_level(plan.attempt, connection)
                    attempt = await rewound(connection, attempt, plan.params)
                data = _params.fingerprint(attempt, skills, plan.project)
                run_on = partial(self._run_on, connection, plan, host, running, compact)
                result = await run_on(attempt, dict(data))
                ran, binding = running.attempt, attempt.binding
                if ran and binding and ran.translator.failed_to_change_model:
                    # A binding with no data fits no attempt, so the thread is rebuilt.
                    running.attempt = None
                    result = await run_on(replace(attempt, binding=replace(binding, data={})), data)
        except HostError as error:  # Nothing has run: a turn that began returns a result.
            result = error.as_result(replay_safe=True)
        finally:
            del self._running[attempt.id]
            running.known.set()
            await running.litter.remove()
        return self._review(connection, result) if connection else result

    def binds_again(self, binding: Binding) -> bool:
        threads = (child.threads.loaded.get(binding.thread) for child in self._pool.children())
        is_loaded = any(thread and thread.revision == binding.revision for thread in threads)
        return is_loaded and is_marked(binding)

    async def steer(self, attempt_id: str, text: str) -> bool:
        if (running := self._running.get(attempt_id)) is None:
            return False
        await running.known.wait()
        return running.attempt is not None and await running.attempt.steer(text)

    async def unload(self, thread_id: str) -> None:
        await self._keeper.unload(thread_id)

    async def inspect(self, route: Route) -> Report:
        async with self._children.lease(route, Guard()) as (connection, _):
            auth = AuthState("ready", connection.account.credential)
            if connection.lacks_login:
                auth = AuthState("missing", how_to_log_in(self._settings))
            models = tuple(m.model for m in await connection.setup.models() if not m.hidden)
            problem = await connection.sandbox_problem()
        program = connection.command[0]
        return Report(program=program, auth=auth, models=models, sandbox_problem=problem)

    def _lease(
        self, attempt: Attempt, temp: str | None
    ) -> AbstractAsyncContextManager[tuple[CodexConnection, Configuration]]:
        return self._children.lease(
            attempt.route,
            Guard.of(attempt),
            attempt.workspace,
            partial(has_stale_thread, attempt, temp),
            is_tenant=attempt.credentials,
        )

    async def _require_fit(self, connection: CodexConnection, attempt: Attempt) -> None:
        if connection.lacks_login:
            raise AuthError(f"Codex is not logged in; {how_to_log_in(self._settings)}")
        if is_sealed(attempt):
            with Waits.current().before_prompt():
                if problem := await connection.sandbox_problem():
                    raise SelectionError(problem)

    def _review(self, connection: CodexConnection, result: AttemptResult) -> AttemptResult:
        """Act on a failure that lies with the child's login or its settings."""
        if (error := result.error) is None:
            return result
        if error.kind == "auth" and connection.account.source == "login":
            self._pool.retire(connection)  # The keyring or the file may have better tokens by now.
        home = connection.launch.home
        if error.kind == "protocol" and (cause := settings_error(error.message, home)):
            return replace(result, error=cause.info)
        return result

    async def _run_on(
        self,
        connection: CodexConnection,
        plan: ThreadPlan,
        host: HostLink,
        running: _Running,
        compact: bool,
        attempt: Attempt,
        data: _wire.Json,
    ) -> AttemptResult:
        sandbox, own, waits = plan.sandbox, plan.found.own, Waits.current()
        with waits.before_prompt():
            resumed = await self._keeper.resume(connection, attempt, data, plan, compact)
            thread = resumed or await connection.threads.start(
                plan.params | _params.start_params(attempt, connection.is_modern)
            )
        thread.setup, thread.has_mcp_servers = plan.setup, bool(own.table("mcp_servers"))
        if compact and resumed and attempt.binding:
            data["skills"] = sorted({*data["skills"], *attempt.binding.data.get("skills", ())})
        _announce(connection, plan.found, sandbox, is_new=not resumed)
        try:
            with waits.before_prompt():
                told = await catch_up(connection, thread, attempt, host, data, is_new=not resumed)
                asked = await take_up(connection, thread, attempt, told, is_new=not resumed)
                params = _params.turn_params(asked, sandbox, own) | plan.for_policy
                if data["setup"] is None:
                    params |= _params.setup_params(attempt, own, connection.is_modern)
                place = await connection.turn_starts.enter()
            if connection.failure is not None:
                connection.turn_starts.leave(place)
                connection.check()
            method = "thread/compact/start" if compact else "turn/start"
            params = {} if compact else _unless_known(params, thread)
            running.attempt = on_thread = CodexAttempt(
                connection,
                thread,
                replace(attempt, access=sandbox.access, missed=tuple(told)),
                host,
                lambda: self._pool.borrowers(connection) > connection.stopping,
                keeps_commands=sandbox.temp is None,  # That folder is removed after the turn.
            )
            running.known.set()
            with waits.watching(connection.threads.allow_more):
                result = await on_thread.run(method, params, place)
            if attempt.session is None:
                return result
            return replace(result, binding=thread.binding(data | mark(thread, on_thread.turn_id)))
        finally:
            self._keeper.let_go(connection, thread, attempt, running.attempt, running.litter)


def _written_in_sandbox(attempt: Attempt) -> Sequence[str]:
    return (attempt.workspace, *attempt.writable) if attempt.access == "workspace-write" else ()


def _require_shell(attempt: Attempt) -> None:
    if "exec" in attempt.denied_tools and (attempt.skills or attempt.files):
        what = "skills" if attempt.skills else "files that are not text"
        raise SelectionError(
            f"Codex reads {what} with shell commands, and the tool policy denies exec; "
            "allow it, or leave them out"
        )


async def _with_nearest_level(attempt: Attempt, connection: CodexConnection) -> Attempt:
    if attempt.thinking is None or attempt.thinking in UNIVERSAL:
        return attempt
    # The catalogue says nothing of what another server means by a model's name.
    catalogue = [] if connection.account.base_url else await connection.setup.models()
    model = attempt.route.model
    level = nearest_level(attempt.thinking, model, catalogue, modern=connection.is_modern)
    return replace(attempt, thinking=level)


def _announce(
    connection: CodexConnection, found: Configuration, sandbox: Sandbox, *, is_new: bool
) -> None:
    """Tell every turn of its limits. The rest is for a new thread, or else once for each child."""
    standing = [*sandbox.overrides, *found.notices]
    news = [notice for notice in standing if is_new or notice not in connection.announced]
    connection.announced.update(news)
    for notice in (*sandbox.limits, *news):
        Waits.current().warn(notice)


def _unless_known(params: _wire.Json, thread: Thread) -> _wire.Json:
    """A turn's params, without the settings if the thread has them all. They cost Codex time."""
    known, thread.settings = thread.settings, _params.lasting_settings(params)
    if known != thread.settings:
        return params
    return {key: value for key, value in params.items() if key not in thread.settings}
