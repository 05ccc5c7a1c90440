import json

from hypothesis import example, given, settings
from hypothesis import strategies as st

from acp_agents.support import begins, changes, says, text, update
from harness_acp import _wire as wire
from harness_acp._translator import Translator
from harness_protocol import Attempt, Route, RuntimePlan, ToolSpec
from harness_protocol import _acp as acp
from harness_protocol.errors import CrashedError

ATTEMPT = Attempt(
    id="a",
    prompt="hi",
    route=Route(provider="p", model="m"),
    plan=RuntimePlan(provider="p", model="m", harness="h", context_tokens=1),
    workspace="/",
    tools=(ToolSpec("echo", "", {}),),
)
STEPS = [
    says("a", messageId="1"),
    says(" "),
    says("API Error: b", messageId="2"),
    update("agent_thought_chunk", content=text("hm")),
    update("plan", entries=[{"content": "x", "status": "odd"}]),
    update("compaction_update", compactionId="1", status="completed"),
    update("tool_call", title=7),
    begins("c", "bash", kind="execute"),
    changes("c", "in_progress", "out", rawInput={"command": "ls"}),
    changes("c", "completed"),
    begins("h", "host_echo"),
    changes("h", "failed"),
    *([name] for name in ("ask", "deny", "serve", "tick")),
]


def play(translator, name, sent=None):
    calls = translator.calls
    if name == "update":
        params = json.dumps({"sessionId": "s", "update": sent}).encode()
        translator.feed(wire.read_update(params, "s"))
    elif name == "ask":
        calls.asked(acp.CallFields("c"))
    elif name == "deny":
        calls.deny(calls.asked(acp.CallFields("h")), "no")
    elif name == "serve":
        calls.served("echo")
    else:
        calls.tick()


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(STEPS), max_size=20),
    st.sampled_from(["end_turn", "cancelled", "refusal", "max_tokens", None]),
    st.lists(st.sampled_from(STEPS), max_size=5),
)
@example(
    [
        ["update", {"sessionUpdate": "tool_call", "toolCallId": "h", "title": "host_echo"}],
        ["serve"],
        STEPS[0],
    ],
    "end_turn",
    [],
)
def test_messages_in_any_order_and_number_end_the_turn_exactly_once(before, reason, after):
    seen = []
    translator = Translator(ATTEMPT, seen.append)
    for step in before:
        play(translator, *step)
    if reason is None:
        result = translator.fail(CrashedError("gone"))
    else:
        result = translator.complete(acp.PromptReply(reason))
    count = len(seen)
    for step in after:
        play(translator, *step)
    translator.complete(acp.PromptReply("end_turn"))
    assert len(seen) == count

    states, deltas = {}, {}
    for event in seen:
        if event.type == "tool_started":
            assert states.setdefault(event.item_id, event) is event
        elif event.type in ("tool_output", "tool_finished"):
            assert states[event.item_id].type != "tool_finished"
            states[event.item_id] = event
        elif event.type == "text_delta":
            deltas[event.item_id] = deltas.get(event.item_id, "") + event.text
        elif event.type == "message":
            assert deltas.pop(event.item_id) == event.text
    if result.status == "completed":
        assert not "".join(deltas.values()).strip()
        if before and before[-1] in STEPS[:3]:
            assert [e.type for e in seen if e.type in ("message", "tool_started")][-1] == "message"
    if any(step[-1] in (STEPS[7][1], STEPS[9][1]) for step in before):
        assert not result.replay_safe


def test_a_mistake_in_a_field_that_we_only_write_costs_nothing():
    file = {"type": "resource", "name": 1, "resource": {"uri": "a:b", "blob": "?", "mimeType": 1}}
    for sent in (
        {"sessionUpdate": "user_message_chunk"},
        {"sessionUpdate": "agent_thought_chunk", "content": file, "messageId": 1},
        {"sessionUpdate": "plan", "entries": [{"content": "a", "priority": 1}]},
        {
            "sessionUpdate": "tool_call",
            "toolCallId": "c",
            "locations": [{"path": "a", "line": "1"}],
        },
        {"sessionUpdate": "config_option_update", "configOptions": [{"id": "a", "name": None}]},
    ):
        params = json.dumps({"sessionId": "s", "update": sent}).encode()
        assert isinstance(wire.read_update(params, "s"), acp.Update)
