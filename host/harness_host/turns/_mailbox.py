"""Delivering the interrupts, steers and answers that are sent to this host's turns."""

from collections.abc import Collection
from contextlib import suppress
from contextvars import Context

from harness_host.store._interface import MAIL, Inbox
from harness_host.store._turn_records import Steer
from harness_host.turns._runner import Runner
from harness_host.turns._wakeups import POLL_SECONDS, Wakeups
from harness_protocol import Tasks
from harness_protocol.errors import StorageError


class Mailbox:
    """Reads the inbox for all the `runners` with one query, for as long as any has a session."""

    def __init__(
        self, inbox: Inbox, runners: Collection[Runner], wakeups: Wakeups, tasks: Tasks
    ) -> None:
        self._inbox, self._runners, self._wakeups, self._tasks = inbox, runners, wakeups, tasks
        self._is_watching = False
        self._steers: set[int] = set()

    def watch(self) -> None:
        if not self._is_watching:
            self._is_watching = True
            # It serves many turns, so it must not keep the context variables of the first.
            Context().run(self._tasks.spawn, self._watch)

    async def _watch(self) -> None:
        try:
            with self._wakeups.alarm(MAIL) as alarm:
                while any(runner.spec.session for runner in self._runners):
                    await alarm.wait(POLL_SECONDS)
                    with suppress(StorageError):  # The turns' own writes report that.
                        await self._deliver()
        finally:
            self._is_watching = False

    async def _deliver(self) -> None:
        if not (runners := {r.id: r for r in self._runners if r.writer.is_open}):
            return
        waits = [wait for runner in runners.values() for wait in runner.requests.open.values()]
        stored = {wait.request.id for wait in waits if wait.is_stored}
        mail = await self._inbox.mail()
        for id in runners.keys() & mail.interrupted:
            runners[id].stopper.stop()
        for wait in waits:
            # One that was stored before our query and is missing has gone with its session.
            if mail.requests.get(wait.request.id, wait.request.id in stored):
                wait.end()
        for steer in mail.steers:
            if steer.id not in self._steers and steer.turn_id in runners:
                self._tasks.spawn(_steer, runners[steer.turn_id], steer)
        self._steers = {steer.id for steer in mail.steers if steer.turn_id in runners}


async def _steer(runner: Runner, steer: Steer) -> None:
    is_taken = False

    def on_taken() -> None:  # At once, so that the turn's end cannot be stored without it.
        nonlocal is_taken
        is_taken = True
        runner.writer.put(steers={steer.id: True})

    try:
        await runner.steer(steer.text, on_taken)
    finally:
        if not is_taken:
            runner.writer.put(steers={steer.id: False})
