"""One of several processes that use one PostgreSQL store at once. It prints what it has done."""

import json
import random
import sys
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from pathlib import Path

import anyio

from harness_host import errors, events
from harness_host.store import StoredBinding
from harness_host.store._postgres._store import PostgresStore
from harness_host.store._turn_records import (
    Changes,
    ClaimLostError,
    DuplicateTurnError,
    UndoneError,
)
from harness_protocol import Binding, Entry
from stores.calls import asking, begin, claim_on, end, submit, work_on

ORDERLY, STORMY, MESSAGES = ("a", "b"), ("x", "y"), 20


async def send(store, name, key):
    """Every process sends the same messages, each of which must be stored once."""
    for n in range(MESSAGES):
        try:
            await submit(store, id := f"{key}-{n}-{name}", key, idempotency=str(n))
        except DuplicateTurnError as earlier:
            id = earlier.id
        print(json.dumps(["sent", key, n, id]))


async def work(store, key):
    while (await store.session_state(key)).turns < MESSAGES or await store.turns.unended(key):
        for turn in await store.turns.ready(1, (), key):
            if claim := await claim_on(store, turn.id):
                claim = await begin(store, turn.id, claim, key)
                query = {"after": 0, "tokens": 99_999, "summaries_of": None}
                seen = len((await store.history(claim.number, **query)).entries)
                await end(store, claim, entries={1: Entry("assistant", str(seen))})
                print(json.dumps(["ran", turn.id]))
        await anyio.sleep(0.01)


async def storm(store, name):
    """Do everything that takes a lock, on few sessions."""
    rng = random.Random(name)

    async def turn(key, id):
        await submit(store, id, key)
        with suppress(TypeError):  # Its session was deleted before it began.
            claim = await work_on(store, id, key)
            bindings = {runtime: StoredBinding(Binding("t"), 1) for runtime in rng.sample("rq", 2)}
            log = [events.TextDelta("m", "a")]
            await store.turns.write(claim, Changes(opened=[asking(claim)], events=log))
            await end(store, claim, after=1, bindings=bindings)

    async def meddle(key, _):
        for turn in await store.turns.unended(key):
            await store.inbox.answer(f"{turn.id}-1", True)
            await store.inbox.steer(turn.id, "also")
            await store.inbox.interrupt(turn.id)

    async def rewind(key, _):
        for entry in (await store.transcript(key, archived=False))[:1]:
            await store.rewind(key, entry.turn_id)

    async def fork(key, _):
        await store.fork(key, rng.choice(STORMY), None)

    async def reset(key, _):
        await store.reset(key, rng.sample("rq", 2))

    async def delete(key, _):
        await store.hide(key, rng.sample("rq", 2))
        await tidy(key, _)

    async def tidy(*_):
        left = await store.leftovers(elsewhere=True)
        erasures = [*left.erasures, *left.elsewhere]
        await store.clear_erasures(rng.sample(erasures, len(erasures)))
        await store.turns.drop_deltas(datetime.now(UTC))
        for session in left.deleted:
            await store.wipe(session)

    for n in range(40):
        call = rng.choice([turn, turn, turn, meddle, rewind, fork, reset, delete, tidy])
        with suppress(errors.InputError, ClaimLostError, UndoneError):
            await call(rng.choice(STORMY), f"{name}-{n}")


async def main(url, folder, name):
    store = PostgresStore(url, Path(folder, name), lease_seconds=60, watchdog=None)
    async with aclosing(store), anyio.create_task_group() as group:
        await store.hosts.join()
        print("null", flush=True)
        sys.stdin.readline()
        for key in ORDERLY:
            group.start_soon(send, store, name, key)
            group.start_soon(work, store, key)
            group.start_soon(storm, store, name + key)


if __name__ == "__main__":
    anyio.run(main, *sys.argv[2:], backend=sys.argv[1])
