"""`harness-host store copy` moves a SQLite store into PostgreSQL."""

import json
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import anyio
import pytest
from msgspec.structs import replace

import programs
import servers
from cli.support import cli, configure, parsed
from disk import files_with
from durable.support import (
    PIN,
    Threads,
    client,
    parked,
    process,
    refund_tool,
    refunding,
    talk,
    until,
    worker,
)
from harness_host import ALWAYS, DEFER, Host, errors, events
from harness_host.store import Omission
from harness_host.store._copy import _copy, _source, copy_store
from harness_host.testing import ScriptedModel, call, say
from harness_protocol import Media, run_in_thread
from operating.support import all_that_shows, dump, on, until_erased
from puppet import Puppet, host_of

pytestmark = [pytest.mark.anyio, pytest.mark.cluster]

ODD = "a\0b\1 '%s\" \\N\t\n日本" + "k" * 900
BIG = "süß 日本 " * 150_000


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def state(home):
    return home / "state"


@pytest.fixture
def copy(state, postgres_url):
    def copy(state=state, url=postgres_url, **options):
        return copy_store(state, url, lease_seconds=10, **options)

    return copy


@pytest.fixture
def pg(postgres_url):
    return on(postgres_url)


async def fill(*keys, **options):
    async with client(**options) as host:
        for key in keys:
            await host.session(key).run(f"hello {key}")


async def keys_in(config):
    async with client(config=config) as host:
        return sorted(row.key for row in await host.sessions())


def store_files(state):
    return {path.name: path.read_bytes() for path in state.glob("sessions.db*")}


async def varied(attempt, host):
    if attempt.prompt == "fail":
        raise errors.AuthError("no\0 key")
    if attempt.prompt == "large":
        host.emit(events.Message("m", BIG))
    elif attempt.prompt == "pin":
        await host.ask([PIN])
    else:
        host.emit(events.TextDelta(f"answer {attempt.id}", "hel"))
        await refunding(attempt, host)


async def test_all_that_the_api_shows_is_the_same_afterwards(
    copy, pg, state, postgres, postgres_url, monkeypatch
):
    monkeypatch.setattr(_source, "_BATCH_TURNS", 4)
    options = {"tools": [refund_tool([])], "approve": DEFER, "ask": DEFER}
    async with worker(Threads(varied, branch=True), park=0, **options) as host:
        main, odd = host.session("main", channel="telegram"), host.session(ODD, channel="c\0")
        for number in "one", "two":  # In turns, so that a search has the sessions' hits mixed.
            await talk(main, f"hello {number}")
            await talk(odd, f"hello\0 c++ {number}")
        await main.reset()
        picture, file = (
            Media(b"\x89PNG \0 ", "image/png"),
            Media(b" \xff" * 400_000 + b" ", "application/pdf"),
        )
        await main.run("hello picture", images=[picture], idempotency_key="once")
        await main.run(f"hello {BIG}", images=[replace(file, mime_type="image/png")])
        await main.run("large")
        with pytest.raises(errors.AuthError):
            await main.run("fail")
        kept, undone = await talk(main, "hello kept", "hello undone")
        await main.fork("fork", at=kept)
        await main.rewind(undone)
        await host.session("chosen").set_model("puppet/m2")
        for key, prompt in (("b", "Refund 7 8"), ("a", "pin"), ("c", "Refund 9")):
            await parked(host, await host.session(key).submit(prompt))
        await host.session("gone").run("zebra")
        await host._store.hide("gone")  # As if its host were killed before the wipe.
        await host._store.clear_erasures(await host._store.erasures("gone"))
    async with client() as host:
        host._eraser._has_resumed = True
        await host.answer((await host.requests("b"))[0].id, True)
        for key in "a", "new", "b":
            await host.session(key).submit("hello queued", env={"TOKEN": "made-up"})
        before = await all_that_shows(host, "hello", "c++", "日本", "zebra")
        queue, states = await host._store.turns.unended(), await session_states(host)
    assert len(before["search", "hello"]) > 20
    assert b"zebra" in (files := store_files(state))["sessions.db"]

    report = copy()

    assert (report.sessions, report.unended_turns, store_files(state)) == (8, 6, files)
    assert "zebra" not in str(dump(postgres, postgres_url))
    async with client(config=pg) as host:
        after = await all_that_shows(host, "hello", "c++", "日本", "zebra")
        assert await host._store.turns.unended() == queue
        assert await session_states(host) == states
        again = await host.session("main").start(
            "hello picture", images=[picture], idempotency_key="once"
        )
        assert again.id == before["current", "main"][0].turn_id
    assert [name for name in before | after if before.get(name) != after.get(name)] == []


