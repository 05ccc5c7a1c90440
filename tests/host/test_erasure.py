"""What a reset or a delete cannot erase at once is reported, and erased later."""

import sqlite3
from contextlib import closing

import anyio
import pytest

from durable.support import on_disk
from each_store import ON_EACH_STORE, sqlite_only
from harness_host import _harnesses, events
from harness_host.doctor import examine
from harness_host.store import Store
from harness_host.store._sqlite import _steps
from harness_host.turns import _eraser
from harness_protocol import Binding
from puppet import Hold, Puppet, echo, events_of, of_type
from puppet import host_of as any_host_of

pytestmark = ON_EACH_STORE


def host_of(puppet):
    """A host with no other runtime, whose program the doctor would start."""
    return any_host_of(puppet, config={"plugins": {"allow": ["puppets"]}})


class Stubborn(Puppet):
    """Its first `failures` resets raise. `erased` is set by one that succeeds."""

    def __init__(self, play=echo, *, failures=0):
        super().__init__(play)
        self.failures, self.erased = failures, anyio.Event()

    async def reset(self, session, binding):
        if self.failures:
            self.failures -= 1
            raise OSError("the file is busy")
        await super().reset(session, binding)
        self.erased.set()

    @property
    def erased_threads(self):
        return {binding.thread for _, binding in self.resets if binding}

    @property
    def threads(self):
        return {f"thread of {attempt.id}" for attempt in self.attempts if not attempt.binding}


@pytest.fixture(autouse=True)
def no_retries(monkeypatch):
    monkeypatch.setattr(_eraser, "_FIRST_RETRY_SECONDS", 3600)
    monkeypatch.setattr(_steps, "_LOG_WAIT_SECONDS", 0)


@pytest.fixture
def quick_retries(no_retries, monkeypatch):
    monkeypatch.setattr(_eraser, "_FIRST_RETRY_SECONDS", 0.01)


async def pending(host):
    found = await examine(host)
    return [each.message for each in found if (each.check, each.status) == ("store", "warning")]


@pytest.mark.usefixtures("quick_retries")
@pytest.mark.parametrize("clear", ["reset", "delete"])
async def test_a_failed_erasure_is_a_warning_and_is_tried_again(clear, caplog):
    async with host_of(puppet := Stubborn(failures=3)) as host:
        await host.session("s").run("hi")
        assert await getattr(host.session("s"), clear)()
        assert "not erased yet (puppet failed: OSError('the file is busy'))" in caplog.text
        await puppet.erased.wait()
    assert puppet.erased_threads == puppet.threads


async def test_a_later_host_finishes_the_erasures_of_several_resets(home):
    async with host_of(first := Stubborn(failures=99)) as host:
        for clear in ("reset", "reset", "delete"):
            await host.session("private-key").run("hi")
            await getattr(host.session("private-key"), clear)()
    async with host_of(second := Stubborn()) as host:
        await host.session("private-key").status()
        assert ["has not erased" in message for message in await pending(host)] == [True]
        assert second.resets == []
        await host.sessions()
    assert second.erased_threads == first.threads
    assert b"private-key" not in on_disk(home)
    async with host_of(Puppet()) as host:
        assert await pending(host) == []


async def test_an_erasure_comes_before_the_next_turn_of_its_session():
    async def play(attempt, link):
        erased_before.append(set(puppet.erased_threads))

    erased_before = []
    async with host_of(puppet := Stubborn(play, failures=1)) as host:
        await host.session("s").run("old")
        old = puppet.threads
        await host.session("s").delete()
        await host.session("s").run("new")
    assert erased_before == [set(), old]


async def test_an_erasure_that_keeps_failing_never_touches_the_new_conversation():
    async with host_of(first := Stubborn(failures=2)) as host:
        await host.session("s").run("old")
        await host.session("s").reset()
        (notice,) = of_type(await events_of(host.session("s").stream("new")), events.Notice)
        assert "not erased yet" in notice.message
    async with host_of(second := Stubborn()) as host:
        assert (await host.session("s").run("more")).thread == "resumed"
        (message,) = await pending(host)
        assert "reset or delete the session again" in message
        assert second.resets == []
        await host.session("s").reset()
    assert second.erased_threads == first.threads


@pytest.mark.parametrize("clear", ["reset", "delete"])
async def test_a_turn_of_another_host_is_erased_once_it_ends(clear, home):
    async def play(attempt, link):
        await hold(attempt, link)
        await link.bind(Binding("a later thread"))
        link.emit(events.Message("late", "zyzzyva"))

    hold = Hold()
    async with host_of(running := Stubborn(play)) as host:
        turn = await host.session("s").start("hold")
        await hold.reached.wait()
        async with host_of(clearing := Stubborn()) as other:
            assert await getattr(other.session("s"), clear)()
        assert clearing.resets == running.resets == []
        hold.release.set()
        await turn.wait()
    assert running.erased_threads == {*running.threads, "a later thread"}
    assert (b"zyzzyva" in on_disk(home)) == (clear == "reset")


@pytest.mark.slow
async def test_a_queue_of_resets_does_not_run_out_of_time_but_a_hung_one_does(monkeypatch, caplog):
    class OneByOne(Puppet):
        async def reset(self, session, binding):
            if session == "hung":
                await anyio.sleep_forever()
            async with lock:
                await anyio.sleep(0.02)
                await super().reset(session, binding)

    lock = anyio.Lock()
    monkeypatch.setattr(_harnesses, "HOST_STOP_SECONDS", 0.3)
    async with host_of(puppet := OneByOne()) as host, anyio.create_task_group() as group:
        for key in ("hung", *map(str, range(25))):
            group.start_soon(host.session(key).reset)
    assert len({session for session, _ in puppet.resets}) == 25
    assert "session hung is not erased yet" in caplog.text


@pytest.mark.usefixtures("quick_retries")
@sqlite_only
async def test_text_that_a_reader_keeps_in_the_log_goes_when_the_reader_does(home, caplog):
    async with host_of(Puppet()) as host:
        await host.session("s").run("zyzzyva")
        with closing(sqlite3.connect(home / "state" / "sessions.db")) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT * FROM turns").fetchall()
            assert await host.session("s").delete()
            assert "a reader keeps the log" in caplog.text
            assert len(await pending(host)) == 1
        while (await host._store.leftovers()).deleted:
            await anyio.sleep(0.01)
        assert b"zyzzyva" not in on_disk(home)


@sqlite_only
async def test_a_delete_that_a_crash_cut_short_is_hidden_and_then_finished(home):
    async with host_of(Puppet()) as host:
        await host.session("s").run("zyzzyva")
    store = Store(home / "state")
    await store.hide("s")  # The first transaction of a delete.
    assert (await store.sessions(), await store.search("zyzzyva", session=None, limit=1)) == (
        [],
        [],
    )
    await store.aclose()
    assert b"zyzzyva" in on_disk(home)
    async with host_of(Puppet()) as host:
        assert (await host.session("s").run("afresh")).thread == "new"
    assert b"zyzzyva" not in on_disk(home)
    assert b"afresh" in on_disk(home)


async def test_a_runtime_that_cannot_erase_holds_up_no_turn_on_another():
    class Broken(Puppet):
        async def reset(self, session, binding):
            raise OSError("broken")

    async with any_host_of(Puppet(), Broken(id="unused")) as host:
        await host.session("s").run("one")
        await host.session("s").reset()
        assert of_type(await events_of(host.session("s").stream("two")), events.Notice) == []
