import pytest

from acp_agents.support import (
    PICTURE,
    RESUMES,
    Scripted,
    begins,
    changes,
    fails,
    only,
    says,
    stops,
    text,
    update,
    watch,
)
from harness_host import errors, events
from harness_protocol import PlanStep, TokenUsage

pytestmark = pytest.mark.anyio


async def test_a_turn_streams_reasoning_plan_tools_and_the_answer(home):
    entries = [{"content": "look", "priority": "high", "status": "in_progress"}]
    counts = {"inputTokens": 70, "outputTokens": 15, "thoughtTokens": 5, "cachedReadTokens": 30}
    steps = [
        update("agent_thought_chunk", content=text("hm")),
        *[update("plan", entries=entries)] * 2,
        says("Looking."),
        begins("c", "bash", kind="execute", rawInput={"cwd": "/"}),
        changes("c", "in_progress", "a", title="ls", rawInput={"command": "ls"}),
        changes("c", "in_progress", "ab"),
        *[changes("c", "completed", rawOutput={"metadata": {"exit": 3}})] * 2,
        says("Hel"),
        says("lo"),
        stops(usage={**counts, "totalTokens": 120}),
    ]
    async with Scripted(home, steps).host() as host:
        seen = await watch(host)
    assert [event.text for event in only(seen, "reasoning_delta")] == ["hm"]
    assert only(seen, "plan_updated") == [events.PlanUpdated((PlanStep("look", "in_progress"),))]
    assert only(seen, "tool_started") == [events.ToolStarted("c", "exec", {"command": "ls"}, "ls")]
    assert "".join(event.text for event in only(seen, "tool_output")) == "ab"
    assert only(seen, "tool_finished") == [events.ToolFinished("c", "failed", "ab", 3, name="exec")]
    said = [(event.text, event.phase) for event in only(seen, "message")]
    assert said == [("Looking.", "commentary"), ("Hello", "final")]
    result = seen[-1].result
    assert (result.text, result.runtime, result.runtime_version) == ("Hello", "mine", "1.2.3")
    assert (result.usage, result.replay_safe) == (TokenUsage(100, 20, 30, 5, 120), False)


def spends(amount, currency="USD"):
    return update("usage_update", used=1, size=2, cost={"amount": amount, "currency": currency})


async def test_a_turn_costs_the_rise_in_the_cost_of_its_session(home):
    totals = [spends(0.25), spends(0.5)], [spends(2)], [spends(2.25)]
    agent = Scripted(home, *([*steps, says("ok")] for steps in totals), can=RESUMES)
    async with agent.host() as host:
        results = [await host.session("s").run("hi") for _ in range(2)]
    async with agent.host() as host:
        results.append(await host.session("s").run("hi"))
    assert [result.usage.cost_usd for result in results] == [0.5, 1.5, 0.25]


async def test_a_new_child_gives_no_cost_after_a_turn_that_did_not_complete(home):
    turns = [spends(1), fails(-32603)], [spends(3), says("ok")], [spends(7), says("ok")]
    agent = Scripted(home, *turns, can=RESUMES)
    async with agent.host() as host:
        failed = (await watch(host.session("s")))[-1].result
    async with agent.host() as host:
        results = [failed, *[await host.session("s").run("hi") for _ in range(2)]]
    assert [result.usage.cost_usd for result in results] == [1, None, 4]


async def test_a_cost_that_is_no_sum_in_dollars_is_left_out(home):
    steps = [spends(1, "EUR"), spends("1"), spends(-1), spends(None), says("ok")]
    async with Scripted(home, steps).host() as host:
        seen = await watch(host)
    assert (seen[-1].result.usage, only(seen, "native")) == (TokenUsage(), [])


async def test_a_call_that_is_only_ever_announced_does_not_cost_the_answer(home):
    async with Scripted(home, [begins("c", "ls", kind="execute"), says("done")]).host() as host:
        seen = await watch(host)
    assert [event.status for event in only(seen, "tool_finished")] == ["unknown"]
    assert (seen[-1].result.text, seen[-1].result.outcome) == ("done", None)


async def test_a_malformed_update_or_request_is_shown_and_the_turn_goes_on(home):
    steps = [
        ["noise", '{"jsonrpc": "2.0", "method": "session/update", "params": {"x": 1}}'],
        ["request", "session/request_permission", {"toolCall": {"toolCallId": "1"}}],
        says("done"),
    ]
    async with Scripted(home, steps).host() as host:
        seen = await watch(host)
    assert [event.params for event in only(seen, "native")] == [{"x": 1}]
    assert ["`options`" in event.message for event in only(seen, "notice")] == [True]
    assert seen[-1].result.text == "done"


async def test_what_we_do_not_know_is_shown_and_the_turn_goes_on(home):
    steps = [
        ["noise", "Welcome!"],
        update("weather", sky="blue"),
        update("usage_update", used=1, size=2),
        ["request", "x/unheard_of", {}],
        [*says("a subagent's words"), "another-session"],
        says("mine \ud83d"),
    ]
    agent = Scripted(home, steps)
    async with agent.host() as host:
        seen = await watch(host)
    assert [event.params["update"]["sky"] for event in only(seen, "native")] == ["blue"]
    notices = " ".join(event.message for event in only(seen, "notice"))
    assert "x/unheard_of" in notices
    assert "Welcome!" in notices
    assert [m["error"]["code"] for m in agent.heard("host") if "error" in m] == [-32601]
    assert seen[-1].result.text == "mine ?"
    assert seen[-1].result.usage == TokenUsage()


