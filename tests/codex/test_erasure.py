"""A deleted session leaves no text in Codex's private home, and holds up no other session."""

import fcntl
import hashlib
import json
import shutil
import sqlite3
import sys
from contextlib import closing

import anyio
import pytest

from codex.support import until
from disk import files_with
from harness_codex._harness import CodexHarness
from harness_host.testing import Gate, say, wait
from harness_protocol import HarnessContext, open_tasks
from harness_protocol.errors import StorageError
from processes import descendants

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture
def state(home):
    return home / "state" / "harnesses" / "codex"


def holding(folder, word):
    return [path.name for path in files_with(word, folder)]


def database(state, name="state"):
    (path,) = (state / "home").glob(f"{name}_*.sqlite")
    return closing(sqlite3.connect(path, 20, isolation_level=None))


def grow(state, megabytes):
    """Stand in for the history of many other sessions."""
    with database(state) as db:
        db.execute("CREATE TABLE history (text)")
        db.executemany("INSERT INTO history VALUES (zeroblob(1000000))", [()] * megabytes)
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def leave_scraps(state):
    """Leave text as Codex's updates do: "okapi" in free pages, and "zebra" in a page in use."""
    with database(state) as db:
        db.executescript(f"""
            PRAGMA secure_delete = OFF;
            CREATE TABLE notes (text);
            INSERT INTO notes VALUES ('{"zebra " * 50}'), ('kept');
            CREATE TABLE drafts AS SELECT '{"okapi " * 50_000}' AS text;
            PRAGMA wal_checkpoint(TRUNCATE);
            DELETE FROM notes WHERE text != 'kept';
            DROP TABLE drafts;
        """)


def rewrites(state):
    """A number that goes up when the database is rewritten."""
    with database(state) as db:
        return db.execute("PRAGMA schema_version").fetchone()[0]


async def reset(state, session):
    async with open_tasks() as tasks:
        harness = CodexHarness()
        await harness.open(HarnessContext(state_dir=state, tasks=tasks))
        try:
            await harness.reset(session, None)
        finally:
            await harness.aclose()


async def test_many_deletes_at_once_leave_nothing_while_turns_run(open_host, model, state, caplog):
    async def keep_busy(key):
        while not deleted.is_set():
            await host.session(key).run("giraffe")

    deleted, keys = anyio.Event(), [f"s{n}" for n in range(16)]
    async with open_host() as host:
        await host.session("kept").run("giraffe")
        async with anyio.create_task_group() as group:
            for key in keys:
                group.start_soon(host.session(key).run, "zebra " * 20_000)
        async with anyio.create_task_group() as others:
            for key in ("kept", "other"):
                others.start_soon(keep_busy, key)
            async with anyio.create_task_group() as group:
                for key in keys:
                    group.start_soon(host.session(key).delete)
            deleted.set()
        assert holding(state, "zebra") == []
        assert (await host.session("kept").run("more")).thread == "resumed"
    assert holding(state, "zebra") == []
    assert [r.message for r in caplog.records if r.levelname == "ERROR"] == []


async def test_a_large_database_is_rewritten_only_when_no_turn_runs(open_host, model, state):
    gate = Gate()
    model.script(say("ok"), wait(gate), say("done"))
    async with open_host() as other:
        async with open_host() as host:
            await host.session("s").run("zebra")
            turn = await other.session("kept").start("giraffe")
            await gate.reached()
            grow(state, 5)
            leave_scraps(state)
            before = rewrites(state)
            await host.session("s").delete()
        assert rewrites(state) == before
        assert holding(state, "okapi") == []
        assert [name[:5] for name in holding(state, "zebra")] == ["state"]
        gate.open()
        await turn.wait()
        await until(lambda: not list(state.glob("rewrite/*")))
        assert holding(state, "zebra") == []
        assert (await other.session("kept").run("more")).thread == "resumed"


