"""Entries of any size and shape are stored whole, and in steps that hold up no other session."""

import os
import random
import re
import shutil
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import anyio
import pytest
from msgspec.structs import asdict, replace

from durable.support import on_disk
from harness_host import errors, events
from harness_host.store import Store, StoredBinding, _words
from harness_host.store._sqlite import _content, _erasing, _reading, _writing
from harness_host.store._turn_records import NewTurn
from harness_protocol import MAX_NESTING, Binding, Entry, Media, ToolCall
from programs import ROOT
from puppet import ABLE, Puppet, echo, emitting, host_of

pytestmark = pytest.mark.anyio

LONG = "a line of the log, with é and \x00 and 🚚\n" * 50_000 + "the end"
PICTURE = Media(b"\x89PNG\r\n\x1a\n" + random.Random(0).randbytes(1_200_000), "image/png")


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def depth_of(value):
    depth = 0
    while value:
        (value,), depth = value, depth + 1
    return depth


@pytest.fixture
async def store(home):
    yield (store := Store(home / "state"))
    await store.aclose()


async def round_trip(store, *entries):
    turn = await store.add_turn("s", "id", {})
    await store.put_entries(turn, dict(enumerate(entries)))
    found = await store.transcript("s", archived=False)
    return [Entry(*(asdict(each)[name] for name in Entry.__struct_fields__)) for each in found]


def add(db, key, text):
    turn = NewTurn(id=os.urandom(8).hex(), session=key)
    return _writing.add(db, turn, None, _content.pack({0: Entry("user", text)}))


def calling(**arguments):
    return Entry("tool", "done", call=ToolCall("t", "tool", arguments), status="completed")


@pytest.mark.slow
async def test_any_json_value_comes_back_as_it_went_in(store):
    odd = ["\x00", "a\x00b", 2**64, -(10**4000), 1e308, {"\x00": [None, True, {}]}, LONG]
    entries = [
        *(calling(value=value) for value in odd),
        calling(all=odd),
        Entry("user", "\x00", (Media(b"\x00", "image/png"),)),
        Entry("user", LONG, (PICTURE, Media(b"", "text/plain"), PICTURE)),
    ]
    was_kept = [a == b for a, b in zip(await round_trip(store, *entries), entries, strict=True)]
    assert was_kept == [True] * len(entries)


async def test_any_depth_up_to_the_limit_comes_back_as_it_went_in(store):
    depths = [100, 500, MAX_NESTING]
    found = await round_trip(store, *(calling(value=nested(depth)) for depth in depths))
    assert [depth_of(entry.call.arguments["value"]) for entry in found] == depths


async def test_the_stores_own_delete_gives_the_bindings_and_leaves_no_text(store, home):
    turn, _ = await store.begin_turn("s", "id", 0, None, "a/m", "r", {0: Entry("user", "zebra")})
    await store.put_bindings(turn, {"r": StoredBinding(Binding("thread"), turn)})
    assert (await store.delete("s"), await store.delete("s")) == ({"r": Binding("thread")}, None)
    assert b"zebra" not in on_disk(home)


@pytest.fixture
def full_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))


async def test_an_entry_that_the_disk_has_no_room_for_is_not_begun(store, home, full_disk):
    with pytest.raises(errors.StorageError, match=r"needs \d+ MiB; free some disk space"):
        await round_trip(store, Entry("user", LONG), Entry("assistant", "the answer"))
    assert [entry.text for entry in await store.transcript("s", archived=False)] == ["the answer"]
    assert b"a line of the log" not in on_disk(home)


async def test_an_upgrade_that_the_disk_has_no_room_for_is_not_begun(store, home, full_disk):
    (home / "state").mkdir()
    original = (ROOT / "tests" / "host" / "format-1.db").read_bytes()
    store.path.write_bytes(original)
    with pytest.raises(errors.StorageError, match="too full to upgrade its format"):
        await store.sessions()
    assert store.path.read_bytes() == original


async def test_an_entry_that_cannot_be_encoded_costs_only_itself(store, caplog):
    (circle := []).append(circle)
    broken = [calling(value=object()), calling(value=circle), Entry("assistant", 7)]
    *notes, last = await round_trip(store, *broken, Entry("assistant", "the answer"))
    assert [(note.call and note.call.name, note.text) for note in notes] == [
        (name, "[This entry could not be stored.]") for name in ("tool", "tool", None)
    ]
    assert last.text == "the answer"
    assert "could not be stored" in caplog.text


def watch(monkeypatch, module, name, seen):
    """Add `name` to `seen` whenever the store runs that query."""
    query = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given: seen.append(name) or query(*given))


async def test_another_session_runs_between_the_steps_of_a_large_write_or_delete(monkeypatch):
    async def play(attempt, link):
        if attempt.prompt == "big":
            link.emit(events.ToolStarted("t", "export"))
            link.emit(events.ToolFinished("t", output=LONG))

    async def other_turns():
        while True:
            await host.session("other").run("hi")
            seen.append("other")

    seen = []
    monkeypatch.setattr("harness_host.store._content.PIECE", 1 << 16)
    monkeypatch.setattr(_erasing, "_STEP_BYTES", 1 << 16)
    watch(monkeypatch, _writing, "put_piece", seen)
    watch(monkeypatch, _erasing, "wipe_some", seen)
    async with host_of(Puppet(play)) as host, anyio.create_task_group() as group:
        group.start_soon(other_turns)
        await host.session("s").run("big")
        assert (await host.session("s").transcript())[1].text == LONG
        await host.session("s").delete()
        group.cancel_scope.cancel()
    for step in ("put_piece", "wipe_some"):
        assert re.search(f"{step} (other )+{step}", " ".join(seen))


