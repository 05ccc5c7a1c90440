"""On the real runtimes, odd values in a tool call are stored, and spoil no later turn."""

import json

import pytest
from hypothesis import example, given

from harness_host import Host
from harness_host.testing import ScriptedModel, call, say
from harness_protocol import MAX_NESTING, ToolResult
from odd_values import BROKEN_TEXTS, JSON_ARGUMENTS, nested, on_the_usual_stack, recording, seeded
from runtimes.support import CONFIGS, case

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

# Arguments as a model writes them, which each program's parser may take or refuse.
RAW = [json.dumps(nested(levels)) for levels in (100, 500, MAX_NESTING, MAX_NESTING + 1)] + [
    '{"value":' + "[" * 990 + "]" * 990 + "}",
    '{"value":"a\\u0000b"}',
    '{"\\ud800":"\\udfff"}',
    '{"value":NaN}',
    '{"value":1e999}',
    '{"value":' + "9" * 400 + "}",
    '{"value":' + "9" * 5000 + "}",
]


@pytest.mark.parametrize("api", ["openai-responses", "openai-completions", "anthropic-messages"])
@seeded(15)
@given(make=JSON_ARGUMENTS, text=BROKEN_TEXTS)
@example(make=lambda: nested(MAX_NESTING), text="\0\ud800")
@on_the_usual_stack
async def test_embedded_stores_json_arguments_unchanged(api, make, text):
    ran = []
    with ScriptedModel(call("keep", make()), say("Kept.")) as model:
        keep = recording(ran, lambda: ToolResult(text))
        async with Host(model.config("embedded", api=api), tools=[keep]) as host:
            await (session := host.session("s")).reset()
            await session.run("one")
            await session.run("two")
            entry = (await session.transcript())[1]
    assert json.dumps(entry.call.arguments) == json.dumps(ran[0]) == json.dumps(make())
    assert entry.text == text.encode(errors="replace").decode()


@pytest.mark.parametrize("runtime", [case("embedded"), case("codex")])
async def test_whatever_ran_is_stored_and_can_be_rebuilt(runtime, workspace):
    ran = []
    keep = recording(ran, lambda: ToolResult("\0\ud800"))
    with ScriptedModel() as model:
        async with Host(CONFIGS[runtime](model), workspace=workspace) as host:
            session = host.session("s")
            for raw in RAW:
                model.script(call("keep", raw), say("Kept."))
                assert (await session.run("Keep it", tools=[keep])).text == "Kept."
            await session.run("Without the tool, Codex needs a new thread")
            entries = await session.transcript()
    assert len(ran) >= 3
    assert [entry.call.arguments for entry in entries if entry.status == "completed"] == ran
    assert model.requests[-1].tool_results.count("\0?") == len(ran)
