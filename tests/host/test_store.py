import resource
import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import aclosing, closing

import anyio
import pytest

import disk
from each_store import ON_EACH_STORE, expire_children, sqlite_only
from harness_host import errors, events
from harness_host.store import Store
from harness_host.store._sqlite import _database, _format, _store
from harness_host.store._sqlite._turns import SqliteTurns
from programs import ROOT
from puppet import Hold, Puppet, emitting, host_of

pytestmark = ON_EACH_STORE

MESSAGES = [
    "I write C++ daily",
    "vitamin c and c# too",
    'she said "ship it" twice',
    "use --force or rm *",
    "un café à Zürich",
    "我想查询订单状态",
    "don\u2019t panic, NEAR the end OR not",
    "Привет, мир",
    "order-42 is late 🚚",
    "Søren went to Łódź, qué pasa",
    "שָׁלוֹם",
]


@pytest.fixture
def database(home):
    return home / "state" / "sessions.db"


async def one_turn(prompt="hi"):
    async with host_of(Puppet()) as host:
        return await host.session("s").run(prompt)


async def test_what_is_typed_is_searched_for_as_text():
    expected = {
        "c++": [0],
        "c#": [1],
        '"ship it"': [2],
        '"ship': [2],
        '"': [2],
        "twice said": [2],
        "--force": [3],
        "*": [3],
        "-": [3, 8],
        "wri*": [],
        "CAFE zurich": [4],
        "cafe\u0301": [4],
        "订单": [5],
        "单订": [],
        "don't": [6],
        "NEAR OR": [6],
        "vitamin OR daily": [],
        "привет": [7],
        "order-42?": [8],
        "42": [8],
        "🚚": [8],
        "soren LODZ ¿pasa?": [9],
        "שלום": [10],
        "words:late": [],
        "\x00": [],
        " ": [],
    }
    async with host_of(Puppet(emitting())) as host:
        for n, message in enumerate(MESSAGES):
            await host.session(str(n)).run(message)
        found = {
            words: sorted(int(hit.session) for hit in await host.search(words))
            for words in expected
        }
        assert [hit.session for hit in await host.search("-", limit=1)] == ["8"]
        assert [hit.text for hit in await host.search("-", session="3")] == [MESSAGES[3]]
    assert found == expected


@sqlite_only
async def test_the_state_is_private_and_durable(database):
    async with host_of(Puppet()) as host:
        await host.session("s").run("hi")
        modes = {path.name: path.stat().st_mode & 0o777 for path in database.parent.iterdir()}
        assert host._store._main._db.execute("PRAGMA synchronous").fetchone() == (2,)
    assert modes == {
        "locks": 0o700,
        "sessions.db": 0o600,
        "sessions.db-shm": 0o600,
        "sessions.db-wal": 0o600,
    }
    assert database.parent.stat().st_mode & 0o777 == 0o700
    assert list((database.parent / "locks").iterdir()) == []


@sqlite_only
async def test_a_stored_database_of_format_1_opens_whole(database):
    database.parent.mkdir()
    database.write_bytes((ROOT / "tests" / "host" / "format-1.db").read_bytes())
    puppet = Puppet()
    async with host_of(puppet) as host:
        session = host.session("support-42")
        entries = await session.transcript(archived=True)
        assert [hit.role for hit in await host.search("订单")] == ["user"]
        result = await session.run("and now?")
    assert [(entry.role, entry.text, entry.archived) for entry in entries] == [
        ("user", "before the reset", True),
        ("assistant", "re: before the reset", True),
        ("user", "Where is 订单 7?", False),
        ("plan", "", False),
        ("tool", "shipped", False),
        ("assistant", "It has shipped.", False),
        ("compaction", "the gist", False),
    ]
    assert entries[3].steps[0].text == "look it up"
    assert (entries[4].call.arguments, entries[4].media[0].data) == ({"id": 7}, b"picture")
    assert (result.model, result.thread) == ("puppet/chosen", "resumed")


