"""The threads that one Codex child has loaded.

A loaded thread holds the write lock on its file, which keeps every other process from that session.
So it stays loaded only for a moment after its turn, in case the next turn follows quickly.
"""

import itertools
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol, TypeVar

import anyio
from msgspec import Raw, Struct

from harness_codex._wire import Json, ThreadReply, Tokens
from harness_protocol import Binding, HostError, Tasks
from harness_protocol.errors import BusyError
from harness_protocol.transport import RpcError

T = TypeVar("T")

LINGER_SECONDS = 1.0
LOCK_PATIENCE_SECONDS = 4.0
_LOCK_POLL_SECONDS = 0.05
# Codex gives the same error code for a thread that another process holds and for one that is lost,
# so we tell them apart by these words.
_HELD = ("active writer", "is closing")


class ChildConnection(Protocol):
    """What `Threads` uses of its child's connection."""

    tasks: Tasks
    failure: HostError | None
    is_modern: bool

    async def call(self, method: str, params: object, result: type[T]) -> T: ...


class Thread(Struct, eq=False):
    """A thread that this child has loaded.

    `revision` is the id of the last attempt that this child ran on it, and `last_turn` Codex's id
    for that turn. `total` is the count of tokens that the thread has used.
    """

    id: str
    resumed: bool = False
    revision: str = ""
    total: Tokens | None = None
    last_turn: str | None = None
    subagents: set[str] = set()


class Threads:
    """Loads and unloads one child's threads, and holds at most `limit` at a time.

    `start`, `resume` and `take` each lend a thread, until `give_back` or `release`.
    """

    def __init__(self, connection: ChildConnection, limit: int) -> None:
        self._connection, self._limit = connection, limit
        self._room = anyio.Semaphore(limit, fast_acquire=True)
        self._idle: dict[Thread, float] = {}
        self._sweeping = False
        self._releasing: dict[str, anyio.Event] = {}
        self._stuck: dict[str, Thread] = {}
        self._abandoned = 0
        self.loaded: dict[str, Thread] = {}
        """The threads by id. A subagent's id leads to the thread of its parent."""

    @property
    def worn_out(self) -> bool:
        """Whether the child has too many threads that cannot be unloaded, and must be replaced."""
        return len(self._stuck) + self._abandoned >= self._limit

    def is_behind(self, binding: Binding) -> bool:
        """Whether the child's copy of the thread lacks a turn. Writing to it would fork it."""
        thread = self.loaded.get(binding.thread) or self._stuck.get(binding.thread)
        return thread is not None and thread.revision != binding.revision

    def take(self, binding: Binding) -> Thread | None:
        """The thread, if it is loaded and up to date."""
        thread = self.loaded.get(binding.thread)
        if thread is None or thread not in self._idle or thread.revision != binding.revision:
            return None
        del self._idle[thread]
        return thread

    async def start(self, params: Json) -> Thread:
        await self._make_room()
        try:
            reply = await self._connection.call("thread/start", params, ThreadReply)
        except BaseException as error:
            self._abandoned += not isinstance(error, RpcError)
            self._room.release()
            raise
        thread = self.loaded[reply.thread.id] = Thread(reply.thread.id)
        return thread

    async def resume(self, id: str, params: Json) -> Thread | None:
        """None if the thread is gone. Raises `BusyError` if another process keeps it."""
        await self.wait_released(id)
        await self._make_room()
        # We list it before the reply comes, because its token count follows that reply at once.
        thread = self.loaded[id] = self._stuck.pop(id, Thread(id, resumed=True))
        params = {**params, "threadId": id, "excludeTurns": True}
        try:
            await _once_free(lambda: self._connection.call("thread/resume", params, Raw))
        except BaseException as error:
            self.release(thread)
            if isinstance(error, RpcError):
                return None
            raise
        return thread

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

    def release(self, thread: Thread) -> None:
        """Unload a thread and its subagents, in the background."""
        ids = [thread.id, *thread.subagents]
        thread.subagents.clear()
        self._idle.pop(thread, None)
        for id in ids:
            self.loaded.pop(id, None)
        if not self._connection.is_modern:
            self._stuck[thread.id] = thread
        self._releasing[thread.id] = anyio.Event()
        self._connection.tasks.spawn(self._unsubscribe, ids)

    async def wait_released(self, id: str) -> None:
        if releasing := self._releasing.get(id):
            await releasing.wait()

    def adopt(self, thread: Thread, subagent: str) -> None:
        """Note that a thread has started a subagent, whose requests its attempt must answer."""
        if self.loaded.setdefault(subagent, thread) is thread and subagent != thread.id:
            thread.subagents.add(subagent)

    async def _make_room(self) -> None:
        if not self._room.value and self._idle:
            self.release(next(iter(self._idle)))
        await self._room.acquire()

    async def _sweep(self) -> None:
        while self._idle:
            thread, due = next(iter(self._idle.items()))
            if due <= anyio.current_time():
                self.release(thread)
            else:
                await anyio.sleep_until(due)
        self._sweeping = False

    async def _unsubscribe(self, ids: list[str]) -> None:
        methods = ["thread/unsubscribe"]
        # Unloading a thread ends its background commands, but an older Codex cannot unload one.
        if not self._connection.is_modern:
            methods.insert(0, "thread/backgroundTerminals/clean")
        for id, method in itertools.product(ids, methods):
            with suppress(HostError):
                await self._connection.call(method, {"threadId": id}, Raw)
        self._releasing.pop(ids[0]).set()
        self._room.release()


async def _once_free(resume: Callable[[], Awaitable[object]]) -> None:
    """Resume a thread, trying again for a while if another process still holds it."""
    deadline = anyio.current_time() + LOCK_PATIENCE_SECONDS
    while True:
        try:
            await resume()
            return
        except RpcError as error:
            if not any(words in error.message for words in _HELD):
                raise
        if anyio.current_time() > deadline:
            raise BusyError("another process holds this session's Codex thread; try again later")
        await anyio.sleep(_LOCK_POLL_SECONDS)
