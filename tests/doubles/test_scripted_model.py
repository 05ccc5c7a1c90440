"""The scripted model, as the official SDKs see it."""

import json
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import anthropic
import anyio
import openai
import pytest

from harness_codex.testing import fault
from harness_host import testing as t
from harness_protocol import run_in_thread

HI = [{"role": "user", "content": "hi"}]


def gpt(model):
    return openai.OpenAI(base_url=f"{model.url}/v1", api_key="made-up", max_retries=0)


def claude(model):
    return anthropic.Anthropic(base_url=model.url, api_key="made-up", max_retries=0)


def responses(model, stream):
    if stream:
        with gpt(model).responses.stream(model="m", input=HI) as events:
            reply = events.get_final_response()
    else:
        reply = gpt(model).responses.create(model="m", input=HI)
    calls = [(i.name, json.loads(i.arguments)) for i in reply.output if i.type == "function_call"]
    return reply.output_text, calls, (reply.usage.input_tokens, reply.usage.output_tokens)


def completions(model, stream):
    if stream:
        with gpt(model).chat.completions.stream(model="m", messages=HI) as events:
            reply = events.get_final_completion()
    else:
        reply = gpt(model).chat.completions.create(model="m", messages=HI)
    message, usage = reply.choices[0].message, reply.usage
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]
    return message.content or "", calls, (usage.prompt_tokens, usage.completion_tokens)


def messages(model, stream):
    if stream:
        with claude(model).messages.stream(model="m", max_tokens=9, messages=HI) as events:
            reply = events.get_final_message()
    else:
        reply = claude(model).messages.create(model="m", max_tokens=9, messages=HI)
    text = "".join(block.text for block in reply.content if block.type == "text")
    calls = [(block.name, block.input) for block in reply.content if block.type == "tool_use"]
    return text, calls, (reply.usage.input_tokens, reply.usage.output_tokens)


def post(model, path, body, agent="test"):
    request = urllib.request.Request(
        model.url + path, json.dumps(body).encode(), {"user-agent": agent}
    )
    with urllib.request.urlopen(request) as response:
        return response.read().decode()


@pytest.fixture(params=[responses, completions, messages])
def ask(request):
    return request.param


@pytest.mark.parametrize("stream", [True, False])
def test_a_script_is_cut_into_replies(ask, stream):
    both = t.together(t.call("a", x=1), t.call("b", {"y": "é"}))
    steps = [t.think("hm"), t.comment("Looking now."), t.usage(7, 3), both]
    with t.ScriptedModel(*steps, t.partial("All "), t.say("done."), t.empty()) as model:
        assert ask(model, stream) == ("Looking now.", [("a", {"x": 1}), ("b", {"y": "é"})], (7, 3))
        assert ask(model, stream) == ("All done.", [], (100, 10))
        assert ask(model, stream)[:2] == ("", [])
        assert ask(model, stream)[0] == "ok"
    assert [(request.model, request.texts) for request in model.requests] == [("m", ["hi"])] * 4


def test_a_failure_is_an_http_status_with_its_code_and_delay(ask):
    with (
        t.ScriptedModel(t.fail(429, "insufficient_quota", retry_after=2)) as model,
        pytest.raises((openai.RateLimitError, anthropic.RateLimitError)) as caught,
    ):
        ask(model, stream=True)
    assert caught.value.response.headers["retry-after"] == "2"
    assert caught.value.response.json()["error"]["type"] == "insufficient_quota"


def test_a_failure_after_content_comes_in_the_stream():
    with t.ScriptedModel(t.partial("Half"), t.fail(400, "context_length_exceeded")) as model:
        *earlier, last = gpt(model).responses.create(model="m", input="hi", stream=True)
    assert earlier[-1].delta == "Half"
    assert last.response.error.code == "context_length_exceeded"


def test_a_cut_stream_is_a_broken_connection():
    with (
        t.ScriptedModel(t.partial("Half"), t.cut()) as model,
        pytest.raises(openai.APIConnectionError),
    ):
        completions(model, stream=True)


def test_text_streams_in_as_many_deltas_and_as_slowly_as_asked():
    with t.ScriptedModel(t.say("abcdef", deltas=3, pace=0.05)) as model:
        began = time.monotonic()
        events = list(gpt(model).responses.create(model="m", input="hi", stream=True))
    assert time.monotonic() - began >= 0.15
    assert [e.delta for e in events if e.type.endswith("text.delta")] == ["ab", "cd", "ef"]


@pytest.mark.anyio
async def test_a_gate_holds_replies_until_it_opens():
    gate, answers = t.Gate(), []

    async def ask_once():
        answers.append((await run_in_thread(completions, model, True))[0])

    with t.ScriptedModel(default=[t.wait(gate), t.say("through")]) as model:
        async with anyio.create_task_group() as group:
            group.start_soon(ask_once)
            group.start_soon(ask_once)
            await gate.reached(2)
            assert answers == []
            gate.open()
    assert answers == ["through", "through"]


