"""The threads that one Codex child has loaded.

A thread stays loaded after its turn, which spares the next turn a resume and lets the commands that
it left in the background run on. But it holds the write lock on its file, so it is unloaded as soon
as another process wants it.
"""

import itertools
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

import anyio
from msgspec import Raw, Struct

from harness_codex._commands import CommandKiller
from harness_codex._pacer import Pacer
from harness_codex._wire import Json, ThreadReply, Tokens
from harness_protocol import Binding, HarnessSettings, HostError, Tasks, Waits
from harness_protocol.transport import RpcError

if TYPE_CHECKING:
    from harness_codex._litter import Litter

T = TypeVar("T")

_WATCH_AFTER_SECONDS = 1.0  # A command that runs one turn has exited by then.
_LOCK_POLL_SECONDS = 0.01
_REMEMBERED_SUBAGENTS = 100
# A loaded thread has two files open, and Codex does not raise the limit that it inherits from us.
# So idle threads may take a third of it.
_OPEN_FILES_PER_IDLE_THREAD = 6
# Codex gives the same error code for a thread that is lost, for one that another process holds, and
# for one that it is still unloading itself. So we tell them apart by these words.
_HELD, _CLOSING = "active writer", "is closing"


class ChildConnection(Protocol):
    """What `Threads` uses of its child's connection."""

    tasks: Tasks
    failure: HostError | None
    is_modern: bool
    loads: Pacer
    killer: CommandKiller
    request_timeout: float

    async def call(self, method: str, params: object, result: type[T]) -> T: ...


class Thread(Struct, eq=False):
    """A thread that this child has loaded.

    `revision` is the id of the last attempt that this child ran on it, and `last_turn` Codex's id
    for that turn. `total` is the count of tokens that the thread has used, and `subagent_totals`
    the same for its subagents, which were started with `subagent_rights`. `path` is its file, and
    `ends` the number of turns whose end should be in that file. `setup` stands for the settings
    that it was loaded with, which a turn cannot change, and `settings` are those that a turn can,
    if we are certain of them. `session` names the session that it is kept for.

    `command_rights` are the rights of any commands that its turns may have left running, and
    `litter` is what those commands' sandboxes will leave behind. `commands` are the ids of those
    that Codex itself keeps, so that the model can type into them.
    """

    id: str
    resumed: bool = False
    revision: str = ""
    total: Tokens | None = None
    last_turn: str | None = None
    subagents: set[str] = set()
    subagent_totals: dict[str, int] = {}
    subagent_rights: object = None
    path: str | None = None
    ends: int = 0
    setup: object = None
    settings: Json | None = None
    session: str | None = None
    has_mcp_servers: bool = False
    command_rights: object = None
    commands: frozenset[str] = frozenset()
    litter: "Litter | None" = None

    def binding(self, data: Json) -> Binding:
        """A binding with `data`, and with the counts that we need again after an unload."""
        latest = dict(list(self.subagent_totals.items())[-_REMEMBERED_SUBAGENTS:])
        return Binding(self.id, data | {"ends": self.ends, "subagents": latest})


