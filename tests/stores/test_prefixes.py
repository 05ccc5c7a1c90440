"""A prefix of session keys is text, and the store applies it before any limit."""

from datetime import UTC, datetime

import pytest

from each_store import ON_EACH_STORE, sqlite_only
from harness_host.store._postgres import _search, _sessions
from harness_host.store._sqlite import _content, _reading, _usage, _writing
from harness_host.store._turn_records import Changes, NewTurn
from stores.calls import asking, begin, end, said, submit, work_on

pytestmark = [*ON_EACH_STORE, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

PREFIXES = ["a:", "A:", "a%", "a_", "a*", "a[", "a\\", "a'", "a\0", "a\1", "aé", "a\U0010ffff", "b"]
KEYS = ["a", "a9", "a;", *PREFIXES, *(f"{prefix}\U0010ffffx" for prefix in PREFIXES)]


@pytest.mark.parametrize("few", [0, 10_000])
async def test_a_prefix_matches_only_the_keys_that_begin_with_it(store, monkeypatch, few):
    monkeypatch.setattr(_reading, "_FEW_ROWS", few)  # SQLite has a plan for few, and one for many.
    monkeypatch.setattr(_usage, "_USAGE_ROWS", 3)
    monkeypatch.setattr(_sessions, "USAGE_ROWS", 3)
    for n, key in enumerate(KEYS):
        await end(store, await begin(store, f"done{n}", key=key, entries=said("zebra")))
        await submit(store, f"t{n}", key)
        claim = await work_on(store, f"t{n}", key)
        await store.turns.release(claim, Changes(opened=[asking(claim)]))
    for prefix in ["", "a", "c", "a:\U0010ffffxy", *PREFIXES]:
        own = [key for key in KEYS if key.startswith(prefix)]
        hits = await store.search("zebra", session=None, limit=99, prefix=prefix)
        assert [hit.session for hit in hits] == own[::-1]
        assert sorted(row.key for row in await store.sessions(prefix=prefix)) == sorted(own)
        assert [request.session for request in await store.inbox.requests(None, prefix)] == own
        usage = await store.usage(prefix=prefix, since=None)
        assert sum(used.input_tokens for used in usage.values()) == len(own)
    for n, key in enumerate(KEYS):
        is_own = key.startswith("a%")
        assert bool(await store.inbox.request(f"t{n}-1", "a%")) == is_own
        assert len(await store.inbox.requests(key, "a%")) == is_own
        assert len(await store.search("zebra", session=key, limit=9, prefix="a%")) == is_own


@pytest.mark.parametrize("few", [0, 10_000])
async def test_newer_rows_of_others_do_not_use_up_a_limit(store, monkeypatch, few):
    monkeypatch.setattr(_reading, "_FEW_ROWS", few)
    monkeypatch.setattr(_reading, "_SCAN_SIZE", 1)
    monkeypatch.setattr(_search, "_CANDIDATES", 2)
    for key in ["a:1", "b:1", "a:2", "a:3", "b:2", "b:3", "b:4"]:
        await end(store, await begin(store, key, key=key, entries=said("zebra")))
    hits = await store.search("zebra", session=None, limit=3, prefix="a:")
    assert [hit.session for hit in hits] == ["a:3", "a:2", "a:1"]
    page = await store.sessions(prefix="a:", limit=2)
    page += await store.sessions(prefix="a:", limit=2, after=(page[-1].updated_at, page[-1].key))
    assert [row.key for row in page] == ["a:3", "a:2", "a:1"]
    await store.hide("a:2")
    assert len(await store.search("zebra", session=None, limit=3, prefix="a:")) == 2


@sqlite_only
async def test_the_work_for_a_prefix_does_not_grow_with_the_other_sessions(store):
    def fill(db, name, count):
        for n in range(count):
            turn = NewTurn(id=f"{name}{n}", session=f"{name}{n}")
            _writing.add(db, turn, "gone", _content.pack(said("zebra")))

    async def steps():
        counted = []
        await store._browsing.read(lambda db: db.set_progress_handler(lambda: counted.append(1), 1))
        assert len(await store.search("zebra", session=None, limit=9, prefix="m:")) == 3
        assert len(await store.sessions(prefix="m:", limit=9)) == 3
        await store.usage(prefix="m:", since=datetime.now(UTC))
        return len(counted)

    await store._main.write(fill, "m:", 3)
    await steps()  # The first use also reads the schema.
    alone = await steps()
    await store._main.write(fill, "a:", 300)
    await store._main.write(fill, "z:", 300)
    assert 0 < await steps() < alone + 100
