"""A session from before setups can be given one, and a setup moves with its store."""

import pytest

from durable.support import client, said_in
from harness_host.store._copy import copy_store
from harness_host.store._postgres import _schema, _server
from harness_host.store._records import Setup
from harness_host.store._sqlite import _format
from operating.support import on

pytestmark = pytest.mark.anyio

CHOSEN = Setup("/work", "puppet/m2", "full", "high")


async def test_a_store_from_before_setups_opens_whole_and_takes_one(
    store_url, monkeypatch, request
):
    config = on(request.getfixturevalue("postgres_url")) if store_url else {}
    with monkeypatch.context() as older:
        older.setattr(_format, "MIGRATIONS", _format.MIGRATIONS[:3])
        older.setattr(_server, "MIGRATIONS", _schema.MIGRATIONS[:1])
        async with client(config=config) as host:
            await host.session("s").run("hello")
            await host.session("s").set_model("puppet/m1")
    async with client(config=config) as host:
        assert await host._store.setup("s") == Setup(model="puppet/m1")
        await host._store.set_setup("s", CHOSEN)
        assert (await host.session("s").run("again")).model == "puppet/m2"
        assert await said_in(host.session("s")) == ["hello", "again"]


@pytest.mark.cluster
async def test_a_setup_is_copied_to_postgresql(home, postgres_url):
    async with client() as host:
        await host._store.set_setup("s", CHOSEN)
    copy_store(home / "state", postgres_url, lease_seconds=10)
    async with client(config=on(postgres_url)) as host:
        assert await host._store.setup("s") == CHOSEN
