"""The state machine alone, under frames that are reordered, repeated and missing."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from harness_claude._translator import Translator
from harness_claude._wire import ControlDialect
from harness_protocol import events


def streamed(type, **fields):
    return {"type": "stream_event", "event": {"type": type, **fields}}


def whole(type, id, /, **block):
    return {"type": type, "message": {"id": id, "content": [block]}}


USAGE = {"input_tokens": 10, "output_tokens": 2}
RESULT = {"type": "result", "user_message_uuids": ["prompt"], "usage": USAGE}
TURN = [
    {"uuid": f"frame-{n}", **frame}
    for n, frame in enumerate(
        [
            streamed("message_start", message={"id": "m1", "usage": USAGE}),
            streamed("content_block_delta", delta={"thinking": "hm"}),
            whole("assistant", "m1", type="tool_use", id="t", name="Bash", input={"command": "ls"}),
            streamed("message_delta", usage=USAGE),
            whole("user", "", type="tool_result", tool_use_id="t", content="a.txt"),
            {"type": "system", "subtype": "status", "status": "compacting"},
            {"type": "system", "subtype": "compact_boundary"},
            streamed("content_block_delta", delta={"text": "Hal"}),
            {"type": "system", "subtype": "api_retry", "error": "unknown"},
            {"type": "result", "user_message_uuids": ["another"], "is_error": True},
            streamed("message_start", message={"id": "m2"}),
            streamed("content_block_delta", delta={"text": "Done"}),
            whole("assistant", "m2", type="text", text="Done"),
            RESULT,
        ]
    )
]


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(TURN), max_size=40))
def test_a_turn_ends_exactly_once_whatever_arrives(frames):
    seen = []
    translator = Translator(seen.append, "claude")
    translator.prompts.add("prompt")

    def feed(frames):
        for frame in frames:
            message = ControlDialect().parse(json.dumps(frame).encode())
            translator.feed(message.method, message.params)

    feed(frames)
    assert (translator.result is not None) == (TURN[-1] in frames)
    translator.end_unannounced()
    result, count = translator.result, len(seen)
    feed(TURN)
    translator.end_unannounced()
    assert translator.result is result
    assert len(seen) == count

    tools = [e.type for e in seen if isinstance(e, events.ToolStarted | events.ToolFinished)]
    assert tools == ["tool_started", "tool_finished"][: len(tools)]
    phases = [event.phase for event in seen if isinstance(event, events.Compaction)]
    assert phases == ["started", "finished", "started"][: len(phases)]
    assert sum(isinstance(event, events.Message) for event in seen) <= 1
    assert (result.status, result.replay_safe) == ("completed", not tools)
