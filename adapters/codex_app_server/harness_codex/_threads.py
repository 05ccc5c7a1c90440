"""The threads that one Codex child has loaded.

A loaded thread holds the write lock on its file, which keeps every other process from that session.
So it stays loaded only for a moment after its turn, in case the next turn follows quickly.
"""

import itertools
from contextlib import suppress
from typing import Protocol, TypeVar

import anyio
from msgspec import Raw, Struct

from harness_codex._pacer import Pacer
from harness_codex._wire import Json, ThreadReply, Tokens
from harness_protocol import Binding, HostError, Tasks, Waits
from harness_protocol.errors import BusyError
from harness_protocol.transport import RpcError

T = TypeVar("T")

LINGER_SECONDS = 1.0
_LOCK_POLL_SECONDS = 0.05
_REMEMBERED_SUBAGENTS = 100
# Codex gives the same error code for a thread that is lost, for one that another process holds, and
# for one that it is still unloading itself. So we tell them apart by these words.
_HELD, _CLOSING = "active writer", "is closing"


class ChildConnection(Protocol):
    """What `Threads` uses of its child's connection."""

    tasks: Tasks
    failure: HostError | None
    is_modern: bool
    loads: Pacer
    request_timeout: float

    async def call(self, method: str, params: object, result: type[T]) -> T: ...


class Thread(Struct, eq=False):
    """A thread that this child has loaded.

    `revision` is the id of the last attempt that this child ran on it, and `last_turn` Codex's id
    for that turn. `total` is the count of tokens that the thread has used, and `subagent_totals`
    the same for its subagents, which were started with `subagent_rights`. `path` is its file, and
    `ends` the number of turns whose end should be in that file. `setup` stands for the settings
    that it was loaded with, which a turn cannot change.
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

    def binding(self, data: Json) -> Binding:
        """A binding with `data`, and with the counts that we need again after an unload."""
        latest = dict(list(self.subagent_totals.items())[-_REMEMBERED_SUBAGENTS:])
        return Binding(self.id, data | {"ends": self.ends, "subagents": latest})


class Threads:
    """Loads and unloads one child's threads, and holds at most `limit` at a time.

    `start`, `resume` and `take` each lend a thread, until `give_back` or `release`. A thread whose
    attempt has stepped aside does not count against the limit.
    """

    def __init__(self, connection: ChildConnection, limit: int) -> None:
        self._connection, self._limit = connection, limit
        self._room = anyio.CapacityLimiter(limit)
        self._idle: dict[Thread, float] = {}
        self._sweeping = False
        self._releasing: dict[Thread, anyio.Event] = {}
        self._stuck: dict[str, Thread] = {}
        self._abandoned = 0
        self.loaded: dict[str, Thread] = {}
        """The threads by id. A subagent's id leads to the thread of its parent."""

    @property
    def worn_out(self) -> bool:
        """Whether the child has too many threads that cannot be unloaded, and must be replaced."""
        return len(self._stuck) + self._abandoned >= self._limit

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

    def take(self, binding: Binding, setup: object) -> Thread | None:
        """The thread, if it is loaded and up to date."""
        thread = self.loaded.get(binding.thread)
        if thread is None or thread not in self._idle or thread.revision != binding.revision:
            return None
        if thread.setup != setup:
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

    async def resume(self, binding: Binding, params: Json, *, patience: float) -> Thread | None:
        """None if the thread is gone. Raises `BusyError` if another process keeps it.

        `patience` is the number of seconds for which to wait for that process.
        """
        id = binding.thread
        thread = self._stuck.get(id) or Thread(id, resumed=True, revision=binding.revision)
        thread.subagent_totals = binding.data.get("subagents", {}) | thread.subagent_totals
        await self._make_room(thread)
        # We list it before the reply comes, because its token count follows that reply at once.
        self.loaded[id] = self._stuck.pop(id, thread)
        params = {**params, "threadId": id, "excludeTurns": True}
        try:
            await self._resume_once_free(thread, params, patience)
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
        """Keep a thread loaded for a moment, unless another thread is waiting for its room."""
        if self._connection.failure or self._room.statistics().tasks_waiting:
            self.release(thread)
            return
        self._idle[thread] = anyio.current_time() + LINGER_SECONDS
        if not self._sweeping:
            self._sweeping = True
            self._connection.tasks.spawn(self._sweep)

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

    async def _resume_once_free(self, thread: Thread, params: Json, patience: float) -> None:
        """Resume a thread, trying again while it is being unloaded, here or in another process.

        Only our pauses count against `patience`, so it lasts longer on a machine that is slow.
        """
        paused = 0.0
        while True:
            try:
                await self._load(thread, "thread/resume", params)
                return
            except RpcError as error:
                if _CLOSING in error.message:
                    patience = max(patience, self._connection.request_timeout)
                elif _HELD not in error.message:
                    raise
            if paused > patience:
                raise BusyError(
                    "another process holds this session's Codex thread; try again later"
                )
            pause = _LOCK_POLL_SECONDS + paused / 10
            paused += pause
            try:
                await anyio.sleep(pause)
            except BaseException:
                self.release(thread)
                raise

    async def _sweep(self) -> None:
        while self._idle:
            thread, due = next(iter(self._idle.items()))
            if due <= anyio.current_time():
                self.release(thread)
            else:
                await anyio.sleep_until(due)
        self._sweeping = False

    async def _unload(self, thread: Thread, after: anyio.Event | None) -> None:
        if after is not None:
            await after.wait()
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
        self._releasing.pop(thread).set()
        self._room.release_on_behalf_of(thread)
