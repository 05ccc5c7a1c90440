"""A reset or a delete on one machine erases what the others hold of the session."""

import subprocess
import sys
import tempfile

import anyio
import pytest

import programs
import servers
from cli.support import configure
from cli.test_chat import typed
from disk import files_with
from harness_host import Host
from harness_host.testing import ScriptedModel
from harness_host.turns import _eraser
from harness_protocol import Media
from operating.support import on, until, until_erased, until_gone
from puppet import Hold, Puppet, host_of

pytestmark = [pytest.mark.anyio, pytest.mark.cluster]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def watch_often(monkeypatch):
    monkeypatch.setattr(_eraser, "_WATCH_SECONDS", 0.1)


@pytest.fixture
def node(home, postgres_url):
    def make(name, puppet=None, url=postgres_url):
        return host_of(puppet or Puppet(), config=on(url), state_dir=home / name)

    return make


async def test_no_byte_of_a_codex_conversation_stays_on_a_node_that_was_up_or_down(
    home, workspace, postgres_url
):
    def open_node(name):
        return Host(config, state_dir=home / name, workspace=workspace)

    with ScriptedModel() as model:
        config = model.config("codex", programs.codex()) | on(postgres_url)
        async with open_node("down") as down:
            await down.session("s").run("zebra one", files=[Media(b"zebra file", "text/plain")])
        async with open_node("up") as up, open_node("web") as web:
            await up.session("kept").run("giraffe")
            await up.session("s").run("zebra two")
            assert files_with("zebra", home / "up")
            assert await web.session("s").delete()
            await until_gone("zebra", home / "up")
            assert files_with("zebra", home / "down")
            async with open_node("down"):  # It is asked for nothing, as an idle web server is.
                await until_erased(web)
            assert (await up.session("kept").run("more")).thread == "resumed"
    assert files_with("zebra", home) == []


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
@pytest.mark.parametrize("clear", ["reset", "delete", "prune"])
async def test_a_wake_up_alone_brings_an_erasure_to_an_idle_node(node, clear, monkeypatch):
    async with node("a") as a, node("b", puppet := Puppet()) as b:
        await b.session("s").run("hi")
        await until(lambda: len(b._wakeups._alarms.get("erase", ())) == 1)
        monkeypatch.setattr(_eraser, "_WATCH_SECONDS", 3600)
        await anyio.sleep(0.5)  # The last of the short waits runs out.
        await (a.prune(0) if clear == "prune" else getattr(a.session("s"), clear)())
        await until_erased(a)
    ((session, binding),) = puppet.resets
    assert (session, binding.thread) == ("s", f"thread of {puppet.attempts[0].id}")


async def test_polling_brings_it_through_pgbouncer(node, postgres_url):
    with servers.PgBouncer(postgres_url) as pool:
        async with node("a") as a, node("b", puppet := Puppet(), pool.url) as b:
            await b.session("s").run("hi")
            await a.session("s").delete()
            await until_erased(a)
    assert len(puppet.resets) == 1


async def test_a_node_that_is_back_erases_on_every_runtime_before_it_runs_the_session(
    home, postgres_url, node, monkeypatch
):
    async def play(attempt, host):
        erased.append((len(first.resets), len(second.resets)))

    monkeypatch.setattr(_eraser, "_WATCH_SECONDS", 3600)
    erased, first, second = [], Puppet(play), Puppet(play, id="second")
    options = {"config": on(postgres_url), "state_dir": home / "b"}
    async with host_of(first, second, **options) as b:
        await b.session("s").run("hi")
        await b.session("s").run("hi", model="second/m1")
    async with node("a") as a:
        await a.session("s").reset()
    async with host_of(first, second, **options) as b:
        assert (await b.session("s").run("again")).thread == "new"
    assert erased == [(0, 0), (0, 0), (1, 1)]


