"""Keeping sessions' threads loaded between turns, and getting them back from whoever has them."""

from functools import partial
from pathlib import Path

import anyio

from harness_codex import _params, _wire
from harness_codex._attempt import CodexAttempt
from harness_codex._connection import CodexConnection
from harness_codex._handover import Handover
from harness_codex._history import lacks_prompt
from harness_codex._litter import Litter
from harness_codex._rollout import count_ends
from harness_codex._setup import Configuration
from harness_codex._thread_plan import ThreadPlan, plan_thread
from harness_codex._threads import Thread
from harness_protocol import Attempt, Binding, Waits
from harness_protocol.errors import BusyError
from harness_protocol.transport import Pool

LOCK_PATIENCE_SECONDS = 4.0

_UNCONFIRMED = (
    "Codex has not yet confirmed that the turn stopped, so the turn's record may be incomplete"
)


class Keeper:
    """Keeps at most one thread loaded for a session, in all the children of all the processes.

    The commands that a thread's turns have left running end when it is unloaded. So a turn uses a
    loaded thread only if those commands have the turn's own rights and `env`.
    """

    def __init__(self, pool: Pool[CodexConnection], state_dir: Path) -> None:
        self._pool, self._handover = pool, Handover(state_dir)

    def close(self) -> None:
        self._handover.close()

    async def resume(
        self,
        connection: CodexConnection,
        attempt: Attempt,
        data: _wire.Json,
        plan: ThreadPlan,
        compact: bool,
    ) -> Thread | None:
        """The bound thread, unless it is gone, lacks a turn or cannot serve this attempt."""
        if (session := attempt.session) is None:
            return None
        binding, modern = attempt.binding, connection.is_modern
        if binding and not _params.fits(binding.data, data, modern=modern, compact=compact):
            binding = None
        if binding and (thread := connection.threads.take(binding, _rights(attempt), plan.setup)):
            return thread
        # Whichever thread the turn runs on, no other may keep commands of the session running.
        self._handover.ask(session)
        kept = self._release_session(self._handover.name_of(session))
        with anyio.move_on_after(connection.request_timeout) as wait:
            for id in (*kept, binding.thread) if binding else kept:
                await self.unload(id)
        # An earlier turn may ignore its interrupt, and keep the thread.
        if binding is None or wait.cancelled_caught:
            return None
        keep_waiting = partial(self._keep_waiting, connection)
        thread = await connection.threads.resume(binding, plan.params, keep_waiting=keep_waiting)
        return thread and await _unless_incomplete(connection, thread, binding)

    def let_go(
        self,
        connection: CodexConnection,
        thread: Thread,
        attempt: Attempt,
        ran: CodexAttempt | None,
        litter: Litter,
    ) -> None:
        """Keep or unload a thread after an attempt. `ran` is None if no turn was started."""
        if ran is None or not ran.translator.is_completed:
            thread.settings = None
        if thread.subagents:
            thread.subagent_rights = _rights(attempt)
        if ran is not None and ran.ended_cleanly:
            thread.command_rights = _rights(attempt)
            thread.commands |= ran.translator.running_commands
            thread.litter = thread.litter or litter
        if ran is not None and not ran.quiet.is_set():
            connection.threads.release(thread, after=ran.quiet)
            connection.runaways[thread.id] = anyio.current_time()
            if self._pool.borrowers(connection) > 1:
                Waits.current().warn(_UNCONFIRMED)
        elif attempt.session is None or _must_unload(connection, thread, ran):
            connection.threads.release(thread)
        elif not self._handover.listen(connection.tasks, self._release_session):
            connection.threads.release(thread)  # Nobody could ask us for it.
        else:
            thread.session = thread.session or self._handover.name_of(attempt.session)
            connection.threads.give_back(thread)

    async def unload(self, thread_id: str) -> None:
        for connection in self._pool.children():
            connection.threads.release_idle(thread_id)
            await connection.threads.wait_released(thread_id)

    def _release_session(self, name: str) -> list[str]:
        """Begin to unload a session's idle threads, and return their ids."""
        kept = [(c, id) for c in self._pool.children() for id in c.threads.kept_for(name)]
        for connection, id in kept:
            connection.threads.release_idle(id)
        return [id for _, id in kept]

    def _keep_waiting(self, connection: CodexConnection, seconds: float) -> bool:
        """Whether to wait on for the process that has the thread, or else rebuild the thread.

        Raises `BusyError` if that may be the user's own Codex, whose turns a new thread would lack.
        """
        if seconds > LOCK_PATIENCE_SECONDS and self._handover.is_unanswered():
            return False
        if seconds > LOCK_PATIENCE_SECONDS and connection.account.source != "route":
            raise BusyError("another process holds this session's Codex thread; try again later")
        return seconds <= max(connection.request_timeout, LOCK_PATIENCE_SECONDS)


def has_stale_thread(
    attempt: Attempt, temp: str | None, connection: CodexConnection, found: Configuration
) -> bool:
    """Whether the child has a copy of the thread that will not do, and is too old to drop it."""
    if connection.is_modern or attempt.binding is None:
        return False
    setup = plan_thread(attempt, temp, connection, found).setup
    return connection.threads.is_stale(attempt.binding, _rights(attempt), setup)


def _rights(attempt: Attempt) -> object:
    return attempt.access, attempt.workspace, attempt.network, attempt.writable


def _must_unload(connection: CodexConnection, thread: Thread, ran: CodexAttempt | None) -> bool:
    """Whether a thread holds something that only unloading it ends.

    A subagent keeps the access of the turn that started it. A script, from which newer models call
    their tools, can outlast a turn that did not end cleanly.
    """
    may_have_script = ran and ran.may_have_used_tools and not ran.ended_cleanly
    return connection.is_modern and bool(may_have_script or thread.subagents)


async def _unless_incomplete(
    connection: CodexConnection, thread: Thread, binding: Binding
) -> Thread | None:
    """The resumed thread, or None if it lacks part of a turn, as after a full disk or a kill."""
    expected = binding.data.get("ends", 0)
    try:
        found = await count_ends(thread.path)
        is_behind = await lacks_prompt(thread, binding)
    except BaseException:
        connection.threads.release(thread)
        raise
    thread.ends = expected if found is None else found
    if thread.ends >= expected and not is_behind:
        return thread
    connection.threads.release(thread)
    return None
