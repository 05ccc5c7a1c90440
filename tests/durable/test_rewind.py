"""A rewind takes turns out of the conversation, wherever they are in their lives."""

import anyio
import pytest

from durable.support import (
    Threads,
    client,
    on_disk,
    parked,
    refund_tool,
    refunding,
    said_in,
    talk,
    worker,
)
from each_store import ON_EACH_STORE
from harness_host import DEFER, errors
from harness_host.turns._mailbox import Mailbox
from harness_protocol import Media
from puppet import Hold, Puppet, echo, host_of

pytestmark = ON_EACH_STORE


@pytest.fixture
def no_mail(monkeypatch):
    """No host hears of an interrupt, and no rewind waits for that."""
    monkeypatch.setattr(Mailbox, "watch", lambda self: None)
    monkeypatch.setattr("harness_host.turns._branching.HOST_STOP_SECONDS", 0)


@pytest.mark.parametrize("history", ["harness", "host"])
async def test_undone_turns_reach_no_model_but_keep_their_usage_and_their_text(history):
    async with host_of(model := Threads(history=history)) as host, client() as other:
        _, two, _ = await talk(session := host.session("s"), "one", "two", "three")
        assert await other.session("s").rewind(two) == 2
        assert (await session.status()).turns == 1
        await talk(session, "four", "five")
        assert await said_in(session) == ["one", "four", "five"]
        whole = [e for e in await session.transcript(archived=True) if e.role == "user"]
        assert [entry.archived for entry in whole] == [False, True, True, False, False]
        assert {hit.archived for hit in await host.search("three")} == {True}
        assert (await host.usage())["puppet/m1"].input_tokens == 50
        assert (await host.turn(two)).result.text == "re: two"
    assert model.heard[3:] == [["one", "four"], ["one", "four", "five"]]


async def test_rewinding_the_first_turn_leaves_an_empty_conversation():
    async with host_of(model := Threads(branch=True)) as host:
        one, two = await talk(session := host.session("s"), "one", "two")
        assert [await session.rewind(two), await session.rewind(one)] == [1, 1]
        (row,) = await host.sessions()
        assert (row.turns, row.model, row.runtime) == (0, None, None)
        assert (await session.run("three")).thread == "new"
    assert (model.heard[-1], model.attempts[-1].branch) == (["three"], None)


async def test_the_first_attempt_after_a_rewind_is_given_the_last_kept_binding():
    async def play(attempt, host):
        if attempt.prompt == "three" and attempt.route.model == "m1":
            return errors.RateLimitError("busy").as_result(replay_safe=True)
        return await echo(attempt, host)

    chain = {"model": {"primary": "puppet/m1", "fallbacks": ["puppet/m2"]}}
    async with host_of(model := Threads(play, branch=True), defaults=chain) as host:
        _, two = await talk(session := host.session("s"), "one", "two")
        await session.rewind(two)
        await session.run("three")
    first, second = model.attempts[2:]
    assert (first.binding, first.branch.session) == (None, "s")
    assert first.branch.binding.data == {"at": "one"}
    assert (second.binding, second.branch) == (None, None)


async def test_no_runtime_resumes_a_thread_that_has_an_undone_turn():
    first, second = Threads(), Threads()
    second.id = "second"
    async with host_of(first, second) as host:
        _, two = await talk(session := host.session("s"), "one", "two")
        await session.run("three", model="second/m")
        await session.rewind(two)
        await session.run("four")
        await session.run("five", model="second/m")
    assert second.heard[-1] == ["one", "four", "five"]


@pytest.mark.parametrize("clear", ["reset", "delete"])
async def test_the_threads_that_rewinds_left_behind_are_erased_in_the_end(clear, home):
    async with host_of(model := Threads()) as host:
        await (session := host.session("s")).run("one")
        for _ in range(3):
            await session.rewind(*await talk(session, "undonetext"))
        assert len(model.threads) == 3
    async with host_of(model) as host:
        await getattr(host.session("s"), clear)()
        assert model.threads == {}
        assert (b"undonetext" in on_disk(home)) == (clear == "reset")


async def test_undoing_a_compaction_brings_back_what_it_replaced():
    async with host_of(model := Threads(history="host")) as host:
        await talk(session := host.session("s"), "one", "two")
        await session.compact()
        compaction = (await session.transcript())[-1].turn_id
        await session.rewind(*await talk(session, "three"))
        await session.run("four")
        assert await session.rewind(compaction) == 2
        await session.run("five")
    assert ("the gist" in model.heard[-2][0], model.heard[-2][1:]) == (True, ["four"])
    assert model.heard[-1] == ["one", "two", "five"]


async def test_an_omission_goes_with_the_turn_that_it_was_for():
    good, bad = Media(b"good", "image/png"), Media(b"bad", "image/png")

    async def play(attempt, host):
        if bad in attempt.images:
            return errors.ModelError("Could not process image").as_result(replay_safe=True)
        return await echo(attempt, host)

    async with host_of(model := Puppet(play)) as host:
        await (session := host.session("s")).run("one", images=[good])
        with pytest.raises(errors.ModelError):
            await (refused := await session.start("two", images=[bad])).wait()
        assert (await host._store.session_state("s")).omissions
        await session.rewind(refused.id)
        assert not (await host._store.session_state("s")).omissions
        await session.run("three")
    assert [entry.media for entry in model.attempts[-1].missed] == [(good,), ()]