async def session_states(host):
    """What the next turn of each session would be told, without the store's own numbers."""
    states = {}
    for row in await host.sessions():
        state = await host._store.session_state(row.key)
        bindings = {
            runtime: replace(each, covered=each.covered == state.last_turn)
            for runtime, each in state.bindings.items()
        }
        states[row.key] = replace(state, last_turn=bool(state.last_turn), bindings=bindings)
    return states


@pytest.mark.parametrize(
    "name",
    [
        "host/format-1.db",
        "durable/format-1-killed.db",
        "durable/format-2-parked.db",
        "durable/format-3-parked.db",
    ],
)
async def test_an_older_format_is_copied_and_stays_as_it_is(name, copy, pg, state, home):
    for folder in (state, home / "upgraded"):
        folder.mkdir()
        shutil.copy(programs.ROOT / "tests" / name, folder / "sessions.db")
    files = store_files(state)
    assert copy().sessions
    assert (store_files(state), list((state / "scratch").iterdir())) == (files, [])
    async with client(state_dir=home / "upgraded") as old, client(config=pg) as new:
        assert await all_that_shows(new, "re") == await all_that_shows(old, "re")


async def test_what_a_killed_host_left_in_the_log_is_copied(copy, pg, state):
    code = """
async def main():
    async with host_of(Puppet(hold := Hold())) as host:
        await host.session("s").run("hello")
        await host.session("s").start("hold")
        await hold.reached.wait()
        print("ready", flush=True)
        await anyio.sleep_forever()
"""
    with process(code) as child:
        child.stdout.readline()
        with pytest.raises(errors.BusyError, match="stop every host"):
            copy()
    assert (files := store_files(state))["sessions.db-wal"]
    assert copy().turns == 2
    assert store_files(state) == files
    async with client(config=pg) as host:
        first, _, last = await host.session("s").transcript()
        assert (first.turn_status, last.turn_status) == ("completed", "interrupted")
        assert (await (await host.turn(last.turn_id)).status()).result.error.kind == "crashed"


async def test_a_host_that_has_only_read_counts_as_using_the_store(postgres_url, pg):
    await fill("s")
    async with client() as host:
        await host.sessions()
        done = await run_in_thread(cli, "store", "copy", "--json", "--config", configure(pg))
        await host.session("s").run("still writable")
    assert (done.returncode, json.loads(done.stdout)["error"]["kind"]) == (1, "busy")
    assert await keys_in(pg) == []


async def test_queued_and_parked_turns_go_on_in_the_copy_and_not_in_the_source(copy, pg, state):
    ran = []
    options = {"tools": [refund_tool(ran)], "approve": DEFER}
    async with worker(park=0, **options) as host:
        allowed = await host.session("always").submit("Refund 5")
        await host.answer((await until(allowed, events.ApprovalRequested)).id, ALWAYS)
        await allowed.wait()
        await parked(host, answered := await host.session("answered").submit("Refund 6"))
        await parked(host, waiting := await host.session("s").submit("Refund 7"))
    async with client() as host:
        await host.answer((await host.requests("answered"))[0].id, True)
        queued = await host.session("s").submit("next")
        assert await queued.steer("and hurry")
    copy()

    async with client() as host:
        (request,) = await host.requests()
        for write in (
            host.work,
            host.session("s").delete,
            lambda: host.answer(request.id, True),
            lambda: host.session("new").run("hi"),
            lambda: host.session("new").submit("hi"),
        ):
            with pytest.raises(errors.StorageError, match=r"read-only.*set store\.url"):
                await write()
    async with worker(puppet := Puppet(refunding), config=pg, **options) as host:
        await (await host.turn(answered.id)).wait()
        assert await host.answer(request.id, True)
        assert (await (await host.turn(waiting.id)).wait()).thread == "resumed"
        await (await host.turn(queued.id)).wait()
        assert "and hurry" in [puppet.attempts[-1].prompt[-9:], *puppet.steers]
        await host.session("always").run("Refund 5")
    assert ran == [5, 6, 7, 5]
    (state / "sessions.copied").unlink()
    await fill("new")


