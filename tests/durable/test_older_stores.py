"""Stores that earlier releases wrote."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import anyio
import msgspec
import pytest

from durable.support import (
    Threads,
    client,
    kinds,
    log_of,
    on_disk,
    refund_tool,
    refunding,
    said_in,
    worker,
)
from harness_host import ALWAYS
from harness_host.server._remote import Remote
from harness_host.server._remote_messages import RemoteSubmitParams
from harness_host.store._sqlite import _format
from harness_protocol import Approval, FileChange
from puppet import echo

pytestmark = pytest.mark.anyio

# Written by the release of format 1: a turn that completed, one that failed, and then a kill of the
# process with one turn running and another in line.
KILLED = Path(__file__).with_name("format-1-killed.db")
# Written by the release of format 2: a turn, a reset, two more turns, and one that is parked.
PARKED = Path(__file__).with_name("format-2-parked.db")
# Written by the release of format 3, in the workspace `/`: a turn whose edit was allowed always, a
# turn that is parked, and one in line behind that which makes the same edit.
QUEUED = Path(__file__).with_name("format-3-parked.db")


@pytest.fixture(autouse=True)
def database(home):
    (path := home / "state" / "sessions.db").parent.mkdir()
    path.write_bytes(KILLED.read_bytes())
    return path


async def test_every_turn_of_format_1_has_a_handle_a_result_and_an_end():
    async with client() as host:
        before = await host.session("acme:42").transcript()
        ids = [entry.turn_id for entry in before if entry.role == "user"]
        drawn, *others = turns = [await host.turn(id) for id in ids]
        logs = [kinds(await log_of(turn)) for turn in turns]
        assert [seq async for seq, _ in drawn.events(after=2)] == [3]
        used = await host.usage()
        assert await host.session("acme:42").transcript() == before
    assert (drawn.result.text, drawn.result.media[0].data) == ("re: draw", b"picture")
    assert [turn.result.error.kind for turn in others] == ["rate_limit", "crashed", "crashed"]
    assert [turn.result.replay_safe for turn in others] == [False, False, True]
    assert logs == [
        ["turn_started", "message", "turn_ended"],
        *[["turn_started", "turn_ended"]] * 3,
    ]
    assert {model: each.input_tokens for model, each in used.items()} == {
        "puppet/m1": 10,
        "puppet/m2": 10,
    }


async def test_a_session_of_format_1_is_paged_and_takes_submitted_turns():
    async with client() as host:
        (row,) = await host.sessions()
        assert await host.sessions(after=row) == []
        turn = await host.session("acme:42").submit("and now?", if_busy="reject")
        async with worker(echo):
            result = await turn.wait()
    assert (result.text, result.thread) == ("re: and now?", "resumed")


async def test_a_store_of_format_2_with_no_log_gains_one(database, monkeypatch):
    first, second, *_ = _format.MIGRATIONS
    with monkeypatch.context() as patch:
        patch.setattr(_format, "MIGRATIONS", [first, second[: -len(_format._DURABLE_TURNS)]])
        async with client() as host:
            await host._store.check_writable()
    with closing(sqlite3.connect(database)) as db:
        assert db.execute("SELECT 1 FROM sqlite_master WHERE name = 'states'").fetchall() == []
    async with worker(echo) as host:
        assert (await (await host.session("acme:42").submit("hi")).wait()).thread == "resumed"


async def test_a_session_of_format_1_is_forked_and_rewound():
    async with worker(model := Threads(branch=True)) as host:
        before = await (session := host.session("acme:42")).transcript()
        ids = [entry.turn_id for entry in before if entry.role == "user"]
        assert await (await session.fork("whole")).transcript() == before
        assert await session.rewind(ids[1]) == 3
        assert (await session.run("again")).thread == "rebuilt"
        assert await said_in(session) == ["draw", "again"]
    assert model.attempts[0].branch is None


@pytest.mark.parametrize("prompt", ["die", "waiting"])
@pytest.mark.parametrize("action", ["fork", "submit"])
async def test_a_dead_turn_counts_as_ended_while_another_host_stores_its_end(prompt, action):
    async with client() as host, client() as other, anyio.create_task_group() as group:
        before = await (session := host.session("acme:42")).transcript()
        (id,) = (entry.turn_id for entry in before if entry.text == prompt)
        taken = await other._tracker.take(id)
        assert await session.transcript() == before

        async def end_once_awaited():
            while not host._tracker._seen:
                await anyio.sleep(0.001)
            await other._tracker.hand_back(taken)

        group.start_soon(end_once_awaited)
        if action == "fork":
            assert await (await session.fork("whole")).transcript() == before
        else:
            assert await (await session.submit("next", if_busy="reject")).state() == "queued"


async def test_a_store_of_format_2_opens_whole_and_its_parked_turn_goes_on(database, home):
    database.write_bytes(PARKED.read_bytes())
    ran = []
    async with worker(tools=[refund_tool(ran)]) as host:
        session, picture = host.session("acme:42"), b"picture"
        assert await said_in(session, archived=True) == [
            "before the reset",
            "one",
            "two",
            "Refund 7",
        ]
        one, _, two, *_ = entries = await session.transcript()
        assert [media.data for media in one.media] == [picture]
        assert (await host.usage())["puppet/m1"].input_tokens == 30
        again = await session.start("one", images=one.media, idempotency_key="k")
        assert (again.id, again.result.text) == (one.turn_id, "one")
        assert await (fork := await session.fork("f")).transcript() == entries[:4]
        (request,) = await host.requests()
        await host.answer(request.id, ALWAYS)
        result = await (await host.turn(request.turn_id)).wait()
        assert (ran, result.thread) == ([7], "resumed")
        assert await session.rewind(two.turn_id) == 2
        await session.delete()
        assert await said_in(fork) == ["one", "two"]
        assert b"before the reset" not in on_disk(home)


async def test_a_store_of_format_3_goes_on_with_its_turns_and_its_consent(database, monkeypatch):
    database.write_bytes(QUEUED.read_bytes())
    # This upgrade rewrites no row, so it needs no room for a second copy.
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    edit = Approval(
        tool="apply_patch",
        arguments={"paths": ["a.txt"]},
        diff="-was\n+is\n",
        changes=(FileChange("a.txt", "was\n", "is\n"),),  # That release knew no `changes`.
    )
    ran, approved = [], []

    async def play(attempt, host):
        if attempt.prompt == "edit":
            approved.append(await host.approve(edit))
        await refunding(attempt, host)

    options = {"tools": [refund_tool(ran)], "workspace": "/", "approve": lambda _: False}
    async with worker(play, **options) as host:
        (request,) = await host.requests()
        await host.answer(request.id, True)
        session = host.session("acme:42")
        await (await session.submit("last")).wait()
        assert await said_in(session) == ["edit", "Refund 7", "edit", "last"]
    assert (ran, approved) == ([7], [True])


async def test_a_worker_of_format_3_cannot_take_a_remote_turn_for_a_plain_one():
    """That release would not confine the turn. It leaves any whose spec it cannot decode."""

    class OlderSpec(msgspec.Struct):
        kind: Literal["prompt", "compact"]

    async with client() as host:
        params = RemoteSubmitParams(session="remote", prompt="hi")
        remote = await Remote(host, "").query("turn/submit", params)
        plain = await host.session("plain").submit("hi")
        remote, plain = [await host._tracker.take(id) for id in (remote.turn_id, plain.id)]
    assert msgspec.json.decode(plain.saved.spec, type=OlderSpec).kind == "prompt"
    assert remote.spec.kind == "prompt"
    with pytest.raises(msgspec.DecodeError):
        msgspec.json.decode(remote.saved.spec, type=OlderSpec)