async def test_erasing_on_one_node_and_a_turn_on_another_do_not_wait_for_each_other(node, caplog):
    class Slow(Puppet):
        async def reset(self, session, binding):
            erasing.set()
            await hold.reached.wait()

    erasing, hold = anyio.Event(), Hold()
    async with node("a", Puppet(hold)) as a, node("b", Slow()) as b:
        await b.session("s").run("hi")
        await a.session("s").reset()
        await erasing.wait()
        turn = await a.session("s").start("hold", if_busy="reject")
        await until_erased(a)
        hold.release.set()
        await turn.wait()
    assert caplog.messages == []


async def test_a_node_erases_only_after_its_own_turn_of_the_session_has_ended(node):
    hold, idle = Hold(), Puppet()
    async with node("a") as a, node("b", busy := Puppet(hold)) as b, node("b", idle):
        await b.session("other").run("hi")
        turn = await b.session("s").start("hold")
        await hold.reached.wait()
        await a.session("s").delete()
        await a.session("other").delete()
        await until(lambda: idle.resets or busy.resets)
        await anyio.sleep(1)  # Several more looks at the store.
        assert [session for session, _ in idle.resets + busy.resets] == ["other"]
        hold.release.set()
        await turn.wait()
        await until_erased(a)
    assert "s" in [session for session, _ in idle.resets + busy.resets]


async def test_a_failing_harness_is_tried_again_by_the_backoff_and_not_at_every_look(
    node, monkeypatch, caplog
):
    class Failing(Puppet):
        async def reset(self, session, binding):
            await super().reset(session, binding)
            if session == "bad":
                raise OSError("the disk is gone")

    monkeypatch.setattr(_eraser, "_FIRST_RETRY_SECONDS", 3600)
    async with node("a") as a, node("b", puppet := Failing()) as b:
        for count, key in enumerate(("bad", "good", "better"), 1):
            await b.session(key).run("hi")
            await a.session(key).delete()
            await until(lambda: len(puppet.resets) >= count)  # noqa: B023
    assert [session for session, _ in puppet.resets] == ["bad", "good", "better"]
    assert ["the disk is gone" in message for message in caplog.messages] == [True]


async def test_the_files_of_a_killed_turn_go_too(node, home, monkeypatch):
    code = """
import os, pathlib, sys
from harness_host._scratch import Scratch
for parent in sys.argv[1:]:
    (Scratch(pathlib.Path(parent)).path / "file").write_text("zebra")
os._exit(0)
"""
    (home / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(home / "tmp"))
    async with node("b") as b:
        await b.session("s").run("hi")
    async with node("a") as a:
        await a.session("s").delete()
        subprocess.run([sys.executable, "-c", code, home / "tmp", home / "b/scratch"], check=True)
        assert len(files_with("zebra", home)) == 2
        async with node("b"):
            await until_erased(a)
    assert files_with("zebra", home) == []


async def test_typed_lines_outlast_a_reset_elsewhere_but_not_a_delete(
    fake_codex, home, postgres_url, node, monkeypatch
):
    monkeypatch.setenv("HARNESS_HOST_CONFIG", configure(fake_codex.config() | on(postgres_url)))
    monkeypatch.setenv("HARNESS_HOST_HOME", str(home / "b"))
    typed("kept", "apple")
    typed("gone", " zebra café")
    history = home / "b/chat-history"
    async with node("a") as a, Host():
        await a.session("gone").reset()
        await until_erased(a)
        assert history.read_text().split() == ["apple", "zebra", "café"]
        await a.session("gone").delete()
        await until_erased(a)
    assert history.read_text().split() == ["apple"]
    assert len(list((home / "b/chat-notes").iterdir())) == 1


async def test_on_sqlite_an_idle_host_neither_polls_nor_listens(home):
    async with host_of(Puppet()) as host:
        await anyio.sleep(0.3)
        assert not host._wakeups._is_listening
    assert not (home / "state").exists()
