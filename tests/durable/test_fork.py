"""A fork is a session of its own, made of copies of another's turns."""

import anyio
import pytest

from durable.support import (
    Threads,
    client,
    on_disk,
    parked,
    process,
    refund_tool,
    refunding,
    said_in,
    talk,
    worker,
)
from each_store import ON_EACH_STORE, is_postgres, take_for_dead
from harness_host import DEFER, errors
from harness_host.store._postgres import _forking
from harness_host.store._postgres._writes import Writes
from harness_host.store._sqlite import _copying
from harness_protocol import Branch, Media, run_in_thread
from puppet import Hold, Puppet, echo, host_of

pytestmark = ON_EACH_STORE

HUGE = "é\0 word " * 300_000


async def keys(host):
    return sorted(row.key for row in await host.sessions())


@pytest.fixture
def halfway(monkeypatch, store_url):
    """Holds a fork after its first step of copying entries, as `Hold` does a turn."""
    steps, method = (Writes, "step") if is_postgres() else (_copying.Steps, "write")
    hold, write = Hold(), getattr(steps, method)

    async def held(self, *arguments):
        result = await write(self, *arguments)
        names = [getattr(each, "__name__", None) for each in arguments]
        if "_copy_rows" in names and not hold.reached.is_set():
            hold.reached.set()
            await hold.release.wait()
        return result

    monkeypatch.setattr(steps, method, held)
    return hold


@pytest.mark.parametrize("history", ["harness", "host"])
async def test_a_fork_and_its_source_each_go_their_own_way(history):
    async with host_of(model := Threads(history=history)) as host, client() as other:
        source = host.session("s", channel="mail")
        _, two, _ = await talk(source, "one", "two", "three")
        await other.session("s").fork("early", at=two)
        late = await source.fork("late")
        assert await late.transcript() == await source.transcript()
        for session in (host.session("early"), late, source):
            await session.run(session.key)
        rows = {row.key: (row.turns, row.channel) for row in await host.sessions()}
    assert model.heard[3:] == [
        ["one", "two", "early"],
        ["one", "two", "three", "late"],
        ["one", "two", "three", "s"],
    ]
    assert rows == {"early": (3, "mail"), "late": (4, "mail"), "s": (4, "mail")}
    assert [attempt.branch for attempt in model.attempts] == [None] * 6


async def test_a_fork_has_its_sources_options_and_stored_model_but_not_its_later_ones():
    async with host_of(model := Threads()) as host:
        await (source := host.session("s", instructions="Be brief.")).run("one")
        await source.set_model("puppet/m2")
        fork = await source.fork("f")
        await source.set_model("puppet/m3")
        assert (await fork.run("two")).model == "puppet/m2"
    assert model.attempts[-1].instructions == "Be brief."


async def test_only_the_first_attempt_of_a_fork_is_given_the_branch():
    async with host_of(model := Threads(branch=True)) as host:
        one, _ = await talk(source := host.session("s"), "one", "two")
        child = await source.fork("child", at=one)
        grandchild = await child.fork("grandchild")
        await talk(child, "three", "four")
        await grandchild.run("five")
    first, _, three, four, five = model.attempts
    assert (three.binding, three.branch.session) == (None, "s")
    assert (three.branch.binding.thread, three.branch.binding.data) == (first.id, {"at": "one"})
    assert [entry.text for entry in three.missed] == ["one", "re: one"]
    assert (four.binding.thread, four.branch) == (three.id, None)
    assert five.branch == Branch("s", three.branch.binding)


@pytest.mark.parametrize("doubt", ["deleted", "failed", "elsewhere"])
async def test_there_is_no_branch_from_a_thread_that_may_not_match_the_conversation(doubt):
    async def play(attempt, host):
        await echo(attempt, host)
        return errors.ModelError("no").as_result() if attempt.prompt == "failed" else None

    async with host_of(model := Threads(play, branch=True), Puppet(id="other")) as host:
        await (source := host.session("s")).run("one")
        last = await source.start(doubt, model="other/m" if doubt == "elsewhere" else None)
        async for _ in last.events():
            pass
        fork = await source.fork("f")
        if doubt == "deleted":
            await source.delete()
            await source.run("another conversation")
        await fork.run("two")
    assert (model.attempts[-1].branch, model.heard[-1]) == (None, ["one", doubt, "two"])


