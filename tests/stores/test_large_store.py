"""In a PostgreSQL store of 100,000 turns, the work of a turn or of an idle worker stays small."""

from collections import Counter
from datetime import UTC, datetime, timedelta
from inspect import getmembers, iscoroutinefunction

import pytest

from each_store import database, postgres_only
from harness_host import events
from harness_host.store import StoredBinding
from harness_host.store._postgres._buckets import buckets
from harness_host.store._turn_records import Changes, NewTurn
from harness_protocol import Binding, Entry
from stores.calls import asking, begin, end, said, submit, work_on

pytestmark = [
    pytest.mark.anyio,
    postgres_only,
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
]

# One session of 10,000 turns, and 10,000 of 9. In 2,000 of those, the last turn is parked.
FILL = f"""
SET session_replication_role = replica;  -- It spares the checks of foreign keys.
INSERT INTO sessions (id, key, key_hash, updated_at)
    SELECT -n, 'k' || n, sha256(('k' || n)::bytea), now() - n * interval '1 s'
    FROM generate_series(1, 10001) AS n;
INSERT INTO turns (place, id, session, epoch, state, submitted, begun, heard, trimmed, idempotency,
                   status, ended_at, runtime)
    SELECT -n, 't' || n, -session, 0, CASE WHEN waits THEN 'parked' ELSE 'ended' END, true, true,
           true, NOT waits, n, 'completed', CASE WHEN NOT waits THEN now() END, 'r'
    FROM generate_series(100000, 1, -1) AS n,
         LATERAL (SELECT CASE WHEN n > 90000 THEN 10001 ELSE n % 10000 + 1 END, n <= 2000)
         AS facts (session, waits);
INSERT INTO entries (id, turn, position, body, words, buckets)
    SELECT place, place, 0, '{{"role": "user", "text": "hi"}}', ' hi ', '{buckets(b"hi")}'
    FROM turns WHERE place < 0;
INSERT INTO events SELECT place, 1, 0, false, '[]' FROM turns WHERE place < 0;
INSERT INTO requests (id, turn, state, deferred)
    SELECT id, place, CASE state WHEN 'parked' THEN 'open' ELSE 'closed' END, true
    FROM turns WHERE place BETWEEN -10000 AND -1;
INSERT INTO steers (turn, state) SELECT place, 'taken' FROM turns WHERE place < -95000;
INSERT INTO visits SELECT id, 'far', 'r' FROM sessions WHERE id < 0;
INSERT INTO bindings SELECT id, 'far', 'r', '', '{{"thread": "t"}}', 1, false, false
    FROM sessions WHERE id < 0;
INSERT INTO erasures SELECT 'far', key_hash, 'r', '', key, 'null' FROM sessions WHERE id < 0;
"""
TABLES = "SELECT tablename FROM pg_tables WHERE schemaname = 'harness_host'"
# The rows and index entries that this connection has read, since it last reported to the server.
READ = """
SELECT relname, pg_stat_get_xact_tuples_returned(oid) FROM pg_class
WHERE relnamespace = 'harness_host'::regnamespace AND relname NOT LIKE 'receipts%'
"""


def count_reads(store, monkeypatch):
    """Gives a list that gets the name of each transaction, and what it has read of each table."""

    def counting(real):
        async def run(query, *arguments):
            def counted(db):
                before = Counter(dict(db.execute(READ).fetchall()))
                outcome = query(db, *arguments)
                reads.append((name, Counter(dict(db.execute(READ).fetchall())) - before))
                return outcome

            return await real(counted)

        return run

    def naming(real):
        async def run(*arguments, **options):
            nonlocal name
            name = real.__name__
            return await real(*arguments, **options)

        return run

    reads, name = [], None
    for method in ("read", "browse", "write"):
        monkeypatch.setattr(store.database, method, counting(getattr(store.database, method)))
    for part in (store, store.turns, store.inbox):
        for method, _ in getmembers(type(part), iscoroutinefunction):
            if method[0] != "_" and method not in ("me", "prepare"):
                monkeypatch.setattr(part, method, naming(getattr(part, method)))
    return reads


