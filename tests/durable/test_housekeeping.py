"""Pages of sessions, usage and pruning."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from durable.support import client, on_disk
from each_store import ON_EACH_STORE, database, is_postgres
from harness_host import errors, events
from harness_host.store._postgres import _sessions
from harness_host.store._sqlite import _usage, _writing
from harness_host.turns import _eraser
from puppet import Hold, Puppet, emitting, host_of

pytestmark = ON_EACH_STORE


@pytest.mark.parametrize("at_one_time", [False, True])
async def test_pages_hold_every_session_once(at_one_time, monkeypatch):
    if at_one_time:
        monkeypatch.setattr(_writing, "_now", lambda: 1_700_000_000.123456)
    keys = [f"{tenant}:{n}" for n in range(4) for tenant in ("a", "a%", "a_", "A", "é\0x", "é\0y")]
    async with client() as host:
        for key in keys:
            await host.session(key).set_model("puppet/m1")
        if at_one_time and is_postgres():
            with database() as db:
                db.execute("UPDATE sessions SET updated_at = now()")
        rows = []
        while page := await host.sessions(limit=5, after=rows[-1] if rows else None):
            rows += page
        assert (rows, {row.key for row in rows}) == (await host.sessions(), set(keys))
        for prefix in ("a:", "a%", "a_", "é\0x", "b"):
            found = {row.key for row in await host.sessions(prefix=prefix)}
            assert found == {key for key in keys if key.startswith(prefix)}


async def test_usage_adds_up_by_model_for_a_prefix_and_a_time(monkeypatch):
    async def tokens(**query):
        return {model: used.input_tokens for model, used in (await host.usage(**query)).items()}

    monkeypatch.setattr(_usage, "_USAGE_ROWS", 2)
    monkeypatch.setattr(_sessions, "USAGE_ROWS", 2)
    async with host_of(Puppet(emitting(events.Usage(10, cost_usd=0.5)))) as host:
        await host.session("acme:1").run("hi")
        await host.session("acme:1").reset()
        middle = datetime.now(UTC)
        for key, model in [("acme:1", "m1"), ("acme:2", "m2"), ("other", "m1"), ("gone", "m1")]:
            await host.session(key).run("hi", model=f"puppet/{model}")
        await host.session("gone").delete()
        assert (
            await tokens() == await tokens(since=timedelta(1)) == {"puppet/m1": 30, "puppet/m2": 10}
        )
        for since in (middle, middle.timestamp()):
            assert await tokens(prefix="acme:", since=since) == {"puppet/m1": 10, "puppet/m2": 10}
        assert await tokens(since=time.time()) == {}
        used = (await host.usage())["puppet/m1"]
    assert (used.cost_usd, used.output_tokens) == (1.5, None)


async def test_prune_deletes_idle_sessions_and_no_others(home, monkeypatch):
    monkeypatch.setattr(_eraser, "_PRUNED_AT_ONCE", 2)
    async with host_of(Puppet(hold := Hold())) as other, host_of(puppet := Puppet()) as host:
        await other.session("running").start("hold")
        await hold.reached.wait()
        await host.session("queued").submit("hi")
        for n in range(5):
            await host.session(f"idle {n}").run("zebra")
        middle = datetime.now(UTC)
        await host.session("fresh").run("hi")
        assert [await host.prune(age) for age in (timedelta(days=1), 3600, middle)] == [0, 0, 5]
        assert {row.key for row in await host.sessions()} == {"running", "queued", "fresh"}
        assert (len(puppet.resets), b"zebra" in on_disk(home)) == (5, False)
        assert await host.prune(older_than=0) == 1


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("sessions", {"limit": 0}),
        ("sessions", {"limit": "5"}),
        ("sessions", {"after": "key"}),
        ("sessions", {"prefix": 5}),
        ("usage", {"since": "yesterday"}),
        ("usage", {"since": float("nan")}),
        ("prune", {"older_than": -1}),
        ("prune", {"older_than": float("nan")}),
        ("prune", {"older_than": None}),
        ("requests", {"session": 5}),
    ],
)
async def test_a_bad_argument_is_named(method, arguments):
    async with client() as host:
        with pytest.raises(errors.InputError, match=next(iter(arguments))):
            await getattr(host, method)(**arguments)