@pytest.mark.parametrize("how", ["delete", "prune"])
async def test_deleting_the_source_erases_only_what_the_fork_lacks(how, home):
    picture = Media(b"shared-picture" * 100_000, "image/png")
    async with host_of(model := Threads()) as host:
        (one,) = await talk(source := host.session("s"), f"sharedtext {HUGE}", images=[picture])
        await source.run("latertext")
        fork = await source.fork("f", at=one)
        before = await fork.transcript()
        if how == "delete":
            await source.delete()
        else:
            assert await host.prune((await host.sessions())[0].updated_at) == 1
        assert b"latertext" not in on_disk(home)
        assert await fork.transcript() == before
        assert before[0].media == (picture,)
        assert [hit.session for hit in await host.search("sharedtext")] == ["f", "f"]
        assert (await host.turn(one)).result.text.startswith("re: sharedtext")
        await fork.run("two")
        await fork.delete()
        assert b"sharedtext" not in on_disk(home)
        assert b"shared-picture" not in on_disk(home)
    assert model.threads == {}


async def test_deleting_a_fork_leaves_its_source_and_its_thread_alone():
    async with host_of(model := Threads(branch=True)) as host:
        (one,) = await talk(source := host.session("s"), "one")
        fork = await source.fork("f")
        assert (await (await host.turn(one)).status()).session == "s"
        await fork.delete()
        assert (await source.run("two")).thread == "resumed"
    assert model.heard[-1] == ["one", "two"]


async def test_usage_and_idempotency_keys_stay_with_the_source():
    async with host_of(Threads()) as host:
        await (source := host.session("s")).run("one", idempotency_key="k")
        fork = await source.fork("s2")
        assert await fork.usage() == {}
        await talk(fork, "two", idempotency_key="k")
        await talk(fork, "three")
        used = [await source.usage(), await fork.usage(), await host.usage()]
    assert [each["puppet/m1"].input_tokens for each in used] == [10, 20, 30]


async def test_a_fork_is_made_on_either_side_of_a_compaction_or_a_reset():
    async with host_of(model := Threads(history="host")) as host:
        one, _ = await talk(source := host.session("s"), "one", "two")
        await source.compact()
        await (await source.fork("compacted")).run("a")
        await source.reset()
        await (await source.fork("empty")).run("b")
        await source.run("three")
        await (fresh := await source.fork("fresh")).run("c")
        await (await source.fork("old", at=one)).run("d")
        assert await said_in(fresh, archived=True) == ["three", "c"]
    a, b, _, c, d = model.heard[2:]
    assert ("the gist" in a[0], "one" in a) == (True, False)
    assert (b, c, d) == (["b"], ["three", "c"], ["one", "d"])


async def test_what_a_model_refused_stays_out_of_the_fork():
    good, bad = Media(b"good", "image/png"), Media(b"bad", "image/png")

    def images(attempt):
        return [*(image for entry in attempt.missed for image in entry.media), *attempt.images]

    async def play(attempt, host):
        if bad in images(attempt):
            return errors.ModelError("Could not process image").as_result(replay_safe=True)
        return await echo(attempt, host)

    async with host_of(model := Puppet(play)) as host:
        await (source := host.session("s")).run("one", images=[good])
        with pytest.raises(errors.ModelError):
            await source.run("two", images=[bad])
        await source.run("three", images=[good])
        result = await (await source.fork("f")).run("four")
    assert (len(result.attempts), images(model.attempts[-1])) == (1, [good, good])


async def test_a_fork_takes_no_turn_that_is_running_or_queued():
    async with host_of(Threads(hold := Hold())) as host:
        await (source := host.session("s")).run("one")
        running, queued = await source.start("hold"), await source.start("queued")
        await hold.reached.wait()
        for turn in (running, queued):
            with pytest.raises(errors.InputError, match="has not ended"):
                await source.fork("f", at=turn.id)
        await (fork := await source.fork("f")).run("two")
        hold.release.set()
        await queued.wait()
        assert await said_in(fork) == ["one", "two"]
        assert await said_in(source) == ["one", "hold", "queued"]


async def test_a_parked_turn_stays_with_the_source():
    ran = []
    async with worker(refunding, park=0, tools=[refund_tool(ran)], approve=DEFER) as host:
        await (source := host.session("s")).run("one")
        await parked(host, turn := await source.submit("Refund 7"))
        await (fork := await source.fork("f")).run("two")
        (request,) = await host.requests()
        await host.answer(request.id, True)
        await turn.wait()
        assert (request.session, ran, await said_in(fork)) == ("s", [7], ["one", "two"])