async def test_a_real_codex_thread_and_its_parked_turn_go_on(pg, workspace):
    ran = []
    options = {"workspace": workspace, "tools": [refund_tool(ran)], "approve": DEFER}
    with ScriptedModel() as model:
        model.script(say("Hello, Ada."), call("refund", order=7), say("Refunded."), say("Ada."))
        config = model.config("codex", programs.codex())
        config["agents"]["defaults"]["parkSeconds"] = 0
        async with Host(config, **options) as host, anyio.create_task_group() as group:
            group.start_soon(host.work)
            await (await host.session("s").submit("My name is Ada.")).wait()
            await parked(host, turn := await host.session("s").submit("Refund order 7"))
            await host.aclose()
        assert parsed("store", "copy", "--config", configure(config | pg))["unendedTurns"] == 1
        async with Host(config | pg, **options) as host, anyio.create_task_group() as group:
            group.start_soon(host.work)
            await host.answer((await host.requests())[0].id, True)
            results = [await (await host.turn(turn.id)).wait(), await host.session("s").run("Who?")]
            await host.aclose()
    assert [(each.text, each.thread) for each in results] == [
        ("Refunded.", "resumed"),
        ("Ada.", "resumed"),
    ]
    assert (ran, json.dumps(model.requests[-1].body).count("My name is Ada.")) == ([7], 1)


async def test_what_a_model_has_refused_stays_left_out(copy, pg, state):
    await fill("other", "s", "other", "s", "other", "s")
    with closing(sqlite3.connect(state / "sessions.db")) as db, db:
        omissions = json.dumps([Omission("puppet/m1", 3, 5, text=True).to_dict()])
        db.execute("UPDATE sessions SET omissions = ? WHERE key = 's'", [omissions])

    async def heard(**options):
        async with host_of(model := Threads(history="host"), **options) as host:
            await host.session("s").run("last")
        return model.heard

    shutil.copytree(state, state.with_name("twin"))
    copy()
    (texts,) = await heard(config=pg)
    assert [text == "hello s" for text in texts] == [True, False, True, False]
    assert [texts] == await heard(state_dir=state.with_name("twin"))


async def test_pending_erasures_left_threads_and_typed_lines_are_still_erased(
    copy, pg, state, home
):
    async with host_of(old := Puppet()) as host:
        await talk(host.session("deleted"), "hi")
        await host.session("s").rewind(*await talk(host.session("s"), "zebra"))
        await talk(host.session("s"), "hi")
        await host._store.hide("deleted", ["puppet"])
    (state / "chat-history").write_text("apple\nzebra\n")
    copy()
    async with host_of(new := Puppet(), config=pg) as host:
        async with client(config=pg, state_dir=home / "other") as other:
            await other.session("s").delete()
        await until_erased(host)
        copy()
        assert (await host._store.leftovers()).erasures == ()
    threads = sorted((each.session, f"thread of {each.id}") for each in old.attempts)
    assert sorted((session, binding.thread) for session, binding in new.resets) == threads
    assert (state / "chat-history").read_text().split() == ["apple"]


async def test_a_copy_that_was_killed_is_finished_by_the_next(copy, pg, state, postgres_url):
    code = """
import os, pathlib, sys
from harness_host.store._copy import _rows, _source, copy_store
def load(db, table, rows, load=_rows.load, seen=[]):
    load(db, table, rows)
    seen.append(table)
    if seen.count("events") == 3:
        os.kill(os.getpid(), 9)
_rows.load, _source._BATCH_TURNS = load, 2
copy_store(pathlib.Path(sys.argv[1]), input(), lease_seconds=10)
"""
    await fill(*"abcdefg", "a", "g")
    async with client() as host:
        before = await all_that_shows(host, "hello")
    killed = subprocess.run([sys.executable, "-c", code, state], input=postgres_url.encode())
    assert (killed.returncode, await keys_in(pg)) == (-signal.SIGKILL, ["a", "b", "c"])
    with pytest.raises(errors.StorageError, match="read-only"):
        await fill("a")
    assert "has not finished" in cli("doctor", "--config", configure(pg)).stdout
    report = copy()
    assert (report.sessions, report.already_copied) == (4, 3)
    async with client(config=pg) as host:
        assert await all_that_shows(host, "hello") == before


async def test_a_second_copy_changes_nothing_and_brings_no_session_back(
    copy, pg, postgres, postgres_url
):
    await fill("used", "deleted")
    copy()
    async with client(config=pg) as host:
        await host.session("used").run("more")
        await host.session("deleted").delete()
    rows = dump(postgres, postgres_url)
    assert (copy().already_copied, dump(postgres, postgres_url)) == (2, rows)


async def test_a_session_that_was_used_after_its_copy_does_not_pass_as_copied(copy, state):
    await fill("same", "changed")
    copy()
    (state / "sessions.copied").unlink()
    await fill("changed", "new")
    report = copy(skip_existing=True)
    assert (report.sessions, report.already_copied, report.skipped) == (1, 1, ["changed"])


