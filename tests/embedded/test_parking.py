"""What each API is sent when a parked turn goes on."""

import pytest

from embedded.support import (
    ANSWERS,
    APIS,
    COMPLETED,
    PNG,
    blocks,
    canned,
    chunk,
    configured,
    item,
    refusal,
)
from harness_host import tool
from harness_host.testing import ScriptedModel, call, plan, say, together
from harness_protocol import Media, ToolResult
from runtimes.parking import PROMPT, Desk, no_reply, wait_requests, worker
from runtimes.service import look_up, open_host, refund

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("workspace")]

CHAT, RESPONSES, MESSAGES = "openai-completions", "openai-responses", "anthropic-messages"
ORDER = '{"order":"7"}'
REFUND = call("refund", order="7")
USE = {"type": "tool_use", "id": "a", "name": "refund", "input": {"order": "7"}}
THINKING = {"type": "thinking", "thinking": "hm", "signature": "signed"}
SIGNED_CALL = {
    "id": "a",
    "function": {"name": "refund", "arguments": ORDER},
    "extra_content": {"google": {"thought_signature": "signed"}},
}
THOUGHTFUL_CALLS = {
    CHAT: [chunk(reasoning_content="hm"), chunk("stop", tool_calls=[SIGNED_CALL])],
    RESPONSES: [
        item(type="reasoning", id="rs_1", summary=[], encrypted_content="signed"),
        item(type="function_call", call_id="a", name="refund", arguments=ORDER),
        COMPLETED,
    ],
    MESSAGES: blocks(THINKING, USE, stop="tool_use"),
}


async def refund_late(config, *, is_parked=True):
    async with worker(config) as host:
        turn = await host.session(f"parked: {is_parked}").submit(PROMPT)
        [request] = await wait_requests(host, turn)
        if not is_parked:
            await host.answer(request.id, True)
            return await turn.wait()
    async with worker(config) as host:
        await host.answer(request.id, True)
        return await (await host.turn(turn.id)).wait()


@pytest.fixture
def model():
    with ScriptedModel(default=no_reply()) as model:
        yield model


@pytest.mark.parametrize("api", APIS)
async def test_the_request_is_the_one_that_a_turn_sends_which_was_never_parked(api):
    replies = [THOUGHTFUL_CALLS[api], ANSWERS[api]] * 2
    with canned(*replies, api=api, model="claude-sonnet-4-5") as (config, bodies):
        for is_parked in (False, True):
            await refund_late(config, is_parked=is_parked)
    assert "signed" in str(bodies[3])
    key = "input" if api == RESPONSES else "messages"
    assert bodies[3][key] == bodies[1][key]


async def test_reasoning_that_is_bound_to_its_conversation_is_left_out():
    replies = THOUGHTFUL_CALLS[MESSAGES], ANSWERS[MESSAGES]
    with canned(*replies, api=MESSAGES, model="claude-opus-5-5") as (config, bodies):
        await refund_late(config)
    _, reply, results = bodies[1]["messages"]
    assert (reply["content"], results["content"][0]["tool_use_id"]) == ([USE], "a")


async def test_a_provider_that_will_not_go_on_from_a_result_is_sent_a_message():
    demand = refusal("messages.1.content.0.type: Expected `thinking`, but found `tool_use`")
    replies = blocks(USE, stop="tool_use"), demand, ANSWERS[MESSAGES]
    with canned(*replies, api=MESSAGES, model="claude-sonnet-4-5") as (config, bodies):
        assert (await refund_late(config)).text == "ok"
    *same, added = bodies[2]["messages"]
    assert (same, added["role"]) == (bodies[1]["messages"], "user")


async def test_a_request_never_ends_with_a_plan(model):
    model.script(together(REFUND, plan("refund", "tell")), say("Done."))
    await refund_late(configured(model, MESSAGES))
    last = model.requests[-1]
    assert (last.body["messages"][-1]["role"], last.tool_results) == ("user", ["receipt R-7"])


@pytest.mark.parametrize("api", APIS)
async def test_an_image_in_a_late_result_is_shown_once(model, api):
    @tool(needs_approval=True)
    async def scan() -> ToolResult:
        return ToolResult("scanned", (Media(PNG, "image/png"),))

    async with open_host(config := configured(model, api)) as host:
        desk = Desk(host, config, model, "drain")
        desk.options["tools"] = [scan]
        turn, [request] = await desk.park(call("scan"))
        await host.answer(request.id, True)
        await desk.finish(turn, say("Done."))
    assert len(model.requests[-1].images) == 1


@pytest.mark.parametrize("when", ["before", "after"])
async def test_a_compaction_before_or_after_the_pause_spares_the_turns_own_messages(model, when):
    @tool(name="refund", needs_approval=True)
    async def wordy_refund(order: str) -> str:
        return "receipt " + "word " * 500

    @tool(name="look_up")
    async def wordy_look_up(order: str) -> str:
        return "parcel " + "word " * 500

    config = configured(model, agent={"contextTokens": 4000})
    tools = [refund, wordy_look_up] if when == "before" else [wordy_refund, look_up]
    summary = say("They like teal.")
    async with open_host(config) as host:
        model.script(say("Noted"))
        await host.session("s").run("I like teal. " * 600)
        desk = Desk(host, config, model, "drain")
        desk.options["tools"] = tools
        steps = [call("look_up", order="7"), *[summary] * (when == "before"), REFUND]
        turn, [request] = await desk.park(*steps)
        await host.answer(request.id, True)
        result = await desk.finish(turn, *[summary] * (when == "after"), say("Done."))
        model.script(say("Teal."))
        await host.session("s").run("Which colour?")
    assert result.text == "Done."
    for request in model.requests[-2:]:
        assert (request.texts[0].endswith("They like teal."), request.texts[1]) == (True, PROMPT)
        assert [text.split()[0] for text in request.tool_results] == ["parcel", "receipt"]