@pytest.mark.usefixtures("store_url")
async def test_a_large_message_is_found_and_is_given_to_later_turns():
    async def play(attempt, link):
        histories.append(list(await link.history()))

    histories, puppet = [], Puppet(play, contract=replace(ABLE, history="host"))
    async with host_of(puppet, defaults={"contextTokens": 2_000_000}) as host:
        await host.session("s").run(LONG, images=[PICTURE])
        await host.session("s").run("and?")
        (hit,) = await host.search("🚚 log")
    assert hit.text.startswith(LONG)
    assert histories[1] == [Entry("user", LONG, (PICTURE,))]


@pytest.mark.parametrize("clear", ["reset", "delete"])
@pytest.mark.slow
@pytest.mark.usefixtures("store_url")
async def test_a_large_message_that_waits_through_a_clear_elsewhere_is_stored_once(clear):
    async def play(attempt, link):
        await release.wait()

    release = anyio.Event()
    async with host_of(Puppet(play)) as one, host_of(Puppet()) as other:
        await one.session("s").start("first")
        waiting = await one.session("s").start(LONG)
        await getattr(other.session("s"), clear)()
        release.set()
        await waiting.wait()
        entries = await other.session("s").transcript(archived=True)
    assert [entry.archived for entry in entries if entry.text == LONG] == [False]


async def test_reading_in_pages_gives_the_same_answers(monkeypatch):
    async def everything():
        return (
            await host.session("a").transcript(archived=True),
            await host.session("a").transcript(),
            await host.search("word", limit=9),
            await host.search("word", session="b"),
        )

    async with host_of(Puppet()) as host:
        for n, key in enumerate("abaaba"):
            await host.session(key).run(f"word {n}")
            if n == 2:
                await host.session(key).reset()
        whole = await everything()
        monkeypatch.setattr(_reading, "_PAGE_SIZE", 1)
        monkeypatch.setattr(_reading, "_SCAN_SIZE", 300)
        assert await everything() == whole
    assert list(map(len, whole)) == [8, 4, 9, 4]


async def test_a_search_checks_few_entries_and_the_index_follows_every_change(store):
    def fill(db):
        for n in range(2000):
            turn = add(db, str(n % 4), "old")
            _writing.replace_entries(db, turn, _content.pack({0: Entry("user", f"word{n}")}))

    def indexed(db, word):
        query = f'"{_words.buckets(word)}"'
        return db.execute("SELECT count(*) FROM search WHERE search MATCH ?", [query]).fetchone()[0]

    await store._main.write(fill)
    await store.delete("0")
    found = [await store.search(f"word{n}", session=None, limit=9) for n in range(8)]
    assert [len(hits) for hits in found] == [0, 1, 1, 1] * 2
    assert max([await store._main.read(indexed, word) for word in (b"old", b"word1")]) < 5
    assert await store._main.read(indexed, b"word0") == 0


async def test_deleting_a_tiny_session_costs_the_same_in_a_large_store(store):
    async def steps_to_delete():
        steps = []
        await store.add_turn("tiny", "id", {0: Entry("user", "hi")})
        await store._main.read(lambda db: db.set_progress_handler(lambda: steps.append(1), 10))
        assert await store.wipe(await store.hide("tiny"))
        await store._main.read(lambda db: db.set_progress_handler(None, 0))
        return len(steps)

    def fill(db):
        for n in range(2000):
            add(db, str(n), f"word{n} " * 40)

    alone = await steps_to_delete()
    await store._main.write(fill)
    assert await steps_to_delete() < 1.5 * alone


@pytest.mark.slow
async def test_no_word_of_a_deleted_session_stays_among_the_rows_of_others(store, home):
    """SQLite leaves copies of rows behind when it moves them, as it does around deleted ones."""
    chance, keys = random.Random(0), [str(n) for n in range(120)]

    def fill(db):
        for key in chance.choices(keys, k=3000):
            turn = add(db, key, "")
            for position in (0, 1, 1):
                text = f"zq{key}qz " * chance.choice([1, 2, 5, 10, 20, 40, 100, 300])
                _writing.replace_entries(db, turn, _content.pack({position: Entry("user", text)}))

    await store._main.write(fill)
    for key in keys[:100]:
        assert await store.wipe(await store.hide(key))
    assert set(re.findall(rb"zq(\d+)qz", on_disk(home))) == {key.encode() for key in keys[100:]}


@pytest.mark.slow
async def test_the_space_of_deleted_sessions_is_used_again(home):
    sizes = []
    async with host_of(Puppet(emitting())) as host:
        for _ in range(3):
            await host.session("s").run(LONG)
            await host.session("s").delete()
            sizes.append((home / "state" / "sessions.db").stat().st_size)
    assert sizes == [sizes[0]] * 3


async def test_a_store_of_format_1_keeps_a_large_entry_and_can_erase_its_old_text(home):
    (home / "state").mkdir()
    database = home / "state" / "sessions.db"
    database.write_bytes((ROOT / "tests" / "host" / "format-1.db").read_bytes())
    text = "é" * 600_000
    with closing(sqlite3.connect(database)) as db, db:
        db.execute("UPDATE entries SET body = json_set(body, '$.text', ?) WHERE id = 1", [text])
    async with host_of(Puppet(echo)) as host:
        session = host.session("support-42")
        assert (await session.transcript(archived=True))[0].text == text
        assert b"shipped" in on_disk(home)
        assert await session.delete()
        assert not re.search("shipped|éé|§8ba2".encode(), on_disk(home))