async def use(store, key, id):
    """Everything that a turn or an idle worker asks of the store."""
    turns, inbox = store.turns, store.inbox
    await turns.check_duplicate(NewTurn(id=id, session=key, idempotency=id))
    await submit(store, id, key, idempotency=id, alone=True)
    await store.session_state(key)
    assert len(await turns.ready(9, ["x"])) == len(await turns.ready(1, (), key)) == 1
    claim = await work_on(store, id, key)
    await turns.find([id, "t5000"])
    await turns.unended(key)
    await store.history(claim.number, after=0, tokens=50, summaries_of=None)
    await store.earlier_files(claim.number, 99)
    await store.first_failure(claim.number, "overloaded")
    bindings, log = {"r": StoredBinding(Binding(id), claim.number)}, [events.TextDelta("m", "a")]
    changes = Changes(entries={1: Entry("tool", "zebra")}, events=log, bindings=bindings)
    await turns.write(claim, changes)
    await inbox.was_steered(await inbox.steer(id, "also"))
    await turns.release(claim, Changes(opened=[asking(claim)]))
    await inbox.requests(key)
    await inbox.request(f"{id}-1")
    await inbox.answer(f"{id}-1", True)
    await turns.saved(claim := await work_on(store, id, key))
    await inbox.take_answers(claim, [f"{id}-1"], Changes())
    await inbox.interrupt(id)
    await inbox.mail()
    await end(store, claim, after=1)
    await turns.log(id, 0)
    await turns.result(id)
    await end(store, await begin(store, f"direct {id}", key=key, entries=said("hi")))
    await store.erasures(key)
    await store.leftovers()
    await turns.drop_deltas(datetime.now(UTC) + timedelta(seconds=1))


async def test_nothing_on_the_path_of_a_turn_scans(store, monkeypatch):
    async def use_often(label):
        for n in range(12):  # From its eleventh use, a statement may keep one plan.
            await use(store, ("k10001", "k5000", f"new {label} {n}")[n % 3], f"{label} {n}")

    def scans(most, **exceptions):
        worst = dict(sorted(reads, key=lambda read: read[1].total()))
        reads.clear()
        assert any(worst.values())
        return {
            name: read.most_common(2)
            for name, read in worst.items()
            if read.total() > exceptions.get(name, most)
        }

    await store.check_writable()
    with database() as db:
        # A real store is analyzed again as it grows. This one grows at once, so statistics that
        # the server happened to take just before would be wrong by a factor of thousands.
        for (table,) in db.execute(TABLES).fetchall():
            db.execute(f"ALTER TABLE {table} SET (autovacuum_enabled = false)")
    for n in range(12):
        await use(store, "early", f"early {n}")
    with database() as db:
        db.execute(FILL)
        reads = count_reads(store, monkeypatch)
        await use_often("with the plans of the empty store")
        assert scans(100, history=1000) == {}  # It reads a whole page.
        db.execute("ANALYZE")
    await use_often("with statistics")
    assert scans(100, history=1000) == {}

    assert len(await store.sessions(limit=5)) == 5
    for words, key, count in [("zebra", None, 9), ("nowhere", None, 0), ("hi", "k77", 9)]:
        assert len(await store.search(words, session=key, limit=9)) == count
    await store.session_usage("k7777")
    await store.fork("k7777", "fork", None)
    await store.rewind("fork", (await store.transcript("fork", archived=False))[-1].turn_id)
    await store.reset("k7777")
    await store.wipe(await store.hide("k7777"))
    assert scans(1000) == {}

    # A key has no index, so a prefix reads the sessions' rows. But it reads no other's turns.
    assert len(await store.search("hi", session=None, limit=20, prefix="k5555")) == 9
    assert len(await store.sessions(prefix="k5555", limit=5)) == 1
    await store.usage(prefix="k5555", since=None)
    assert len(reads) >= 3
    for _, read in reads:
        assert sum(n for name, n in read.items() if not name.startswith("sessions")) < 1000
