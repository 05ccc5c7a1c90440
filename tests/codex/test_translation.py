"""The state machine behind a turn, fed by hand."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw

from harness_codex._translator import Translator
from harness_protocol import events

COMMAND = {"type": "commandExecution", "id": "c", "command": "/bin/bash -lc ls"}
ANSWER = {"type": "agentMessage", "id": "m", "text": "Done."}


def started(item):
    return "item/started", {"item": item}


def completed(item, **fields):
    return "item/completed", {"item": {**item, **fields}}


def counted(calls):
    def tokens(times):
        return {"inputTokens": 100 * times, "outputTokens": 10 * times}

    return "thread/tokenUsage/updated", {"tokenUsage": {"total": tokens(calls), "last": tokens(1)}}


def error(info, message="no", *, will_retry=False):
    return "error", {"error": {"message": message, "codexErrorInfo": info}, "willRetry": will_retry}


def ended(status="completed"):
    return "turn/completed", {"turn": {"id": "t", "status": status}}


def translate(*messages, access="read-only"):
    seen = []
    translator = Translator(seen.append, access=access)
    for method, params in messages:
        translator.feed(method, Raw(json.dumps(params).encode()))
    return seen, translator.result


MESSAGES = [
    started(COMMAND),
    ("item/commandExecution/outputDelta", {"turnId": "t", "itemId": "c", "delta": "a"}),
    completed(COMMAND, status="completed"),
    started({"type": "webSearch", "id": "w"}),
    completed({"type": "webSearch", "id": "w"}, query="q"),
    started(ANSWER),
    completed(ANSWER),
    completed({"type": "hologram", "id": "h"}),
    ("item/completed", {"item": 7}),
    counted(1),
    error("other", will_retry=True),
    error("usageLimitExceeded", will_retry=True),
    error("unauthorized"),
    *map(ended, ["completed", "failed", "interrupted"]),
]


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(MESSAGES), max_size=24))
def test_a_turn_ends_once_whatever_the_order_of_its_messages(messages):
    seen = []
    translator = Translator(seen.append, access="read-only")
    endings = []
    for method, params in [*messages, ended()]:
        translator.feed(method, Raw(json.dumps(params).encode()))
        if translator.result is not None:
            endings.append((translator.result, len(seen)))

    assert translator.ended
    assert len(set(endings)) == 1
    once = events.ToolStarted | events.ToolFinished | events.Message | events.MessageDiscarded
    assert set(Counter((e.type, e.item_id) for e in seen if isinstance(e, once)).values()) <= {1}
    running = set()
    for event in seen:
        if isinstance(event, events.ToolStarted):
            assert not translator.result.replay_safe
            running.add(event.item_id)
        elif isinstance(event, events.ToolOutput | events.ToolFinished):
            assert event.item_id in running


@pytest.mark.parametrize(
    ("fields", "phase"),
    [
        ({"phase": None}, "final"),
        ({"phase": "final_answer"}, "final"),
        ({"phase": "commentary"}, "commentary"),
        ({"phase": "final_answer", "delivery": "async"}, "commentary"),
    ],
)
def test_only_what_may_be_the_answer_is_final(fields, phase):
    seen, _ = translate(completed(ANSWER, **fields))
    assert seen == [events.Message("m", "Done.", phase)]


def test_reasoning_that_never_streamed_is_reported_whole():
    seen, _ = translate(completed({"type": "reasoning", "id": "r", "summary": ["One", "Two"]}))
    assert seen == [events.ReasoningDelta("r", "One\n\nTwo")]


def test_a_shell_that_the_model_chose_stays_in_sight():
    seen, _ = translate(started({**COMMAND, "command": "/tmp/bin/bash -lc ls"}))
    assert seen[0].title == "/tmp/bin/bash -lc ls"


def test_a_generated_image_is_media():
    image = {"type": "imageGeneration", "id": "i", "status": "completed", "result": "cG5n"}
    seen, _ = translate(completed(image))
    assert [media.data for media in seen[-1].media] == [b"png"]


HOST_TOOL = completed({"type": "dynamicToolCall", "id": "d"})
DROPPED = error("other", "stream disconnected before completion: reset")


@pytest.mark.parametrize(
    ("access", "messages", "safe"),
    [
        ("workspace-write", [counted(1), counted(1), ended()], True),
        ("workspace-write", [counted(1), counted(2), ended()], False),
        ("workspace-write", [counted(1), error("unauthorized"), ended("failed")], False),
        ("workspace-write", [DROPPED, ended("failed")], False),
        ("workspace-write", [counted(1), HOST_TOOL, counted(2), ended()], False),
        ("read-only", [counted(1), HOST_TOOL, counted(2), ended()], True),
        ("read-only", [counted(1), counted(2), ended()], False),
        ("full", [counted(1), HOST_TOOL, counted(2), ended()], True),
    ],
)
def test_a_turn_is_unsafe_to_replay_if_a_command_could_hide_in_it(access, messages, safe):
    assert translate(*messages, access=access)[1].replay_safe is safe


def test_a_script_that_calls_a_tool_after_the_answer_does_not_displace_it():
    seen = []
    translator = Translator(seen.append, access="full")
    for kind, id in (
        ("commandExecution", "exec-1"),
        ("agentMessage", "answer"),
        ("commandExecution", "exec-2"),
    ):
        item = {"type": kind, "id": id, "text": "Done."}
        translator.feed("item/completed", Raw(json.dumps({"item": item}).encode()))
    translator.close()
    assert seen[-1] == events.Message("answer", "Done.", "final")
