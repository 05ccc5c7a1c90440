"""Subagents: threads that Codex starts for a turn, and would leave running after it."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol

import anyio
import msgspec
from msgspec import Raw

from harness_codex import _wire
from harness_codex._rollout import read_commands
from harness_codex._threads import Thread
from harness_protocol import HostError, Tasks, Waits

if TYPE_CHECKING:
    from harness_codex._translator import Translator

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 4.0


class ChildConnection(Protocol):
    """What this module uses of a child's connection."""

    tasks: Tasks

    def interrupt(self, thread_id: str) -> None: ...
    def post(self, method: str, params: object) -> object: ...
    async def read_thread(self, thread_id: str) -> _wire.ThreadState: ...
    async def kill_commands(self, thread_id: str) -> None: ...


class Subagents:
    """One attempt's subagents. Their tool calls and tokens are the turn's; their words are not."""

    def __init__(
        self, connection: ChildConnection, thread: Thread, translator: "Translator"
    ) -> None:
        self._connection, self._thread, self._translator = connection, thread, translator
        self._unstopped: set[str] = set()
        self._running: set[str | None] = set()
        self._turns: set[str | None] = set()

    @property
    def any(self) -> bool:
        return bool(self._unstopped)

    def add(self, thread_id: str) -> None:
        self._unstopped.add(thread_id)
        self._translator.has_subagents = self._translator.acted = True

    def hear(self, thread_id: str, method: str, turn_id: str | None, params: Raw) -> None:
        if method == "turn/started":
            self.add(thread_id)
            self._turns.add(turn_id)
            self._running.add(turn_id)
        elif method == "turn/completed":
            self._running.discard(turn_id)
        elif method == "thread/tokenUsage/updated":
            counts = msgspec.json.decode(params, type=_wire.UsageReport).token_usage
            totals = self._thread.subagent_totals
            total = counts.total.input_tokens + counts.total.output_tokens
            # Codex repeats the latest count, even that of an earlier turn.
            if turn_id in self._turns and total != totals.get(thread_id):
                self._translator.add_usage(counts.last, thread_id)
            totals[thread_id] = total
        elif method == "hook/completed":
            self._translator.feed(method, params)
        else:
            self._translator.feed_tool(method, params, thread_id)

    def interrupt(self) -> None:
        if self._running:
            Waits.current().warn(
                "a subagent was still at work when the turn ended, and was stopped"
            )
        for thread_id in self._unstopped:
            self._connection.interrupt(thread_id)

    async def stop(self) -> None:
        """Wait until all have stopped, with their commands and any that they start meanwhile."""
        while self._unstopped:
            async with anyio.create_task_group() as group:
                while self._unstopped:
                    group.start_soon(self._stop, self._unstopped.pop())

    async def _stop(self, thread_id: str) -> None:
        connection, pause, path = self._connection, _FIRST_PAUSE_SECONDS, None
        with suppress(HostError):  # The thread, or the whole child, is gone.
            while True:
                connection.interrupt(thread_id)
                state = await connection.read_thread(thread_id)
                if state.status is None or state.status.type != "active":
                    path = state.path
                    break
                await anyio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        await connection.kill_commands(thread_id)
        commands = await read_commands(path, set(self._turns))
        self._translator.report_unannounced(commands, thread_id)


class Strays:
    """Finds the parent of a thread that starts a turn before any item has named it as a subagent.

    That item may come a moment later. It never comes if the parent was interrupted just then.
    `adopt` is given the ids of parent and subagent, and says whether the parent is still loaded.
    `replay` is then given the notifications that came in the meantime.
    """

    def __init__(
        self,
        connection: ChildConnection,
        adopt: Callable[[str, str], bool],
        replay: Callable[[str, Raw], None],
    ) -> None:
        self._connection, self._adopt, self._replay = connection, adopt, replay
        self._unheard: dict[str, list[tuple[str, Raw]]] = {}

    def hear(self, thread_id: str, method: str, params: Raw) -> None:
        if thread_id in self._unheard:
            self._unheard[thread_id].append((method, params))
        elif method == "turn/started":
            self._unheard[thread_id] = [(method, params)]
            self._connection.tasks.spawn(self._find_parent, thread_id)

    def replay(self, thread_id: str) -> None:
        """Pass on what was kept of a thread that now has a parent."""
        for method, params in self._unheard.pop(thread_id, ()):
            self._replay(method, params)

    async def _find_parent(self, thread_id: str) -> None:
        connection = self._connection
        with suppress(HostError):
            match (await connection.read_thread(thread_id)).source:
                case {"subAgent": {"thread_spawn": {"parent_thread_id": str(parent)}}}:
                    if not self._adopt(parent, thread_id):
                        connection.interrupt(thread_id)
                        await connection.kill_commands(thread_id)
                        connection.post("thread/unsubscribe", {"threadId": thread_id})
        self._unheard.pop(thread_id, None)
