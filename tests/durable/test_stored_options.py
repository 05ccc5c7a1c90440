"""What the store keeps of a turn's files, variables, key and diff, and for how long."""

import subprocess
from pathlib import Path

import pytest

from durable.support import Threads, client, on_disk, talk, worker
from each_store import ON_EACH_STORE
from harness_host import errors
from harness_host.turns import _transcript
from harness_protocol import Media, ToolCall
from puppet import echo, host_of

pytestmark = ON_EACH_STORE

A, B, C = (Media(name.encode() * 400_000, "application/zip", name) for name in ("a", "bb", "c"))


@pytest.fixture
def earlier(monkeypatch):
    """What `Transcript.earlier_files` gives each turn."""
    found, begin = [], _transcript.Transcript.begin

    async def spy(self, chosen):
        await begin(self, chosen)
        found.append("".join(file.name for file in await self.earlier_files()))

    monkeypatch.setattr(_transcript.Transcript, "begin", spy)
    return found


async def test_earlier_files_follow_the_conversation(earlier):
    async with host_of(Threads(files=True)) as host:
        session = host.session("s")
        await session.run("one", files=[A], images=[Media(b"png", "image/png", "picture")])
        (two,) = await talk(session, "two", files=[B, C])
        await (await session.fork("f")).run("three")
        await session.rewind(two)
        await session.run("four")
        await session.reset()
        await session.run("five")
    assert earlier == ["", "a", "bbca", "a", ""]


async def test_earlier_files_stop_at_the_limit(earlier, monkeypatch):
    monkeypatch.setattr(_transcript, "MAX_MEDIA_BYTES", len(B.data + C.data))
    async with host_of(Threads(files=True)) as host:
        for files in ([A], [B], [C], []):
            await host.session("s").run("look", files=files)
    assert earlier == ["", "a", "bba", "cbb"]


async def test_a_turn_that_was_overtaken_in_line_still_has_its_files(earlier):
    async with client() as host:
        turn = await host.session("s").submit("one", files=[A])
        await host.session("s").run("two")
    async with worker(Threads(files=True)) as host:
        await (await host.turn(turn.id)).wait()
        await host.session("s").run("three")
    assert earlier == ["", "", "a"]


async def test_a_session_with_no_files_does_not_look_for_any(earlier, monkeypatch):
    async with host_of(Threads()) as host:
        monkeypatch.setattr(host._store, "earlier_files", None)
        await talk(host.session("s"), "one", "two", images=[Media(b"png", "image/png")])
    assert earlier == ["", ""]


@pytest.mark.parametrize("end", ["run", "interrupt", "rewind"])
async def test_env_leaves_the_disk_when_its_turn_ends(end, home):
    async with client() as host:
        turn = await host.session("s").submit("one", env={"PLAIN": "value-of-a-tenant"})
        assert b"value-of-a-tenant" in on_disk(home)
        if end == "run":
            async with worker(model := Threads(env=True)):
                await turn.wait()
            assert model.attempts[0].env == {"PLAIN": "value-of-a-tenant"}
        else:
            await (turn.interrupt() if end == "interrupt" else host.session("s").rewind(turn.id))
        assert b"value-of-a-tenant" not in on_disk(home)


async def test_a_submitted_turn_gets_its_key_from_its_worker(home):
    async with client(credentials=lambda _: "key-of-the-client") as host:
        with pytest.raises(errors.InputError, match="cannot take credentials"):
            await host.session("s").submit("one", credentials=lambda _: "key")
        with pytest.raises(errors.InputError, match="cannot take credentials"):
            await host.session("s", credentials=lambda _: "key").submit("one")
        turn = await host.session("s").submit("one")
        model = Threads(credentials=True)
        async with worker(model, credentials=lambda _: "key-of-the-worker"):
            await turn.wait()
        assert [attempt.route.api_key for attempt in model.attempts] == ["key-of-the-worker"]
        assert b"key-of-the" not in on_disk(home)


async def test_a_diff_is_stored_masked_and_is_erased_with_its_session(home, workspace):
    async def play(attempt, host):
        await host.check_tool(ToolCall("1", "write"))
        Path(attempt.workspace, "a.txt").write_text(f"changedtext {attempt.route.api_key}\n")
        await echo(attempt, host)

    subprocess.run(["git", "init", "-q", workspace], check=True)
    options = {"workspace": workspace, "credentials": lambda _: "key-of-a-tenant"}
    async with host_of(Threads(play, credentials=True), **options) as host, client() as other:
        (id,) = await talk(session := host.session("s"), "one")
        assert "+changedtext [redacted]\n" in (await other.turn(id)).result.diff
        assert b"key-of-a-tenant" not in on_disk(home)
        await session.fork("f")
        await session.delete()
        assert b"changedtext" not in on_disk(home)


async def test_a_workers_folders_and_variables_are_a_wider_level(workspace):
    model = Threads(writable=True, env=True)
    own = {"access": "workspace-write", "writable": [workspace], "env": {"CI": "1"}}
    async with worker(model, **own), client() as host:
        for options in ({"access": "read-only"}, {"env": {}}):
            await (await host.session("s").submit("one", **options)).wait()
    assert [(len(each.writable), each.env) for each in model.attempts] == [
        (0, {"CI": "1"}),
        (1, {"CI": "1"}),
    ]