async def test_a_rewrite_that_is_due_outlasts_a_killed_host(open_host, model, state, codex_command):
    script = """if True:
        import json, os, sys, anyio
        from harness_host import Host

        async def main():
            async with Host(json.loads(sys.argv[1])) as host:
                await host.session("s").delete()
                os.kill(os.getpid(), 9)

        anyio.run(main)
    """
    async with open_host() as host:
        await host.session("s").run("zebra")
    grow(state, 5)
    leave_scraps(state)
    config = json.dumps(model.config("codex", codex_command))
    await anyio.run_process([sys.executable, "-c", script, config], check=False)
    assert [name[:5] for name in holding(state, "zebra")] == ["state"]
    async with open_host() as host:
        await host.run("giraffe")
    assert holding(state, "zebra") == []


async def test_a_rewrite_gives_way_to_a_turn_of_another_host(open_host, state, caplog):
    def scrubbers():
        return descendants(lambda argv: "rewrite" in argv and "_scrub.py" in argv[2])

    def has_two_threads():
        return any(process.num_threads() == 2 for process in scrubbers())

    async with open_host() as host, open_host() as other:
        await host.session("s").run("zebra")
        await other.run("giraffe")
        grow(state, 5)
        await host.session("s").delete()
        with database(state) as db:
            db.execute("BEGIN IMMEDIATE")  # The rewrite lasts until it gives way, or fails.
            await until(has_two_threads)
            turn = await other.session("kept").start("giraffe")
            await until(lambda: not scrubbers())
        assert (await turn.wait()).status == "completed"
        before = rewrites(state)
    assert rewrites(state) > before
    assert "cannot rewrite" not in caplog.text


async def test_what_cannot_be_erased_is_an_error_until_a_repeat_erases_it(open_host, state):
    async with open_host() as host:
        await host.session("s").run("zebra")
    with database(state) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM threads").fetchall()
        with pytest.raises(StorageError, match=r"state_\d+.sqlite: another program keeps reading"):
            await reset(state, "s")
        reader.execute("COMMIT")
        assert holding(state, "zebra") != []
        await reset(state, "s")
        assert holding(state, "zebra") == []
    await reset(state, "s")


async def test_a_thread_that_codex_may_still_write_is_not_called_erased(open_host, state):
    async with open_host() as host:
        await host.session("s").run("zebra")
    (listed,) = (state / "threads").iterdir()
    (locks := state / "home" / "thread-writer-locks").mkdir(exist_ok=True)
    with (locks / f"{listed.read_text().strip()}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(StorageError, match="still has one of them loaded"):
            await reset(state, "s")
    await reset(state, "s")
    assert (holding(state, "zebra"), listed.exists()) == ([], False)


async def test_a_copied_home_loses_only_the_threads_that_are_listed_whole(open_host, state, home):
    async with open_host() as host:
        await host.session("s").run("zebra")
        await host.session("kept").run("giraffe")
    copy = shutil.copytree(state, home / "copy", symlinks=True)
    listed = copy / "threads" / hashlib.sha256(b"s").hexdigest()
    id = listed.read_text().strip()
    listed.write_text(f"{id}\n{id[:4]}")  # As a full disk leaves it.
    await reset(copy, "s")
    assert holding(copy, "zebra") == []
    assert any(name.startswith("rollout-") for name in holding(copy, "giraffe"))
    assert any(name.startswith("rollout-") for name in holding(state, "zebra"))


@pytest.mark.natives
@pytest.mark.parametrize("variant", [("0.125.0", "asyncio", "gpt-5.5")], ids=["0.125.0"])
async def test_a_log_that_is_written_late_gets_no_text(open_host, state):
    async with open_host() as host:
        await host.session("s").run("zebra")
        await host.session("s").delete()
        for _ in range(10):  # Codex writes its log whenever it has collected enough lines.
            await host.session("kept").run("giraffe")
    assert holding(state, "zebra") == []
    assert not [name for name in holding(state, "giraffe") if name.startswith("logs_")]