def test_closing_releases_a_reply_that_waits_at_a_gate():
    gate = t.Gate()
    with ThreadPoolExecutor() as pool:
        with t.ScriptedModel(t.wait(gate), t.say("late")) as model:
            reply = pool.submit(completions, model, False)
            gate.wait_reached()
        assert reply.result(timeout=30)[0] == "late"


def test_a_gate_that_nothing_reaches_fails_the_test():
    with pytest.raises(TimeoutError, match="0 of 1"):
        t.Gate().wait_reached(timeout=0)


def test_a_default_function_gives_a_whole_turn():
    with t.ScriptedModel(default=lambda asked: [t.call("a"), t.say(asked.prompt.upper())]) as model:
        create = gpt(model).chat.completions.create
        first = create(model="m", messages=HI).choices[0].message
        result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "42"}
        second = create(model="m", messages=[*HI, first, result]).choices[0].message
    assert second.content == "HI"
    assert model.requests[1].messages == [("user", "hi"), ("call", "a"), ("tool", "42")]


def test_what_a_default_function_raises_reaches_the_test():
    with pytest.raises(ZeroDivisionError), t.ScriptedModel(default=lambda _: 1 / 0) as model:  # noqa: SIM117
        with pytest.raises(openai.BadRequestError):
            completions(model, stream=False)


def test_a_step_of_the_fake_app_server_is_refused():
    with (
        pytest.raises(TypeError, match="cannot play Fault"),
        t.ScriptedModel(fault("crash")) as model,
        pytest.raises(openai.BadRequestError),
    ):
        completions(model, stream=False)


def test_a_websocket_upgrade_is_turned_away_and_takes_no_step():
    with t.ScriptedModel(t.say("mine")) as model:
        upgrade = urllib.request.Request(
            f"{model.url}/v1/responses", None, {"upgrade": "websocket"}
        )
        with pytest.raises(urllib.error.HTTPError, match="426"):
            urllib.request.urlopen(upgrade)
        assert responses(model, stream=True)[0] == "mine"


def test_titles_and_token_counts_take_no_step():
    with t.ScriptedModel(t.say("mine")) as model:
        post(model, "/v1/chat/completions", {"model": "m", "messages": HI}, agent="opencode/1.19.5")
        assert claude(model).messages.count_tokens(model="m", messages=HI).input_tokens == 100
        assert completions(model, stream=False)[0] == "mine"
    assert (len(model.requests), len(model.side_requests)) == (1, 2)


@pytest.mark.parametrize(
    ("step", "tool", "parameter", "arguments"),
    [
        (t.shell("ls"), "exec_command", "cmd", {"cmd": "ls"}),
        (t.shell("ls"), "exec", "command", {"command": "ls"}),
        (t.patch("a", "b"), "write", "path", {"path": "a", "content": "b"}),
        (t.patch("a", "b"), "write", "filePath", {"filePath": "a", "content": "b"}),
        (t.call("find", q=1), "mcp__host__find", "q", {"q": 1}),
        (t.call("find", q=1), "host_find", "q", {"q": 1}),
    ],
)
def test_a_step_uses_the_tool_that_is_on_offer(step, tool, parameter, arguments):
    offered = {"name": tool, "input_schema": {"type": "object", "properties": {parameter: {}}}}
    with t.ScriptedModel(step) as model:
        reply = claude(model).messages.create(model="m", max_tokens=9, messages=HI, tools=[offered])
    assert [(block.name, block.input) for block in reply.content] == [(tool, arguments)]
    assert list(model.requests[0].tools) == [tool]


def test_gemini_is_served_in_its_own_shape():
    body = {
        "systemInstruction": {"role": "user", "parts": [{"text": "Be brief."}]},
        "contents": [{"role": "user", "parts": [{"text": "hi"}]}],
    }
    with t.ScriptedModel(t.say("one two")) as model:
        stream = post(model, "/v1beta/models/flash:streamGenerateContent?alt=sse", body)
    chunks = [json.loads(line[6:])["candidates"][0] for line in stream.splitlines() if line]
    assert "".join(chunk["content"]["parts"][0]["text"] for chunk in chunks) == "one two"
    assert chunks[-1]["finishReason"] == "STOP"
    (request,) = model.requests
    assert (request.model, request.instructions, request.texts) == ("flash", "Be brief.", ["hi"])


def test_what_is_no_step_is_refused_at_once():
    with pytest.raises(TypeError, match=r"'hello' is not a step.*say\(\)"):
        t.ScriptedModel("hello")


@pytest.mark.parametrize("command", ["codex --quiet", ["codex", "--quiet"]])
def test_a_command_is_a_line_or_a_list_as_in_a_config_file(command):
    with t.ScriptedModel() as model:
        assert model.config("codex", command)["harnesses"]["codex"]["command"] == command
