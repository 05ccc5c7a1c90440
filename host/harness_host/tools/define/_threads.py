"""Threads for users' blocking functions, which may never return.

In anyio's pool, a stuck function would hold one of the threads that all sessions share, and on
asyncio would keep the process from exiting.
"""

import contextvars
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

import anyio
import anyio.from_thread
import anyio.lowlevel
import sniffio

Returned = TypeVar("Returned")
_Inbox = SimpleQueue[Callable[["_Inbox"], None]]

_IDLE_SECONDS = 5
# Idle threads are reused, since starting one costs more than all the rest of a call.
_idle: list[_Inbox] = []
os.register_at_fork(after_in_child=_idle.clear)


async def run_in_daemon(function: Callable[[], Returned]) -> Returned:
    """Run a blocking function on a daemon thread, starting a new thread if none is idle.

    Cancelling stops the wait, and leaves the function running.
    """
    outcome: Future[Returned] = Future()
    done, loop = anyio.Event(), anyio.lowlevel.current_token()
    context = contextvars.copy_context()
    # The function may run an event loop of its own, so it must not inherit the name of ours.
    context.run(sniffio.current_async_library_cvar.set, None)

    def work(inbox: _Inbox) -> None:
        try:
            outcome.set_result(context.run(function))
        except BaseException as error:
            outcome.set_exception(error)
        anyio.from_thread.run_sync(finish, inbox, token=loop)

    def finish(inbox: _Inbox) -> None:
        _idle.append(inbox)
        done.set()

    _free_thread().put(work)
    await done.wait()
    return outcome.result()


def _free_thread() -> _Inbox:
    try:
        return _idle.pop()
    except IndexError:
        inbox = _Inbox()
        threading.Thread(target=_serve, args=(inbox,), name="host tool", daemon=True).start()
        return inbox


def _serve(inbox: _Inbox) -> None:
    while True:
        try:
            inbox.get(timeout=_IDLE_SECONDS)(inbox)
        except RuntimeError:  # The caller's loop ended long ago.
            return
        except Empty:
            # If the inbox is no longer in `_idle`, a caller has just taken it and will send work.
            with suppress(ValueError):
                _idle.remove(inbox)
                return
