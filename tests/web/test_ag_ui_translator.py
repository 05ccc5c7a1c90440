"""Whatever a turn's log holds, and wherever its runs are cut, a front end ends with one chat."""

import json
from itertools import count

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness_host.http._ag_ui._input import AgUiMessage
from harness_host.http._ag_ui._translator import Translator
from harness_protocol import Media, PlanStep, TurnResult, events
from web.ag_ui import FrontEnd, RealFrontEnd, real_client, streamed, user

STARTED = {"type": "RUN_STARTED", "threadId": "t", "runId": "r"}
FINISHED = {**STARTED, "type": "RUN_FINISHED", "outcome": {"type": "success"}}
DELTAS = (events.TextDelta, events.ReasoningDelta, events.ToolOutput)
MOVES = ["text"] * 4 + ["think", "tool", "tool", "end", "rewrite", "discard", "ask", "plan"]


@st.composite
def logs(draw):
    """A turn's log, with the texts and the results that a person should see once it has ended.

    Items overlap, and their ids are used again.
    """
    log, texts, results, thoughts = [events.TurnStarted("turn")], [], [], ""
    drafts, calls, numbers = {}, set(), count()
    moves = draw(st.lists(st.tuples(st.sampled_from(MOVES), st.sampled_from("ab")), max_size=25))
    for move, id in [*moves, ("end", "a"), ("end", "b")]:
        word = f"{next(numbers)}é\n"
        if move == "text":
            drafts[id] = drafts.get(id, "") + word
            log.append(events.TextDelta(id, word))
        elif move == "think":
            thoughts += word
            log.append(events.ReasoningDelta(id, word))
        elif move == "rewrite" or (move == "end" and id in drafts):
            streamed = drafts.pop(id, "")
            texts.append(word if move == "rewrite" else streamed)
            log.append(events.Message(id, texts[-1], "commentary"))
        elif move == "discard" and drafts.pop(id, None):
            log.append(events.MessageDiscarded(id))
        elif move == "tool" and id in calls:
            calls.remove(id)
            results.append(word)
            log += [events.ToolOutput(id, word), events.ToolFinished(id, output=word)]
        elif move == "tool":
            calls.add(id)
            log.append(events.ToolStarted(id, "tool", {"word": word}, title=word))
        elif move == "ask":
            log.append(events.ApprovalRequested(id=f"turn-{word}", tool="tool"))
        elif move == "plan":
            log.append(events.PlanUpdated((PlanStep(word),)))
    log += [events.ToolFinished(id, "unknown") for id in calls]
    log.append(events.TurnEnded(TurnResult(status="completed")))
    return log, sorted(texts), sorted(results + ["(unknown)"] * len(calls)), thoughts


def run_of(history, log, resumed=()):
    """The events of one run, which shows a log up to its last event."""
    translator = Translator(msgspec.convert(history, list[AgUiMessage]), history)
    translator.begin("7e57", resumed)
    sent = [each for event in log for each in translator.feed(event)] + list(translator.close())
    return [STARTED, *json.loads(msgspec.json.encode(sent)), FINISHED]


def check_from_any_cut(front, data):
    log, texts, results, thoughts = data.draw(logs())
    front.messages, resumed = [first := user("hi")], ()
    asks = [at + 1 for at, event in enumerate(log) if isinstance(event, events.ApprovalRequested)]
    for cut in [*asks, len(log)]:
        for _ in range(data.draw(st.integers(0, 2), label="disconnects")):
            sent = run_of(front.history(), log[:cut], resumed)
            front.take(sent[: data.draw(st.integers(1, len(sent)))])
        if cut == len(log):  # An hour after the end, the store drops the deltas, oldest first.
            dropped = data.draw(st.sampled_from([0, 0, len(log) // 2, len(log)]), label="dropped")
            log = [e for at, e in enumerate(log) if at >= dropped or not isinstance(e, DELTAS)]
        front.take(run_of(front.history(), log[:cut], resumed))
        resumed = [log[cut - 1].id] if cut < len(log) else ()
    replies = [m for m in front.messages if m["role"] == "assistant"]
    calls = [call for reply in replies for call in reply.get("toolCalls", ())]
    started = [event.arguments for event in log if isinstance(event, events.ToolStarted)]
    assert front.messages[0] == first
    assert len({message["id"] for message in front.messages}) == len(front.messages)
    assert sorted(reply["content"] for reply in replies if "content" in reply) == texts
    assert [json.loads(call["function"]["arguments"]) for call in calls] == started
    assert sorted(text for _, text in front.chat("tool")) == results
    if not dropped:
        shown = "".join(text for _, text in front.chat("reasoning"))
        assert sorted(shown.split()) == sorted(thoughts.split())


@settings(max_examples=500, deadline=None, derandomize=True)
@given(st.data())
def test_a_chat_is_whole_after_any_interrupts_and_disconnects(data):
    check_from_any_cut(FrontEnd(), data)


@pytest.mark.natives
def test_the_real_client_agrees():
    @settings(max_examples=300, deadline=None, derandomize=True)
    @given(st.data())
    def check(data):
        check_from_any_cut(RealFrontEnd(node), data)

    with real_client() as node:
        check()


@settings(max_examples=200, deadline=None, derandomize=True)
@given(logs())
def test_resumed_runs_repeat_nothing_even_if_the_history_has_other_ids(drawn):
    def content(sent):
        kinds = ("CONTENT", "ARGS", "RESULT")
        return [e for e in sent if e["type"].endswith(kinds) or e["type"] == "ACTIVITY_SNAPSHOT"]

    log, in_runs, resumed, front = drawn[0], [], (), FrontEnd()
    for at, event in enumerate(log):
        if isinstance(event, events.ApprovalRequested | events.TurnEnded):
            in_runs += content(sent := run_of([], log[: at + 1], resumed))
            front.take([each for each in sent if each["type"] != "MESSAGES_SNAPSHOT"])
            resumed = [getattr(event, "id", None)]
    assert in_runs == content(run_of([], log))


def test_an_answer_that_a_parked_turn_takes_back_is_removed():
    front = FrontEnd()
    front.take(run_of([], [events.Message("m", "Done."), events.MessageDiscarded("m")]))
    assert front.messages == []


@pytest.mark.natives
def test_no_event_is_too_big_for_the_real_client():
    huge = "\x01" * (2 << 20)  # In JSON, that is over the client's 10 MiB.
    small, big = Media(b"png", "image/png", "a.png"), Media(bytes(8 << 20), "image/png")
    log = [
        events.ToolStarted("a", "draw"),
        events.ToolFinished("a", output="drawn", media=(small,)),
        events.ToolStarted("b", "draw"),
        events.ToolFinished("b", output=huge, media=(big,)),
        events.TextDelta("m", huge),
        events.TextDelta("wrong", "oops"),
        events.MessageDiscarded("wrong"),
    ]
    sent = run_of([], log)
    assert max(len(json.dumps(event)) for event in sent) < 10 << 20
    assert streamed(sent) == huge + "oops"
    assert "too big to replace" in sent[-2]["value"]["message"]
    with real_client() as node:
        (front := RealFrontEnd(node)).take(sent)
    (_, with_image), (_, cut) = front.chat("tool")
    assert with_image[1]["source"] == {"type": "data", "value": "cG5n", "mimeType": "image/png"}
    assert cut.endswith("(Its media are too big, and are in the turn's log.)")
