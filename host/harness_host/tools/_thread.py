"""A thread for a user's blocking function, which may never return."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

import anyio
import anyio.from_thread
import anyio.lowlevel
import sniffio

Returned = TypeVar("Returned")


async def run_in_daemon(function: Callable[[], Returned]) -> Returned:
    """Cancelling abandons the thread.

    In anyio's pool, a stuck function would hold one of the threads that all sessions share, and on
    asyncio would keep the process from exiting.
    """
    outcome: Future[Returned] = Future()
    done, loop = anyio.Event(), anyio.lowlevel.current_token()

    def work() -> None:
        sniffio.current_async_library_cvar.set(None)  # The function may run a loop of its own.
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)
        with suppress(RuntimeError):  # The loop may have ended long ago.
            anyio.from_thread.run_sync(done.set, token=loop)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    await done.wait()
    return outcome.result()