@sqlite_only
async def test_a_later_format_migrates_all_or_nothing(database, monkeypatch):
    await one_turn()
    step = "ALTER TABLE sessions ADD COLUMN note TEXT"
    monkeypatch.setattr(_format, "MIGRATIONS", [*_format.MIGRATIONS, (step, "no SQL at all")])
    with pytest.raises(errors.StorageError):
        await one_turn()
    _format.MIGRATIONS[-1] = (step,)
    assert (await one_turn()).thread == "resumed"
    with closing(sqlite3.connect(database)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (len(_format.MIGRATIONS),)


@pytest.mark.parametrize(
    ("statement", "cause"),
    [("PRAGMA user_version = 99", "format 99"), ("CREATE TABLE theirs (x)", "another program")],
)
@sqlite_only
async def test_a_database_that_we_cannot_read_is_refused_untouched(database, statement, cause):
    database.parent.mkdir()
    with closing(sqlite3.connect(database)) as db:
        db.execute(statement)
    before = database.read_bytes()
    with pytest.raises(errors.StorageError, match=cause):
        await one_turn()
    assert database.read_bytes() == before


@sqlite_only
async def test_a_corrupt_database_is_reported_untouched_and_one_off_turns_go_on(database):
    database.parent.mkdir()
    database.write_bytes(b"not a database" * 500)
    puppet = Puppet()
    async with host_of(puppet) as host:
        with pytest.raises(errors.StorageError, match="move it away"):
            await host.session("s").run("hi")
        assert puppet.attempts == []
        assert (await host.run("hi")).text == "re: hi"
    assert database.read_bytes() == b"not a database" * 500


@sqlite_only
async def test_a_locked_database_fails_the_turn_before_it_runs(database, monkeypatch):
    await one_turn()
    monkeypatch.setattr(_format, "LOCK_SECONDS", 0)
    monkeypatch.setattr(_database, "LOCK_SECONDS", 0)
    with closing(sqlite3.connect(database)) as db:
        db.execute("BEGIN EXCLUSIVE")
        with pytest.raises(errors.StorageError, match="write lock") as caught:
            await one_turn()
        async with host_of(Puppet()) as host:
            with pytest.raises(errors.StorageError):
                await host.session("s").start("nobody waits for this one")
    assert caught.value.result.replay_safe
    assert (await one_turn()).thread == "resumed"


@sqlite_only
async def test_a_state_directory_that_cannot_be_written_says_so():
    async with host_of(Puppet(), state_dir="/dev/null/state") as host:
        with pytest.raises(errors.StorageError, match="HARNESS_HOST_HOME"):
            await host.session("s").run("hi")
        with pytest.raises(errors.StorageError, match="HARNESS_HOST_HOME"):
            await host.sessions()


@sqlite_only
async def test_a_full_disk_fails_the_turn_but_keeps_its_answer_and_the_past():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    answer = "word " * (1 << 20)

    async def fill(attempt, host):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, limits[1]))
        host.emit(events.Message("m", answer))

    await one_turn("earlier")
    async with host_of(Puppet(fill)) as host:
        try:
            with pytest.raises(errors.StorageError, match="full") as caught:
                await host.session("s").run("big")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        stored = [(e.text, e.turn_status) for e in await host.session("s").transcript()]
    assert caught.value.result.text == answer
    assert stored == [
        ("earlier", "completed"),
        ("re: earlier", "completed"),
        ("big", "interrupted"),
    ]


KILLED_MID_TURN = """
import os, anyio
from harness_host import events
from puppet import Puppet, host_of

async def main():
    async def die(attempt, link):
        link.emit(events.ToolStarted("t", "exec"))
        while len(await session.transcript()) < 4:
            pass
        await session.start("waiting")
        os.kill(os.getpid(), 9)

    async with host_of(puppet := Puppet()) as host:
        session = host.session("s")
        await session.run("one")
        puppet.play = die
        await session.run("two")

anyio.run(main)
"""


async def test_a_turn_that_was_killed_reads_as_interrupted_and_the_session_goes_on():
    killed = subprocess.run([sys.executable, "-c", KILLED_MID_TURN], cwd=ROOT / "tests")
    assert killed.returncode == -signal.SIGKILL
    expire_children()
    async with host_of(Puppet()) as host:
        session = host.session("s")
        before = await session.transcript()
        assert (await session.run("three", if_busy="reject")).thread == "resumed"
        assert (await session.transcript())[:5] == before
    assert [(entry.role, entry.status, entry.turn_status) for entry in before] == [
        ("user", None, "completed"),
        ("assistant", None, "completed"),
        ("user", None, "interrupted"),
        ("tool", "unknown", "interrupted"),
        ("user", None, "interrupted"),
    ]


