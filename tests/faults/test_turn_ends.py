"""Every turn ends exactly once, with its own answer."""

import pytest

from doubles.support import survivors
from faults.support import WATCHFUL, failure, open_host, processes, streamed, text_of
from harness_codex.testing import (
    FakeCodex,
    Gate,
    empty,
    fault,
    notify,
    partial,
    say,
    shell,
    usage,
    wait,
)
from harness_host import Host, events
from puppet import of_type

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("stored", [True, False], ids=["session", "one-off"])
async def test_a_lost_end_finishes_with_the_answer_and_a_notice(version, stored):
    fake = FakeCodex(fault("lost-end"), say("the answer"), version=version)
    async with open_host(fake, WATCHFUL) as host:
        seen = await streamed(host.session("s") if stored else host)
    assert (seen[-1].result.status, seen[-1].result.text) == ("completed", "the answer")
    assert of_type(seen, events.Notice)
    assert len(fake.turns) == 1


async def test_a_healthy_turn_may_be_silent_for_many_probes():
    gate = Gate()
    fake = FakeCodex(wait(gate), say("worth the wait"))
    async with open_host(fake, WATCHFUL) as host:
        turn = await host.session("s").start("hi")
        await fake.received("thread/read", count=4)
        gate.open()
        assert (await turn.wait()).text == "worth the wait"


@pytest.mark.slow
async def test_a_child_that_stops_answering_stalls_and_is_replaced():
    fake = FakeCodex(say("ready"), partial("So far"), fault("hang"), say("back"))
    async with open_host(fake, WATCHFUL) as host:
        session = host.session("s")
        await session.run("first")
        hung = processes(fake)
        error = await failure(session.run("second"))
        assert (error.kind, error.result.text) == ("stalled", "So far")
        assert (await session.run("third")).text == "back"
        assert survivors(hung) == []


async def test_a_retried_message_is_discarded():
    async with open_host(FakeCodex(partial("Half a"), fault("retry"), say("Whole."))) as host:
        seen = await streamed(host)
    assert [notice.kind for notice in of_type(seen, events.Notice)] == ["retry"]
    (discarded,) = of_type(seen, events.MessageDiscarded)
    assert discarded.item_id == of_type(seen, events.TextDelta)[0].item_id
    assert seen[-1].result.text == "Whole."


async def test_an_answer_whose_item_does_not_complete_in_time_is_kept(version):
    item = {"type": "agentMessage", "id": "m", "text": ""}
    begun = notify("item/started", item=item)
    words = notify("item/agentMessage/delta", itemId="m", delta="All of it.")
    async with open_host(FakeCodex(begun, words, empty(), version=version)) as host:
        assert (await host.run("hi")).text == "All of it."


async def test_a_turn_that_arrives_before_its_name_is_delivered_in_order(version):
    steps = [shell("ls", output="a"), say("one two three")]
    async with open_host(FakeCodex(*steps, fault("early-events"), *steps, version=version)) as host:
        usual, early = await streamed(host), await streamed(host)
    assert [event.type for event in early] == [event.type for event in usual]
    assert text_of(early) == early[-1].result.text == "one two three"


async def test_a_tool_that_finishes_after_the_turn_is_finished_once_and_in_that_turn():
    async with open_host(FakeCodex(fault("late-item"), say("one"), say("two"))) as host:
        first, second = await streamed(host.session("s")), await streamed(host.session("s"))
    assert len(of_type(first, events.ToolStarted)) == len(of_type(first, events.ToolFinished)) == 1
    assert not of_type(second, events.ToolFinished)


async def test_a_subagents_turn_neither_ends_the_turn_nor_answers_it(version):
    fake = FakeCodex(partial("My "), fault("subagent"), say("answer."), version=version)
    async with open_host(fake) as host:
        seen = await streamed(host)
    assert text_of(seen) == seen[-1].result.text == "My answer."


async def test_an_interrupt_before_the_turn_has_begun_is_remembered():
    fake = FakeCodex(fault("late-start"), wait(Gate()), say("never"), say("mine"))
    async with open_host(fake) as host:
        turn = await host.session("s").start("first")
        await fake.received("turn/start")
        await turn.interrupt()
        assert (await turn.wait()).status == "interrupted"
        assert (await host.session("s").run("second")).text == "mine"
    assert len(fake.launches) == 1


async def test_the_late_end_of_an_interrupted_turn_does_not_end_the_next(version):
    gate = Gate()
    fake = FakeCodex(fault("late-end"), wait(gate), say("never"), say("mine"), version=version)
    async with open_host(fake, WATCHFUL) as host:
        turn = await host.session("s").start("first")
        await gate.reached()
        await turn.interrupt()
        assert (await turn.wait()).status == "interrupted"
        result = await host.session("s").run("second")
    assert (result.status, result.text) == ("completed", "mine")


async def test_a_steer_that_just_missed_its_turn_runs_once_as_the_next(version):
    gate = Gate()
    gate.open()
    fake = FakeCodex(wait(gate), fault("late-steer"), say("one"), say("two"), version=version)
    async with open_host(fake) as host:
        turn = await host.session("s").start("first")
        await gate.reached()
        late = await host.session("s").run("second", if_busy="steer")
        assert (await turn.wait()).text == "one"
    assert (late.steered, late.text) == (False, "two")
    assert fake.turns[-1].texts == ["first", "one", "second"]


async def test_whatever_is_reported_twice_is_seen_once(version):
    steps = [shell("ls", output="a"), say("done")]
    async with open_host(FakeCodex(*steps, fault("duplicates"), *steps, version=version)) as host:
        once, twice = await streamed(host), await streamed(host)
    assert [event.type for event in twice] == [event.type for event in once]
    assert twice[-1].result.usage == once[-1].result.usage


async def test_usage_is_the_sum_of_this_turns_model_calls(version):
    used, steps = [], [usage(20, 2), shell("ls"), usage(30, 3), say("done")]
    with FakeCodex(default=steps, version=version) as fake:
        for _ in range(2):
            async with Host(fake.config()) as host:
                used += [(await host.session("s").run("hi")).usage for _ in range(2)]
    assert [(turn.input_tokens, turn.output_tokens) for turn in used] == [(50, 5)] * 4


async def test_usage_that_was_never_reported_stays_unknown():
    async with open_host(FakeCodex(say("one"), fault("self-interrupt"))) as host:
        await host.session("s").run("first")
        used = (await failure(host.session("s").run("second"))).result.usage
    assert (used.input_tokens, used.output_tokens) == (None, None)
