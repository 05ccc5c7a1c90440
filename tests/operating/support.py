"""Nodes that share a PostgreSQL database, and ways to compare what stores hold."""

import anyio

from disk import files_with
from harness_protocol import run_in_thread


def on(url):
    """The part of a config that puts the store at a URL."""
    return {"store": {"url": url}}


async def until_gone(word, folder):
    while await run_in_thread(files_with, word, folder):
        await anyio.sleep(0.2)


async def until(condition):
    while not condition():
        await anyio.sleep(0.02)


async def until_erased(host):
    """Wait until no node has anything left to erase."""
    while (left := await host._store.leftovers(elsewhere=True)).erasures or left.elsewhere:
        await anyio.sleep(0.05)


def dump(postgres, url):
    """Every row of the database, as text in which bytes are legible."""
    database = url.rpartition("/")[2]
    tables = postgres.sql(
        "SELECT tablename FROM pg_tables WHERE schemaname = 'harness_host'", database
    )
    return {
        table: sorted(map(repr, postgres.sql(f"SELECT * FROM harness_host.{table}", database)))
        for (table,) in tables
        if table not in ("hosts", "leases")
    }


async def all_that_shows(host, *words):
    """What the public API shows of a store. This ends no turn, and waits for none."""
    shown = {
        "sessions": await host.sessions(),
        "usage": await host.usage(),
        "requests": await host.requests(),
    }
    for word in words:
        shown["search", word] = await host.search(word, limit=1000)
    for row in shown["sessions"]:
        session = host.session(row.key)
        shown["page", row.key] = await host.sessions(after=row, limit=2)
        shown["status", row.key] = await session.status()
        shown["usage", row.key] = await session.usage()
        shown["since", row.key] = await host.usage(since=row.created_at)
        shown["current", row.key] = await session.transcript()
        shown["whole", row.key] = entries = await session.transcript(archived=True)
        for id in {entry.turn_id for entry in entries}:
            shown["turn", id] = stored = (await host._store.turns.find([id]))[id]
            shown["result", id] = await host._store.turns.result(id)
            shown["log", id] = log = []
            if stored.state == "ended":
                log += [pair async for pair in (await host.turn(id)).events()]
            else:
                log += (await host._store.turns.log(id, 0)).events
    return shown