async def test_messages_in_line_are_stored_in_order_and_once():
    async def stored():
        return [(entry.text, entry.turn_status) for entry in await session.transcript()]

    async with host_of(Puppet(hold := Hold())) as host:
        session = host.session("s")
        turns = [await session.start(text) for text in ("hold", "two", "three")]
        assert await stored() == [("hold", "running"), ("two", "running"), ("three", "running")]
        hold.release.set()
        await turns[-1].wait()
        texts = ["hold", "re: hold", "two", "re: two", "three", "re: three"]
        assert await stored() == [(text, "completed") for text in texts]


async def test_a_message_that_waits_through_a_reset_elsewhere_begins_the_new_conversation():
    async with host_of(Puppet(hold := Hold())) as one, host_of(Puppet()) as other:
        await one.session("s").start("hold")
        waiting = await one.session("s").start("two")
        await other.session("s").reset()
        hold.release.set()
        assert (await waiting.wait()).thread == "new"
        entries = await other.session("s").transcript(archived=True)
    assert [(entry.text, entry.archived) for entry in entries][-3:] == [
        ("re: hold", True),
        ("two", False),
        ("re: two", False),
    ]


async def test_every_line_of_a_tools_arguments_is_found():
    call = events.ToolStarted("t", "apply_patch", {"files": [{"text": "first\nzebra"}]})
    async with host_of(Puppet(emitting(call))) as host:
        await host.session("s").run("hi")
        assert [hit.role for hit in await host.search("zebra")] == ["tool"]


@pytest.mark.parametrize(
    "search", [{"words": "a " * 600}, {"limit": 0}, {"limit": 10**30}, {"session": "\ud800"}]
)
async def test_a_search_that_cannot_be_made_is_refused(search):
    async with host_of(Puppet()) as host:
        with pytest.raises(errors.InputError):
            await host.search(**{"words": "a", **search})


@sqlite_only
async def test_a_slow_search_holds_up_no_turn(monkeypatch):
    began, release, loop = anyio.Event(), threading.Event(), anyio.lowlevel.current_token()

    def match_query(_):
        anyio.from_thread.run_sync(began.set, token=loop)
        release.wait()

    monkeypatch.setattr(_store, "match_query", match_query)
    async with host_of(Puppet()) as host, anyio.create_task_group() as group:
        group.start_soon(host.search, "slow")
        await began.wait()
        try:
            assert (await host.session("s").run("hi")).text == "re: hi"
        finally:
            release.set()


@sqlite_only
async def test_a_database_that_is_removed_under_the_host_is_not_written_in_vain(database):
    async with host_of(Puppet()) as host:
        await host.session("s").run("one")
        disk.remove(database.parent)
        with pytest.raises(errors.StorageError, match="removed or replaced"):
            await host.session("s").run("two")


@sqlite_only
async def test_a_reset_elsewhere_just_before_a_turn_begins_is_not_undone(database, monkeypatch):
    async def begin(turns, turn, *more, begin=SqliteTurns.begin, **choice):
        async with aclosing(Store(database.parent)) as elsewhere:
            await elsewhere.reset(turn.session)
        return await begin(turns, turn, *more, **choice)

    await one_turn()
    monkeypatch.setattr(SqliteTurns, "begin", begin)
    assert (await one_turn()).thread == "new"


async def test_one_huge_tool_call_does_not_crowd_out_the_conversation():
    patch = events.ToolStarted("t", "apply_patch", {"path": "a.py", "patch": "line\n" * 9000})
    first, second = Puppet(emitting(patch), id="first"), Puppet(id="second")
    async with host_of(first, second, defaults={"contextTokens": 8000}) as host:
        await host.session("s").run("My name is Ada")
        await host.session("s").run("Who am I?", model="second/m")
    user, tool = second.attempts[0].missed
    assert (user.text, tool.call.arguments["path"]) == ("My name is Ada", "a.py")
