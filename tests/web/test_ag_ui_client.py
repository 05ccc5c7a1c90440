"""The real `@ag-ui/client` on the real programs."""

import json
from contextlib import asynccontextmanager

import anyio
import pytest

from durable.support import parked, refund_tool
from harness_host import DEFER, Host, tool
from harness_host.testing import (
    ScriptedModel,
    call,
    comment,
    cut,
    partial,
    plan,
    question,
    say,
    shell,
    think,
    together,
)
from runtimes.support import CONFIGS
from web.ag_ui import RealFrontEnd, cancelled, outcome, real_client, resolved, turn_id
from web.support import ON_ASYNCIO, serving

pytestmark = [*ON_ASYNCIO, pytest.mark.natives]


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model


@pytest.fixture
def chat(model, workspace):
    """Opens a front end, whose server runs no turns: another host does."""

    @asynccontextmanager
    async def open(runtime="codex", park=60, **options):
        config = CONFIGS[runtime](model)
        config["agents"]["defaults"]["parkSeconds"] = park
        options = {"workspace": workspace, "approve": DEFER, "ask": DEFER, **options}
        async with Host(config, **options) as worker, anyio.create_task_group() as tasks:
            tasks.start_soon(worker.work)
            async with Host(config) as host, serving(host) as client:
                with real_client() as node:
                    yield RealFrontEnd(node, client)
            await worker.aclose()

    return open


async def test_a_turn_with_an_approval_and_then_a_second_turn(chat, model, workspace):
    model.script(
        think("It needs a file."),
        plan("write", "report"),
        comment("Writing.", deltas=3),
        shell("echo made | tee new.txt", approval="May I?"),
        plan("write", "report", done=2),
        say("It is there.", deltas=3),
        say("You asked for a file."),
    )
    async with chat() as front:
        assert outcome(await front.say("Make a file")) == "interrupt"
        (interrupt,) = front.pending
        assert interrupt["toolCallId"] == front.messages[-1]["toolCalls"][0]["id"]
        assert "tee new.txt" in interrupt["message"]
        assert not (workspace / "new.txt").exists()
        resumed = await front.run(resume=[resolved(interrupt, approved=True)])
        assert outcome(await front.say("What did I ask?")) == outcome(resumed) == "success"
    assert (workspace / "new.txt").read_text() == "made\n"
    steps = [{"text": text, "status": "completed"} for text in ("write", "report")]
    assert front.chat("activity") == [("activity", {"steps": steps, "text": ""})]
    assert front.chat("user", "reasoning", "assistant") == [
        ("user", "Make a file"),
        ("reasoning", "It needs a file."),
        ("assistant", "Writing."),
        ("assistant", "exec"),
        ("assistant", "It is there."),
        ("user", "What did I ask?"),
        ("assistant", "You asked for a file."),
    ]
    (result,) = (message for message in front.messages if message["role"] == "tool")
    assert result["metadata"] == {"status": "completed", "exitCode": 0}
    assert model.requests[-1].texts.count("Make a file") == 1


async def test_a_denial_a_question_and_a_change_of_mind(chat, model, workspace):
    model.script(
        shell("touch new.txt", approval="May I?"),
        question("Which colour?", "Red", "Blue"),
        shell("touch new.txt", approval="Now?"),
        say("Fine."),
    )
    async with chat() as front:
        await front.say("Make a file")
        await front.run(resume=[resolved(front.pending[0], approved=False)])
        await front.run(resume=[resolved(front.pending[0], answers={"q": "Blue"})])
        assert json.loads(model.requests[-1].tool_results[-1])["answers"]["q"]["answers"] == [
            "Blue"
        ]
        assert outcome(await front.say("Stop.", resume=[cancelled(front.pending[0])])) == "success"
    assert [m["metadata"]["status"] for m in front.messages if m["role"] == "tool"] == [
        "denied"
    ] * 2
    assert front.chat()[-1] == ("assistant", "Fine.")
    assert not (workspace / "new.txt").exists()


@pytest.mark.parametrize("park", [60, 0], ids=["running", "parked"])
@pytest.mark.parametrize("runtime", ["codex", "claude-cli", "embedded"])
async def test_one_of_two_parallel_calls_needs_an_approval(chat, model, runtime, park):
    @tool
    async def track(order: int) -> str:
        """Find a parcel."""
        tracked.append(order)
        return "in Oslo"

    calls = together(call("track", order=8), call("refund", order=7))
    model.script(comment("Refunding."), calls, say("Done."), say("Welcome."))
    tracked, refunded = [], []
    async with chat(runtime, park, tools=[track, refund_tool(refunded)]) as front:
        first, host = await front.say("Refund order 7"), front.client.host
        (interrupt,) = front.pending
        assert (interrupt["metadata"]["tool"], refunded) == ("refund", [])
        if not park:
            await parked(host, await host.turn(turn_id(first)))
        resumed = await front.run(resume=[resolved(interrupt, approved=True)])
        assert outcome(resumed) == outcome(await front.say("Thanks")) == "success"
    assert (tracked, refunded) == ([8], [7])
    assert sorted(text for _, text in front.chat("tool")) == ["in Oslo", "order 7 is refunded"]
    before, *called, after, last = (text for _, text in front.chat("assistant"))
    assert (before, after, last) == ("Refunding.", "Done.", "Welcome.")
    assert sorted(called) == ["refund", "track"]


async def test_regenerate_and_a_retried_model_call_leave_only_the_last_answer(chat, model):
    model.script(say("First."), partial("Let me"), cut(), say("Second."))
    async with chat() as front:
        await front.say("Hello")
        front.messages.pop()
        assert "MESSAGES_SNAPSHOT" in [event["type"] for event in await front.run()]
    assert front.chat() == [("user", "Hello"), ("assistant", "Second.")]
    assert "First." not in model.requests[-1].texts
