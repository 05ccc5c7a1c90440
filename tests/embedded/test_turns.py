"""What a turn does on each of the three APIs."""

from dataclasses import dataclass

import anyio
import pytest

from embedded.support import APIS, PNG, configured, only, run_once, streamed
from harness_host import Host, events, tool
from harness_host.errors import ModelError
from harness_host.testing import (
    Gate,
    ScriptedModel,
    call,
    comment,
    partial,
    plan,
    reroute,
    say,
    think,
    together,
    usage,
    wait,
)
from harness_protocol import Media

pytestmark = pytest.mark.anyio
each_api = pytest.mark.parametrize("api", APIS)


@tool
async def status(order_id: int) -> str:
    """Look up an order."""
    return f"order {order_id} has shipped"


@each_api
async def test_text_and_reasoning_stream(api):
    with ScriptedModel(think("let me see"), say("Héllo\u2028there")) as model:
        seen, result = await run_once(configured(model, api), instructions="Be brief.")
    assert (result.text, result.runtime) == ("Héllo\u2028there", "embedded")
    assert "".join(e.text for e in only(events.TextDelta, seen)) == result.text
    assert "".join(e.text for e in only(events.ReasoningDelta, seen)) == "let me see"
    [request] = model.requests
    assert (request.api, request.prompt) == (api, "Hello")
    assert request.instructions.startswith("Be brief.")


@each_api
async def test_a_tool_result_reaches_the_model_and_usage_is_summed(api):
    steps = [comment("Looking."), usage(100, 10, cached=40), call("status", order_id=7)]
    with ScriptedModel(*steps, usage(200, 20, cached=100), say("Shipped.")) as model:
        seen, result = await run_once(configured(model, api), tools=[status])
    assert model.requests[-1].tool_results == ["order 7 has shipped"]
    messages = [(e.text, e.phase) for e in only(events.Message, seen)]
    assert messages == [("Looking.", "commentary"), ("Shipped.", "final")]
    used = result.usage
    assert (used.input_tokens, used.output_tokens, used.cached_input_tokens) == (300, 30, 140)


@each_api
async def test_host_tools_run_in_parallel_and_answer_in_order(api):
    second_ran = anyio.Event()

    @tool(timeout=5)
    async def first():
        await second_ran.wait()
        return "one"

    @tool
    async def second():
        second_ran.set()
        return "two"

    with ScriptedModel(together(call("first"), call("second")), say("ok")) as model:
        await run_once(configured(model, api), tools=[first, second])
    assert model.requests[-1].tool_results == ["one", "two"]


@each_api
async def test_broken_arguments_go_back_to_the_model(api):
    with ScriptedModel(call("status", "{bad json"), say("Sorry.")) as model:
        seen, result = await run_once(configured(model, api), tools=[status])
    assert result.text == "Sorry."
    assert "must be a JSON object" in model.requests[-1].tool_results[0]
    assert "{bad json" not in str(model.requests[-1].body)
    assert [e.status for e in only(events.ToolFinished, seen)] == ["failed"]


@pytest.mark.parametrize("api", ["openai-responses", "anthropic-messages"])
async def test_signed_reasoning_goes_back_with_its_call(api):
    with ScriptedModel(think("hm"), call("status", order_id=1), say("ok")) as model:
        await run_once(configured(model, api), tools=[status], thinking="low")
    assert "c2NyaXB0ZWQ=" in str(model.requests[-1].body)


@each_api
async def test_the_model_sees_images_of_the_user_and_of_tools(api):
    @tool
    async def chart():
        return [Media(PNG + b"chart", "image/png"), Media(b"%PDF", "application/pdf", "a.pdf")]

    with ScriptedModel(call("chart"), say("ok")) as model:
        config = configured(model, api)
        _, result = await run_once(config, tools=[chart], images=[Media(PNG, "image/png")])
    assert [len(request.images) for request in model.requests] == [1, 2]
    assert "(attached: a.pdf)" in model.requests[-1].tool_results[0]
    assert len(result.media) == 2


@each_api
async def test_a_new_host_replays_the_transcript_once(api):
    with ScriptedModel(call("status", order_id=7), say("Shipped."), say("Yes.")) as model:
        for prompt in ("Where is 7?", "Sure?"):
            async with Host(configured(model, api), tools=[status]) as host:
                await host.session("s").run(prompt)
    assert model.requests[-1].texts == ["Where is 7?", "Shipped.", "Sure?"]
    assert model.requests[-1].tool_results == ["order 7 has shipped"]


