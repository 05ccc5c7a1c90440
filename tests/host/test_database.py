import asyncio
import gc
import subprocess
import sys
import threading

import anyio
import pytest

from harness_host import errors
from harness_host.store._sqlite._database import Database

pytestmark = pytest.mark.anyio


class Slow:
    """A query that lasts until it is released."""

    def __init__(self):
        self.began, self.release = anyio.Event(), threading.Event()
        self.loop = anyio.lowlevel.current_token()

    def __call__(self, db):
        anyio.from_thread.run_sync(self.began.set, token=self.loop)
        self.release.wait()


@pytest.fixture
async def database(home):
    yield (database := Database(home / "sessions.db"))
    await database.aclose()


async def write_together(database, *queries):
    """The outcome of each query, all of which are waiting when the database becomes free."""
    outcomes = {}

    async def write(query):
        try:
            outcomes[query] = await database.write(query)
        except errors.StorageError as error:
            outcomes[query] = error

    async with anyio.create_task_group() as group:
        group.start_soon(database.read, slow := Slow())
        await slow.began.wait()
        for query in queries:
            group.start_soon(write, query)
        await anyio.wait_all_tasks_blocked()
        slow.release.set()
    return [outcomes[query] for query in queries]


def adding(key):
    insert = "INSERT INTO sessions (key, created_at, updated_at) VALUES (?, 0, 0)"
    return lambda db: db.execute(insert, [key]) and key


async def keys(database):
    rows = await database.read(lambda db: db.execute("SELECT key FROM sessions").fetchall())
    return sorted(key for (key,) in rows)


async def test_writes_that_wait_together_share_one_commit(database):
    statements = []
    await database.read(lambda db: db.set_trace_callback(statements.append))
    assert await write_together(database, *map(adding, "abc")) == ["a", "b", "c"]
    assert statements.count("BEGIN IMMEDIATE") == 1
    assert await keys(database) == ["a", "b", "c"]


async def test_a_write_that_fails_leaves_nothing_and_spares_the_rest_of_its_commit(database):
    def broken(db):
        adding("half")(db)
        db.execute("SELECT * FROM nowhere")

    first, failure, last = await write_together(database, adding("a"), broken, adding("b"))
    assert (first, last) == ("a", "b")
    assert "nowhere" in failure.message
    assert await keys(database) == ["a", "b"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_callers_that_asyncio_cancels_harm_no_later_call(database):
    running = asyncio.create_task(database.write(slow := Slow()))
    await slow.began.wait()
    waiting = asyncio.create_task(database.write(adding("cancelled")))
    await anyio.wait_all_tasks_blocked()
    waiting.cancel()
    running.cancel()
    later = asyncio.create_task(database.write(adding("later")))
    await anyio.wait_all_tasks_blocked()
    gave_up_its_query = running.done()
    slow.release.set()
    await asyncio.wait([waiting, running, later])
    assert (gave_up_its_query, running.cancelled(), later.result()) == (False, True, "later")
    assert await keys(database) == ["later"]


async def test_a_cancelled_query_that_has_not_begun_never_runs(database):
    ran = []
    async with anyio.create_task_group() as group:
        group.start_soon(database.read, slow := Slow())
        await slow.began.wait()
        async with anyio.create_task_group() as waiting:
            waiting.start_soon(database.read, ran.append)
            await anyio.wait_all_tasks_blocked()
            waiting.cancel_scope.cancel()
        slow.release.set()
    assert (await keys(database), ran) == ([], [])


@pytest.mark.parametrize("is_closed", [True, False])
async def test_the_thread_ends_when_its_database_is_closed_or_dropped(home, is_closed):
    database = Database(home / "sessions.db")
    thread = await database.read(lambda db: threading.current_thread())
    assert await database.write(lambda db: threading.current_thread()) is thread
    if is_closed:
        await database.aclose()
        with pytest.raises(errors.StorageError, match="closed"):
            await keys(database)
    else:
        del database
    with anyio.fail_after(30):
        while thread.is_alive():
            gc.collect()
            await anyio.sleep(0.01)


def test_a_database_can_still_be_used_as_the_program_exits(home):
    program = """if True:
        import atexit, sys
        atexit.register(lambda: print(anyio.run(read)))  # The first to be registered runs last.
        import anyio, pathlib
        from harness_host.store._sqlite._database import Database

        async def read():
            with anyio.fail_after(20):
                return await database.read(lambda db: db.execute("SELECT 7").fetchone()[0])

        database = Database(pathlib.Path(sys.argv[1]))
        anyio.run(read)
    """
    command = [sys.executable, "-c", program, home / "sessions.db"]
    assert subprocess.check_output(command, text=True) == "7\n"