async def test_several_machines_share_a_database_but_never_a_key(
    copy, pg, home, postgres, postgres_url
):
    await fill("work", "ann")
    await fill("bob", "work", "work", state_dir=(bob := home / "bob"))
    await fill("native", config=pg, state_dir=home / "third")
    copy()
    rows = dump(postgres, postgres_url)
    with pytest.raises(errors.InputError, match=r"'work'\. Nothing was copied.*--skip-existing"):
        copy(bob)
    assert (dump(postgres, postgres_url), (bob / "sessions.copied").exists()) == (rows, False)
    assert copy(bob, skip_existing=True).skipped == ["work"]
    assert await keys_in(pg) == ["ann", "bob", "native", "work"]
    async with client(config=pg, state_dir=bob) as host:
        assert len(await host.session("work").transcript()) == 2
        threads = [(await host.session(key).run("more")).thread for key in ("bob", "ann")]
    assert threads == ["resumed", "rebuilt"]


async def test_a_key_that_is_taken_during_the_copy_is_not_overwritten(copy, pg, home, monkeypatch):
    def take_the_key(copier, sessions, copy=_copy.SessionCopier.copy):
        monkeypatch.setattr(_copy.SessionCopier, "copy", copy)
        anyio.run(lambda: fill("s", "s", config=pg, state_dir=home / "other"))
        copy(copier, sessions)

    await fill("s")
    monkeypatch.setattr(_copy.SessionCopier, "copy", take_the_key)
    with pytest.raises(errors.InputError, match=r"'s'\. The copy has stopped"):
        await run_in_thread(copy)
    async with client(config=pg) as host:
        assert len(await host.session("s").transcript()) == 4


async def test_a_store_is_not_copied_to_a_second_database(copy, postgres, postgres_url):
    await fill("s")
    with servers.PgBouncer(postgres_url) as pool:
        assert copy(url=pool.url).sessions == 1
    assert copy().already_copied == 1  # This is the same database, by another address.
    with postgres.database() as url, pytest.raises(errors.InputError, match="could run twice"):
        copy(url=url)


async def test_memory_does_not_grow_with_a_session(pg, postgres_url, home):
    def peak(state):
        code = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        code += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        command = ["env", f"HARNESS_HOST_HOME={state}", programs.HARNESS_HOST, "store", "copy"]
        printed = subprocess.check_output(
            [sys.executable, "-c", code, *command, "--config", configure(pg)]
        )
        return int(printed.split()[-1]) >> 10

    await fill("small", state_dir=home / "small")
    async with client() as host:
        for _ in range(5):
            await host.session("s").run("look", images=[Media(b"x" * (20 << 20), "image/png")])
    assert peak(home / "state") - peak(home / "small") < 30


async def test_the_command_takes_a_url_whose_password_is_in_the_environment(
    pg, postgres_url, state, monkeypatch
):
    await fill("s", "s")
    monkeypatch.setenv("PGPASSWORD", servers.PASSWORD)
    url = postgres_url.replace(f":{servers.PASSWORD}", "")
    tried = cli("store", "copy", "--to", postgres_url, "--dry-run")
    assert tried.stdout.startswith(
        f"Would copy 1 session with 2 turns from {state}/sessions.db to {url}."
    )
    assert "PGPASSWORD" in tried.stderr
    assert (await keys_in(pg), (state / "sessions.copied").exists()) == ([], False)
    assert parsed("store", "copy", "--to", url) == {
        "source": f"{state}/sessions.db",
        "target": url,
        "dryRun": False,
        "sessions": 1,
        "turns": 2,
        "unendedTurns": 0,
        "alreadyCopied": 0,
        "skipped": [],
    }
    assert files_with(servers.PASSWORD, state) == []


async def test_a_copy_that_cannot_start_says_why_and_leaves_the_source_in_use(postgres_url, state):
    def refusal(*flags):
        done = cli("store", "copy", "--json", *flags)
        assert servers.PASSWORD not in done.stdout + done.stderr
        error = json.loads(done.stdout)["error"]
        return f"{error['kind']}: {error['message']}"

    assert refusal().startswith("config: the config has no store.url")
    assert refusal("--to", postgres_url).startswith("input: there is no store")
    await fill("s")
    assert refusal("--to", f"postgresql://u:{servers.PASSWORD}@x@127.0.0.1").startswith(
        "input: --to is malformed"
    )
    away = f"127.0.0.1:{servers.free_port()}/db"
    assert refusal("--to", f"postgresql://u:{servers.PASSWORD}@{away}").startswith(
        f"storage: cannot use postgresql://u@{away}"
    )
    await fill("s")
    with closing(sqlite3.connect(state / "sessions.db")) as db:
        db.execute("PRAGMA user_version = 99")
    assert "has format 99" in refusal("--to", postgres_url)
    (state / "sessions.db").write_text("not a database" * 100)
    assert refusal("--to", postgres_url).startswith(f"storage: cannot read {state}/sessions.db")