@each_api
async def test_a_steer_during_the_answer_is_still_seen(api):
    gate = Gate()
    with ScriptedModel(partial("In Eng"), wait(gate), say("lish"), say("En français")) as model:
        async with Host(configured(model, api)) as host:
            turn = await host.session("s").start("Hello")
            await gate.reached()
            assert await turn.steer("In French, please")
            gate.open()
            assert (await turn.wait()).text == "En français"
            assert not await turn.steer("too late")
    assert model.requests[-1].texts == ["Hello", "In English", "In French, please"]


@each_api
async def test_an_interrupt_ends_a_stream_and_the_session_goes_on(api):
    gate = Gate()
    with ScriptedModel(partial("Once"), wait(gate), say(" upon"), say("Next.")) as model:
        async with Host(configured(model, api)) as host:
            session = host.session("s")
            turn = await session.start("A story")
            await gate.reached()
            await turn.interrupt()
            assert (await turn.wait()).status == "interrupted"
            assert (await session.run("Again")).text == "Next."


@pytest.mark.parametrize(
    ("api", "name", "expected"),
    [
        ("openai-responses", "gpt-5.5", {"reasoning": {"effort": "high", "summary": "auto"}}),
        ("openai-completions", "m1", {"reasoning_effort": "high"}),
        ("anthropic-messages", "claude-opus-4-8", {"output_config": {"effort": "high"}}),
        (
            "anthropic-messages",
            "claude-haiku-4-5-20251001",
            {"thinking": {"type": "enabled", "budget_tokens": 16384}},
        ),
    ],
)
async def test_the_thinking_level_is_sent_in_the_words_of_the_api(api, name, expected):
    with ScriptedModel(say("ok")) as model:
        await run_once(configured(model, api), model=f"local/{name}", thinking="high")
    assert expected.items() <= model.requests[0].body.items()


@each_api
async def test_the_routes_headers_and_params_are_sent(api):
    params = {"temperature": 0.2, "maxTokens": 77, "stream": False, "tools": None}
    with ScriptedModel(say("ok")) as model:
        provider = {"headers": {"x-team": "blue"}, "params": params}
        await run_once(configured(model, api, provider=provider))
    [request] = model.requests
    assert request.headers["x-team"] == "blue"
    assert request.headers["authorization"] == f"Bearer {model.api_key}"
    assert request.body.get("max_tokens", request.body.get("max_output_tokens")) == 77
    assert (request.body["temperature"], request.streams, request.tools) == (0.2, True, {})


@each_api
async def test_structured_output_is_asked_for_and_parsed(api):
    @dataclass
    class Verdict:
        guilty: bool

    with ScriptedModel(say('{"guilty": false}')) as model:
        _, result = await run_once(configured(model, api), output=Verdict)
    assert result.output == Verdict(False)
    body = model.requests[0].body
    assert '"guilty"' in model.requests[0].instructions
    enforced = "format" in (body.get("text") or body.get("output_config") or {})
    assert enforced == (api != "openai-completions")


async def test_a_plan_is_an_event_and_no_tool_call():
    with ScriptedModel(plan("look", "fix", done=1), say("ok")) as model:
        seen, _ = await run_once(configured(model))
    [update] = only(events.PlanUpdated, seen)
    assert [step.text for step in update.steps] == ["look", "fix"]
    assert update.steps[0].status == "completed"
    assert not only(events.ToolStarted, seen)


async def test_a_model_that_never_answers_meets_the_step_limit():
    with (
        ScriptedModel(*[call("status", order_id=1)] * 9) as model,
        pytest.raises(ModelError, match=r"3 steps.*maxSteps"),
    ):
        await run_once(configured(model, limits={"maxSteps": 3}), tools=[status])
    assert len(model.requests) == 3


async def test_a_reroute_is_reported():
    with ScriptedModel(reroute("gpt-5.2"), say("ok")) as model:
        seen, result = await run_once(configured(model))
    assert result.model == "local/gpt-5.2"
    assert [notice.kind for notice in only(events.Notice, seen)] == ["reroute"]


async def test_many_sessions_run_at_once():
    gate, answers = Gate(), {}

    async def chat(host, key):
        answers[key] = (await streamed(host.session(key), key))[1].text

    with ScriptedModel(default=lambda request: [wait(gate), say(request.prompt)]) as model:
        async with Host(configured(model)) as host, anyio.create_task_group() as group:
            for number in range(20):
                group.start_soon(chat, host, f"s{number}")
            await gate.reached(20)
            gate.open()
    assert answers == {f"s{number}": f"s{number}" for number in range(20)}