class Threads:
    """Loads and unloads one child's threads, and holds at most `maxThreads` at a time.

    `start`, `resume` and `take` each lend a thread, until `give_back` or `release`. A thread whose
    attempt has stepped aside does not count against the limit.
    """

    def __init__(self, connection: ChildConnection, settings: HarnessSettings, home: Path) -> None:
        self._connection, self._settings, self._home = connection, settings, home
        self._limit = settings.max_threads
        self._room = anyio.CapacityLimiter(self._limit)
        self._idle: dict[Thread, float] = {}
        self._most_idle = os.sysconf("SC_OPEN_MAX") // _OPEN_FILES_PER_IDLE_THREAD
        self._keeping: anyio.CancelScope | None = None
        self._releasing: dict[Thread, anyio.Event] = {}
        self._stuck: dict[str, Thread] = {}
        self._abandoned = 0
        self.loaded: dict[str, Thread] = {}
        """The threads by id. A subagent's id leads to the thread of its parent."""

    @property
    def worn_out(self) -> bool:
        """Whether the child has too many threads that cannot be unloaded, and must be replaced."""
        idle = 0 if self._connection.is_modern else len(self._idle)
        return len(self._stuck) + idle + self._abandoned >= self._limit

    def is_stale(self, binding: Binding, rights: object, setup: object) -> bool:
        """Whether the child's copy of the thread must not be used.

        Writing to one that lacks a turn would fork it. Its subagents would keep their rights, and
        it would keep its setup.
        """
        thread = self.loaded.get(binding.thread) or self._stuck.get(binding.thread)
        return thread is not None and (
            thread.revision != binding.revision
            or thread.subagent_rights not in (None, rights)
            or thread.setup not in (None, setup)
        )

    def take(self, binding: Binding, rights: object, setup: object) -> Thread | None:
        """The thread, if it is loaded and up to date, and runs no command with other rights."""
        thread = self.loaded.get(binding.thread)
        if thread is None or thread not in self._idle or thread.revision != binding.revision:
            return None
        if thread.setup != setup or thread.command_rights not in (None, rights):
            return None
        del self._idle[thread]
        return thread

    async def start(self, params: Json, *, method: str = "thread/start") -> Thread:
        await self._make_room(thread := Thread(""))
        try:
            await self._load(thread, method, params)
        except HostError as error:
            self._abandoned += not isinstance(error, RpcError)
            self._room.release_on_behalf_of(thread)
            raise
        return thread

    async def resume(
        self, binding: Binding, params: Json, *, keep_waiting: Callable[[float], bool]
    ) -> Thread | None:
        """None if the thread is gone, or if we give up waiting for another process to unload it.

        `keep_waiting` decides that from the seconds waited so far. It may raise a `HostError`.
        """
        id = binding.thread
        thread = self._stuck.get(id) or Thread(id, resumed=True, revision=binding.revision)
        thread.settings = None
        thread.subagent_totals = binding.data.get("subagents", {}) | thread.subagent_totals
        await self._make_room(thread)
        # We list it before the reply comes, because its token count follows that reply at once.
        self.loaded[id] = self._stuck.pop(id, thread)
        params = {**params, "threadId": id, "excludeTurns": True}
        try:
            await self._resume_once_free(thread, params, keep_waiting)
        except HostError as error:
            self.release(thread)
            if isinstance(error, RpcError):
                return None
            raise
        return thread

    def allow_more(self, change: int) -> None:
        """Change the limit, as the attempt on a thread steps aside or back."""
        self._room.total_tokens += change

    def give_back(self, thread: Thread) -> None:
        """Keep a thread loaded for `idleSeconds`, unless another thread is waiting for its room."""
        if self._connection.failure or self._room.statistics().tasks_waiting:
            self.release(thread)
            return
        self._idle[thread] = anyio.current_time() + self._settings.idle_seconds
        if thread.has_mcp_servers:  # Each such thread has processes of its own, as a child does.
            heavy = [each for each in self._idle if each.has_mcp_servers]
            if len(heavy) > self._settings.max_children:
                self.release(heavy[0])
        if len(self._idle) > self._most_idle:
            self.release(next(iter(self._idle)))
        if self._keeping is None:
            self._keeping = anyio.CancelScope()
            self._connection.tasks.spawn(self._keep, self._keeping)

    def kept_for(self, session: str) -> list[str]:
        """The ids of a session's idle threads."""
        return [thread.id for thread in self._idle if thread.session == session]

    def release_idle(self, id: str) -> None:
        if (thread := self.loaded.get(id)) and thread in self._idle:
            self.release(thread)

    def release(self, thread: Thread, *, after: anyio.Event | None = None) -> None:
        """Unload a thread and its subagents, in the background, and not before `after` is set."""
        self._idle.pop(thread, None)
        self._releasing[thread] = anyio.Event()
        self._connection.tasks.spawn(self._unload, thread, after)

    async def wait_released(self, id: str) -> None:
        for released in [event for thread, event in self._releasing.items() if thread.id == id]:
            await released.wait()

    def close(self) -> None:
        """Hear that the child is gone."""
        if self._keeping is not None:
            self._keeping.cancel()

    async def remove_litter(self) -> None:
        """Tidy up after the commands that have died with the child."""
        for thread in list(self.loaded.values()):
            await _remove_litter(thread)

    def adopt(self, thread: Thread, subagent: str) -> bool:
        """Note that a thread has started a subagent. False if the id is of no such subagent."""
        if self.loaded.setdefault(subagent, thread) is thread and subagent != thread.id:
            thread.subagents.add(subagent)
        return subagent in thread.subagents

    async def _make_room(self, thread: Thread) -> None:
        if self._room.available_tokens <= 0:
            if self._idle:
                self.release(next(iter(self._idle)))
            ahead = self._room.statistics().tasks_waiting - self._room.available_tokens
            if ahead >= len(self._releasing):  # No room that is coming free will be ours.
                Waits.current().warn(
                    f"waiting for one of Codex's {self._limit} busy threads; "
                    "raise harnesses.codex.maxThreads to run more turns at once"
                )
        await self._room.acquire_on_behalf_of(thread)

    async def _load(self, thread: Thread, method: str, params: Json) -> None:
        """Start or resume a thread. If we are cancelled, it is released once Codex has replied."""
        connection, replied = self._connection, anyio.Event()
        failures: list[HostError] = []

        async def request(place: object) -> None:
            try:
                state = (await connection.call(method, params, ThreadReply)).thread
                thread.id, thread.path = thread.id or state.id, state.path
                self.loaded[thread.id] = thread
            except HostError as error:
                failures.append(error)
            finally:
                connection.loads.leave(place)
                replied.set()

        place = None
        try:
            place = await connection.loads.enter()
            connection.tasks.spawn(request, place)
            await replied.wait()
        except BaseException:
            self.release(thread, after=replied if place else None)
            raise
        if failures:
            raise failures[0]

    async def _resume_once_free(
        self, thread: Thread, params: Json, keep_waiting: Callable[[float], bool]
    ) -> None:
        """Resume a thread, trying again while it is being unloaded, here or in another process.

        Only our pauses count as waiting, so our patience lasts longer on a machine that is slow.
        """
        paused = 0.0
        while True:
            try:
                await self._load(thread, "thread/resume", params)
                return
            except RpcError as error:
                if _CLOSING in error.message:
                    if paused > self._connection.request_timeout:
                        raise
                elif _HELD not in error.message or not keep_waiting(paused):
                    raise
            pause = _LOCK_POLL_SECONDS + paused / 5
            paused += pause
            try:
                await anyio.sleep(pause)
            except BaseException:
                self.release(thread)
                raise

    async def _keep(self, scope: anyio.CancelScope) -> None:
        """For the rest of the child's life, unload the idle threads that are due or wanted."""
        with scope:
            async with anyio.create_task_group() as group:
                if self._connection.is_modern and sys.platform == "linux":
                    group.start_soon(self._watch_locks)
                while True:
                    now = anyio.current_time()
                    for thread in [each for each, due in self._idle.items() if due <= now]:
                        self.release(thread)
                    latest = now + self._settings.idle_seconds
                    await anyio.sleep_until(next(iter(self._idle.values()), latest))

    async def _watch_locks(self) -> None:
        await anyio.sleep(_WATCH_AFTER_SECONDS)
        from harness_codex._lock_watch import watch_locks

        await watch_locks(self._home, self.release_idle)

    async def _unload(self, thread: Thread, after: anyio.Event | None) -> None:
        if after is not None:
            await after.wait()
        if thread.command_rights is not None:  # Codex would miss those that left their shell.
            thread.command_rights, thread.commands = None, frozenset()
            await self._connection.killer.kill(thread.id)
        ids = [id for id in (thread.id, *thread.subagents) if self.loaded.pop(id, None)]
        thread.subagents.clear()
        methods = ["thread/unsubscribe"]
        # Unloading a thread ends its background commands, but an older Codex cannot unload one.
        if ids and not self._connection.is_modern:
            self._stuck[thread.id] = thread
            methods.insert(0, "thread/backgroundTerminals/clean")
        for id, method in itertools.product(ids, methods):
            with suppress(HostError):
                await self._connection.call(method, {"threadId": id}, Raw)
        await _remove_litter(thread)
        self._releasing.pop(thread).set()
        self._room.release_on_behalf_of(thread)


async def _remove_litter(thread: Thread) -> None:
    litter, thread.litter = thread.litter, None
    if litter is not None:
        await litter.remove()
