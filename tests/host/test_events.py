import json

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness_host import Media, errors, events
from harness_host.turns import _stream
from harness_protocol import classify_outcome, is_silent, may_become_silent
from programs import ROOT
from puppet import Puppet, emitting, events_of, host_of, of_type

pytestmark = pytest.mark.anyio


def cases(name):
    loaded = json.loads((ROOT / "tests" / "cases" / f"{name}.json").read_text())
    return [pytest.param(case, id=case["name"]) for case in loaded]


async def played(*emitted, result=None):
    async with host_of(Puppet(emitting(*emitted, result=result))) as host:
        return await events_of(host.stream("hi"))


def streamed(seen):
    return "".join(delta.text for delta in of_type(seen, events.TextDelta))


@pytest.mark.parametrize(
    "case",
    [
        case
        for case in cases("outcome")
        if case.values[0]["input"]["turnCompleted"]
        and case.values[0]["input"]["promptError"] is None
    ],
)
def test_outcomes(case):
    given = case["input"]
    outcome = classify_outcome(
        text="".join(given["assistantTexts"]),
        reasoning=given["reasoningText"] or "",
        plan=given["planText"] or "",
    )
    assert outcome == case["expect"]


async def test_a_failed_turn_has_no_outcome():
    seen = await played(events.ReasoningDelta("r", "hm"), result=errors.ModelError(""))
    assert (seen[-1].result.status, seen[-1].result.outcome) == ("failed", None)


@pytest.mark.parametrize("case", cases("silent"))
async def test_silence_is_never_streamed_and_speech_always_is(case):
    text = case["payload"]["text"] or ""
    has_media = len(case["payload"]) > 1
    assert is_silent(text, has_media=has_media) == case["silent"]
    picture = [events.ToolFinished("t", media=(Media(b"x", "image/png"),))] if has_media else []
    deltas = [events.TextDelta("m", character) for character in text]
    seen = await played(*picture, *deltas, events.Message("m", text))
    shown = "" if case["silent"] or has_media or not text.strip() else text
    result = seen[-1].result
    assert (result.silent, result.text, streamed(seen)) == (case["silent"], shown, shown)
    assert len(of_type(seen, events.Message)) == bool(shown)
    assert len(result.media) == has_media


async def test_silence_after_a_long_thought_is_not_streamed():
    pieces = ["<think>", *["and so on "] * 20_000, "</think>", "NO_", "REPLY"]
    seen = await played(*(events.TextDelta("m", piece) for piece in pieces))
    assert (streamed(seen), seen[-1].result.silent) == ("", True)


@pytest.mark.parametrize("start", ["Hello", "No,", "Nobody", "* a", "{}x", "<b>"])
def test_ordinary_text_is_not_held_back(start):
    assert not may_become_silent(f"{start} w")


async def test_only_the_last_answer_is_final():
    seen = await played(
        events.Message("a", "Let me look."),
        events.ToolStarted("t", "exec"),
        events.Message("b", "First answer"),
        events.Message("c", "Second answer"),
        events.Message("d", "By the way", "commentary"),
    )
    phases = {message.item_id: message.phase for message in of_type(seen, events.Message)}
    assert phases == {"a": "commentary", "b": "commentary", "c": "final", "d": "commentary"}
    assert [event.type for event in seen[2:4]] == ["message", "tool_started"]
    assert seen[-1].result.text == "Second answer"


async def test_retried_text_is_discarded():
    seen = await played(
        events.TextDelta("a", "Half"), events.MessageDiscarded("a"), events.TextDelta("b", "Whole")
    )
    assert of_type(seen, events.MessageDiscarded) == [events.MessageDiscarded("a")]
    assert seen[-1].result.text == "Whole"


async def test_a_harness_cannot_end_the_turn_itself():
    seen = await played(events.TurnStarted("fake"))
    assert seen[-1].result.error.kind == "protocol"


ITEMS = st.sampled_from("abc")
TEXTS = st.sampled_from(["", "NO_", "REPLY", "NO_REPLY", "text"])
EVENTS = st.one_of(
    st.builds(events.TextDelta, ITEMS, TEXTS),
    st.builds(events.Message, ITEMS, TEXTS, st.sampled_from(["final", "commentary"])),
    st.builds(events.MessageDiscarded, ITEMS),
    st.builds(events.ToolStarted, ITEMS, st.just("exec"), st.just({})),
    st.builds(events.ToolOutput, ITEMS, TEXTS),
    st.builds(events.ToolFinished, ITEMS, media=st.just(())),
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(EVENTS, max_size=12), st.booleans())
@pytest.mark.slow
def test_any_events_in_any_order_make_a_well_formed_turn(emitted, crashes):
    result = errors.CrashedError("gone") if crashes else None
    seen = anyio.run(lambda: played(*emitted, result=result))
    assert of_type(seen, events.TurnStarted | events.TurnEnded) == [seen[0], seen[-1]]
    messages = of_type(seen, events.Message)
    assert len({message.item_id for message in messages}) == len(messages)
    assert [m.text for m in messages if m.phase == "final"] in ([], [seen[-1].result.text])
    assert not any(is_silent(message.text) for message in messages)
    for item in "abc":
        life = [
            event.type for event in seen if event.type.startswith("tool_") and event.item_id == item
        ]
        if life:
            assert life == ["tool_started", *["tool_output"] * (len(life) - 2), "tool_finished"]


async def test_the_deltas_of_a_reader_that_fell_behind_merge_and_nothing_is_lost():
    words = [f"{n} " for n in range(50_000)]
    seen = await played(*(events.TextDelta("m", word) for word in words))
    assert streamed(seen) == "".join(words)
    assert len(seen) < _stream.MERGE_AFTER_EVENTS + 10


@pytest.mark.parametrize(
    "event",
    [events.ReasoningDelta("r", "x" * 4096), events.Native("chatter")],
    ids=["text", "events"],
)
async def test_a_stream_that_is_never_read_fails_alone(event):
    async def flood(attempt, host):
        while True:
            for _ in range(1000):
                host.emit(event)
            await anyio.lowlevel.checkpoint()

    async with host_of(Puppet(flood), Puppet(id="other")) as host, host.stream("hi") as unread:
        assert (await host.run("hi", model="other/m")).text == "re: hi"
        with pytest.raises(errors.StalledError, match="unread"):
            await unread.wait()