async def test_bad_input_changes_nothing():
    async with host_of(Threads()) as host:
        _, undone = await talk(source := host.session("s"), "one", "two")
        await source.rewind(undone)
        (foreign,) = await talk(host.session("taken"), "three")
        before = (await host.sessions(), await host._store.leftovers())
        for key, at, cause in [
            ("f", "nonsense", "has no turn"),
            ("f", "", "has no turn"),
            ("f", foreign, "has no turn"),
            ("f", undone, "has been undone"),
            ("f", 1, "a turn's id"),
            ("taken", None, "already a session taken"),
            ("s", None, "already a session s"),
            (" ", None, "1 to 1024"),
            (None, None, "a session's key"),
        ]:
            with pytest.raises(errors.InputError, match=cause):
                await source.fork(key, at)
        with pytest.raises(errors.InputError, match="no session nobody"):
            await host.session("nobody").fork("f")
        assert (await host.sessions(), await host._store.leftovers()) == before


async def test_other_sessions_run_during_a_big_fork_which_appears_only_when_whole(halfway):
    async with host_of(Threads()) as host, anyio.create_task_group() as group:
        await (source := host.session("s")).run(HUGE)
        expected = await source.transcript()
        group.start_soon(source.fork, "f")
        await halfway.reached.wait()
        async with client() as other:  # It sweeps up what is left over, as every new host does.
            await talk(other.session("t"), "hi")
        await source.reset()
        assert await keys(host) == ["s", "t"]
        halfway.release.set()
        group.cancel_scope.cancel()  # The fork goes on without its caller.
        with anyio.CancelScope(shield=True):
            await host._background.drain()
            assert await host.session("f").transcript() == expected


@pytest.mark.parametrize("meanwhile", ["was deleted", "already a session"])
async def test_a_fork_that_is_overtaken_fails_and_leaves_nothing(meanwhile, halfway, home):
    async def overtake():
        await halfway.reached.wait()
        await (source.delete() if meanwhile == "was deleted" else host.session("f").run("mine"))
        halfway.release.set()

    async with host_of(Threads()) as host, anyio.create_task_group() as group:
        await (source := host.session("s")).run(f"sourcetext {HUGE}")
        group.start_soon(overtake)
        with pytest.raises(errors.InputError, match=meanwhile):
            await source.fork("f")
        await source.delete()
        assert b"sourcetext" not in on_disk(home)
        assert await said_in(host.session("f")) == ([] if meanwhile == "was deleted" else ["mine"])


async def test_a_fork_that_was_taken_for_abandoned_is_spared_once_it_is_whole(halfway, home):
    async with host_of(Threads()) as host, client() as other:
        await (source := host.session("s")).run("one")
        async with anyio.create_task_group() as group:
            group.start_soon(source.fork, "f")
            await halfway.reached.wait()
            take_for_dead(home, host)
            (abandoned,) = (await other._store.leftovers()).deleted
            halfway.release.set()
        await other._store.wipe(abandoned)
        assert await said_in(host.session("f")) == ["one"]


DIES_HALFWAY = """
import os
from harness_host.store._sqlite import _copying
from harness_host.store._postgres import _forking
_copying.Copier._finish = _forking.Copier._finish = lambda *_: os._exit(3)
async def main():
    async with client() as host:
        await host.session("s").fork("f")
"""


async def test_the_half_of_a_fork_whose_process_died_is_erased(home):
    async with host_of(Threads()) as host:
        await host.session("s").run("sourcetext")
    with process(DIES_HALFWAY) as child:
        assert await run_in_thread(child.wait) == 3
    async with host_of(Threads()) as host:
        assert await keys(host) == ["s"]
        await host.session("s").delete()
    assert b"sourcetext" not in on_disk(home)


async def test_a_fork_of_many_turns_keeps_their_order(monkeypatch):
    monkeypatch.setattr(_copying, "_STEP_ROWS", 3)
    monkeypatch.setattr(_forking, "_STEP_ROWS", 3)
    async with host_of(Threads()) as host:
        await talk(source := host.session("s"), *map(str, range(10)))
        assert await (await source.fork("f")).transcript() == await source.transcript()
