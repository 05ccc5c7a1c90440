"""The threads that one child has loaded.

A loaded thread holds its file's writer lock. So it stays only for a moment after its turn: long
enough for a quick next turn, and too short to keep another process from the session.
"""

import itertools
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import anyio
from msgspec import Raw

from harness_codex._wire import Json, ThreadReply, Tokens
from harness_protocol import Binding, HostError
from harness_protocol.errors import BusyError
from harness_protocol.transport import RpcError

if TYPE_CHECKING:
    from harness_codex._server import AppServer
    from harness_codex._turn import Turn

LINGER_SECONDS = 1.0
LOCK_PATIENCE_SECONDS = 4.0
_LOCK_POLL_SECONDS = 0.05
# Codex refuses a held thread and a lost one with the same code.
_HELD = ("active writer", "is closing")


@dataclass(eq=False)
class Thread:
    """`revision` is the last attempt that this child ran on it, and `total` its token count."""

    id: str
    resumed: bool = False
    revision: str = ""
    total: Tokens | None = None
    turn: "Turn | None" = None
    last_turn: str | None = None
    subagents: set[str] = field(default_factory=set)


class Threads:
    """Loads at most `limit`. `start`, `resume` and `take` lend one until `give_back`."""

    def __init__(self, server: "AppServer", limit: int) -> None:
        self._server, self._limit = server, limit
        self._room = anyio.Semaphore(limit, fast_acquire=True)
        self._idle: dict[Thread, float] = {}
        self._sweeping = False
        self._releasing: dict[str, anyio.Event] = {}
        self._stuck: dict[str, Thread] = {}
        self._abandoned = 0
        self.loaded: dict[str, Thread] = {}
        """By id, and by the ids of their subagents."""

    @property
    def worn_out(self) -> bool:
        """Whether the child holds too many threads that only its end can unload."""
        return len(self._stuck) + self._abandoned >= self._limit

    def is_behind(self, binding: Binding) -> bool:
        """Whether the child's copy of the thread lacks a turn, so that writing would fork it."""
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
            reply = await self._server.call("thread/start", params, ThreadReply)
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
        # Listed before the reply, which the thread's token count follows at once.
        thread = self.loaded[id] = self._stuck.pop(id, Thread(id, resumed=True))
        params = {**params, "threadId": id, "excludeTurns": True}
        try:
            await _once_free(lambda: self._server.call("thread/resume", params, Raw))
        except BaseException as error:
            self.release(thread)
            if isinstance(error, RpcError):
                return None
            raise
        return thread

    def give_back(self, thread: Thread) -> None:
        if self._server.failure or self._room.statistics().tasks_waiting:
            self.release(thread)
            return
        self._idle[thread] = anyio.current_time() + LINGER_SECONDS
        if not self._sweeping:
            self._sweeping = True
            self._server.tasks.spawn(self._sweep)

    def release_idle(self, id: str) -> None:
        if (thread := self.loaded.get(id)) and thread in self._idle:
            self.release(thread)

    def release(self, thread: Thread) -> None:
        ids = [thread.id, *thread.subagents]
        thread.subagents.clear()
        self._idle.pop(thread, None)
        for id in ids:
            self.loaded.pop(id, None)
        if not self._server.is_modern:
            self._stuck[thread.id] = thread
        self._releasing[thread.id] = anyio.Event()
        self._server.tasks.spawn(self._unsubscribe, ids)

    async def wait_released(self, id: str) -> None:
        if releasing := self._releasing.get(id):
            await releasing.wait()

    def adopt(self, thread: Thread, subagent: str) -> None:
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
        if not self._server.is_modern:  # Unloading would end its background commands.
            methods.insert(0, "thread/backgroundTerminals/clean")
        for id, method in itertools.product(ids, methods):
            with suppress(HostError):
                await self._server.call(method, {"threadId": id}, Raw)
        self._releasing.pop(ids[0]).set()
        self._room.release()


async def _once_free(resume: Callable[[], Awaitable[object]]) -> None:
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