async def test_a_compaction_is_reported_with_its_summary(home):
    steps = [
        update("compaction_update", compactionId="1", status="in_progress"),
        update("compaction_summary_chunk", compactionId="1", content=text("so far")),
        update("compaction_update", compactionId="1", status="completed"),
        says("ok"),
    ]
    agent = Scripted(home, steps)
    async with agent.host(instructions="Be brief.") as host:
        seen = await watch(host.session("s"))
        await host.session("s").run("again")
    phases = [(event.phase, event.summary) for event in only(seen, "compaction")]
    assert phases == [("started", ""), ("finished", "so far")]
    assert "Be brief." in agent.prompts[1]


@pytest.mark.parametrize("serial", [False, True])
async def test_a_chunk_after_the_reply_never_lands_in_the_next_turn(home, serial, monkeypatch):
    if not serial:  # A busy machine can stretch the agent's sleep past the usual quiet.
        monkeypatch.setattr("harness_acp._attempt.BETWEEN_TURNS_SECONDS", 1.5)
    late = [says("one"), stops(), ["sleep", 0.6 if serial else 0.1], says(" LATE")]
    async with Scripted(home, late, [["sleep", 0.2], says("two")], serial=serial).host() as host:
        assert (await host.session("s").run("1")).text.startswith("one")
        assert (await host.session("s").run("2")).text == "two"


async def test_each_way_to_end_has_its_own_result(home):
    ends = [
        (stops("refusal"), "model"),
        (stops("error"), "model"),
        (stops("cancelled"), "aborted"),
        (fails(-32000), "auth"),
        (fails(429, "the API key is fine"), "rate_limit"),
        (fails(-32603, statusCode=503), "overloaded"),
        (fails(-32603, "You exceeded your current quota"), "usage_limit"),
        (fails(-32603, "Incorrect API key provided"), "auth"),
        (fails(-32603, "API Error: 429 You exceeded your current quota"), "usage_limit"),
        (fails(-32603, "API Error: 500 image input is not supported"), "model"),
        (fails(-32603), "model"),
        (["reply", {"result": {}}], "protocol"),
    ]
    turns = [[step] for step, _ in ends]
    async with Scripted(
        home, *turns, [says("Once"), stops("max_tokens")], [stops()]
    ).host() as host:
        assert [(await watch(host))[-1].result.error.kind for _ in ends] == [k for _, k in ends]
        seen = await watch(host)
        assert (await host.run("hi")).outcome == "empty"
    assert seen[-1].result.text == "Once"
    assert "cut short" in only(seen, "notice")[0].message


async def test_a_failure_that_is_told_in_a_message_is_no_answer(home):
    failing = update(
        "session_info_update", _meta={"codex": {"threadStatus": {"type": "systemError"}}}
    )
    turns = [
        [failing, says("last status: 429")],
        [says("API Error: 529"), fails(-32603, "Internal error: API Error: 529")],
        [says("Please log in"), fails(-32000)],
        [says("API Error means that it failed.")],
    ]
    async with Scripted(home, *turns).host() as host:
        seen = [await watch(host.session("s")) for _ in turns]
    assert [(s[-1].result.text, s[-1].result.error and s[-1].result.error.kind) for s in seen] == [
        ("", "rate_limit"),
        ("", "overloaded"),
        ("", "auth"),
        ("API Error means that it failed.", None),
    ]
    assert [len(only(events, "text_delta")) for events in seen] == [0, 0, 1, 1]


async def test_a_rate_limit_falls_back_unless_a_tool_may_have_run(home):
    ran = [begins("c", "ls", kind="execute"), fails(429)]
    agent = Scripted(home, [fails(429)], [says("spare")], ran, models=True)
    model = {"primary": "acme/m1", "fallbacks": ["acme/m2"]}
    async with agent.host(config={"agents": {"defaults": {"model": model}}}) as host:
        result = await host.session("s").run("hi")
        assert (result.text, result.model) == ("spare", "acme/m2")
        with pytest.raises(errors.RateLimitError) as caught:
            await host.session("s").run("again")
    assert not caught.value.result.replay_safe
    first, second, _ = agent.params("session/prompt")
    assert first["sessionId"] != second["sessionId"], "the next model must see the message once"


async def test_a_prompt_is_never_taken_for_a_command(home):
    agent = Scripted(home)
    async with agent.host() as host:
        for prompt in ("plain", " /clear", "$about"):
            await host.run(prompt)
    heading = "The user's new message:\n"
    assert agent.prompts == ["plain", f"{heading} /clear", f"{heading}$about"]


async def test_images_go_only_to_an_agent_that_takes_them(home):
    agent = Scripted(home, can={"promptCapabilities": {"image": True}})
    async with agent.host() as host:
        await host.run("see", images=[PICTURE])
    block = {"type": "image", "data": PICTURE.base64, "mimeType": "image/png"}
    assert agent.params("session/prompt")[0]["prompt"][1] == block
    agent = Scripted(home)
    async with agent.host() as host:
        with pytest.raises(errors.SelectionError, match="no images"):
            await host.run("see", images=[PICTURE])
    assert agent.prompts == []