@pytest.mark.parametrize("is_elsewhere", [False, True])
async def test_running_and_queued_turns_are_interrupted_and_undone(is_elsewhere):
    async with host_of(model := Threads(hold := Hold())) as host, client() as other:
        _, two = await talk(session := host.session("s"), "one", "two")
        turns = [await session.start("hold"), await session.start("a"), await session.submit("b")]
        await hold.reached.wait()
        assert await (other if is_elsewhere else host).session("s").rewind(two) == 4
        assert [await (await other.turn(turn.id)).state() for turn in turns] == ["ended"] * 3
        assert [(await turn.wait()).status for turn in turns] == ["interrupted"] * 3
        await session.run("three")
        assert (await said_in(session), (await session.status()).turns) == (["one", "three"], 2)
    assert model.heard[3:] == [["one", "three"]]


async def test_undoing_a_queued_turn_leaves_the_running_one_and_its_thread():
    async with host_of(model := Threads(hold := Hold())) as host:
        running = await (session := host.session("s")).start("hold")
        assert await session.rewind((await session.start("queued")).id) == 1
        hold.release.set()
        assert (await running.wait()).status == "completed"
        assert (await session.run("two")).thread == "resumed"
    assert model.heard[-1] == ["hold", "two"]


async def test_a_stream_can_be_undone_as_soon_as_it_has_an_id():
    async with host_of(Threads(Hold())) as host, host.session("s").stream("hold") as turn:
        assert await host.session("s").rewind(turn.id) == 1
        assert (await turn.wait()).status == "interrupted"


async def test_a_parked_turn_is_undone_with_its_request():
    ran = []
    async with worker(refunding, park=0, tools=[refund_tool(ran)], approve=DEFER) as host:
        await parked(host, turn := await (session := host.session("s")).submit("Refund 7"))
        (request,) = await host.requests()
        assert await session.rewind(turn.id) == 1
        assert (await host.requests(), await host.answer(request.id, True)) == ([], False)
        assert (await turn.wait()).status == "interrupted"
        assert (await session.run("next")).thread == "new"
    assert ran == []


@pytest.mark.usefixtures("no_mail")
async def test_turns_that_do_not_hear_of_the_rewind_stay_out_of_the_conversation():
    async with host_of(model := Threads(hold := Hold())) as host, client() as other:
        await (session := host.session("s")).run("one")
        running, queued = await session.start("hold"), await session.start("queued")
        await hold.reached.wait()
        assert await other.session("s").rewind(running.id) == 2
        hold.release.set()
        assert [(await t.wait()).status for t in (running, queued)] == ["completed", "interrupted"]
        await session.run("two")
        assert await said_in(session) == ["one", "two"]
        await session.delete()
    assert (model.heard[2:], model.threads) == ([["one", "two"]], {})


async def test_a_turn_can_undo_itself():
    async def play(attempt, link):
        await session.rewind((await session.transcript())[-1].turn_id)
        await anyio.sleep_forever()

    async with host_of(Threads(play)) as host:
        session = host.session("s")
        assert (await session.run("one")).status == "interrupted"
        assert await session.transcript() == []


async def test_a_message_that_joined_another_turn_is_undone_only_with_that():
    async with host_of(Puppet(hold := Hold())) as host:
        running = await (session := host.session("s")).start("hold")
        await hold.reached.wait()
        joined = await session.submit("and this", if_busy="steer")
        with pytest.raises(errors.InputError, match="joined the turn before it"):
            await session.rewind(joined.id)
        assert (await session.rewind(running.id), await session.transcript()) == (1, [])


async def test_bad_input_changes_nothing_and_stops_no_turn():
    async with host_of(Threads(hold := Hold())) as host:
        (archived,) = await talk(session := host.session("s"), "old")
        await session.reset()
        _, undone = await talk(session, "one", "two")
        await session.rewind(undone)
        (foreign,) = await talk(await session.fork("f"), "three")
        running = await session.start("hold")
        for id, cause in [
            ("nonsense", "has no turn"),
            (foreign, "has no turn"),
            (undone, "has been undone"),
            (archived, "was reset"),
            (None, "a turn's id"),
        ]:
            with pytest.raises(errors.InputError, match=cause):
                await session.rewind(id)
        hold.release.set()
        assert (await running.wait()).status == "completed"
        assert await said_in(session) == ["one", "hold"]


async def test_a_forks_copy_of_a_turn_is_undone_apart_from_the_original():
    async with host_of(Threads()) as host:
        one, two = await talk(source := host.session("s"), "one", "two")
        fork = await source.fork("f")
        await fork.rewind(two)
        assert (await said_in(source), await said_in(fork)) == (["one", "two"], ["one"])
        await source.rewind(one)
        assert (await said_in(source), await said_in(fork)) == ([], ["one"])
