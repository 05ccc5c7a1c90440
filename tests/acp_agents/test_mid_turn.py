"""What passes between a person and an agent during a turn: questions, steers and denials."""

import anyio
import pytest

from acp_agents.support import (
    RESUMES,
    Scripted,
    asks,
    begins,
    only,
    says,
    stops,
    update,
    wait_gone,
    watch,
    yes,
)
from harness_host import errors
from processes import wait_until

pytestmark = pytest.mark.anyio

COLOUR = {"type": "string", "oneOf": [{"const": "r", "title": "Red"}]}
CODEX_CHOICES = [{"const": label, "title": label} for label in ("Red", "None of the above")]
CODEX_FORM = {
    "properties": {
        "q": {"title": "Which?", "oneOf": CODEX_CHOICES, "_meta": {"codex": {"isSecret": True}}},
        "q_note": {"_meta": {"codex": {"role": "user_note", "questionId": "q"}}},
    },
    "required": ["q"],
}
ACTIVE = update("session_info_update", _meta={"codex": {"threadStatus": {"type": "active"}}})


def elicits(form, **fields):
    params = {"mode": "form", "message": "Tell me", "requestedSchema": form, **fields}
    return ["request", "elicitation/create", params]


async def test_a_form_is_put_to_the_person_and_filled_in_with_its_own_types(home):
    form = {"properties": {"colour": COLOUR, "count": {"type": "integer"}}, "required": ["count"]}
    replies, asked = ["red\n3", "red\nmany", "Teal"], []

    async def ask(request):
        asked.append(request.questions)
        return replies.pop(0)

    steps = [elicits(form), elicits(form), elicits(CODEX_FORM), elicits({})]
    steps += [elicits(None, mode="url"), elicits(form, sessionId="another")]
    agent = Scripted(home, steps)
    async with agent.host(ask=ask, approve=yes) as host:
        await host.run("hi")
    assert [message["result"] for message in agent.heard("host") if "result" in message] == [
        {"action": "accept", "content": {"colour": "r", "count": 3}},
        {"action": "decline"},
        {"action": "accept", "content": {"q": "None of the above", "q_note": "Teal"}},
        {"action": "accept", "content": {}},
        {"action": "decline"},
        {"action": "cancel"},
    ]
    assert [(q.question, q.is_other, q.is_secret) for q in asked[2]] == [("Which?", True, True)]


async def test_a_steer_is_offered_until_the_agent_has_begun_its_turn(home):
    agent = Scripted(home, [["wait_steer"], says("done")], steers=["promptRequired", "injected"])
    async with agent.host() as host:
        turn = await host.session("s").start("hi")
        assert await turn.steer("/and this")
        assert (await turn.wait()).text == "done"
    _, steer = agent.params("_session/steering")
    assert steer["prompt"][0]["text"] == "The user's new message:\n/and this"


async def test_an_agent_that_offers_no_steering_is_sent_none(home):
    agent = Scripted(home, [["wait_cancel"], stops("cancelled")])
    async with agent.host() as host, host.session("s").stream("hi") as turn:
        assert not await turn.steer("and this")
    assert agent.params("_session/steering") == []


async def test_an_agent_that_makes_a_turn_of_a_steer_is_stopped(home):
    agent = Scripted(home, [["wait_cancel"]], steers=["startedNewTurn"])
    async with agent.host() as host, host.session("s").stream("hi") as turn:
        assert not await turn.steer("and this")
        with pytest.raises(errors.ProtocolError, match="a turn of its own"):
            await turn.wait()


async def test_a_turn_goes_on_after_a_denial_that_the_agent_took_for_an_interrupt(home):
    usage = {"inputTokens": 100, "outputTokens": 10}
    denied = [asks("1", title="rm", kind="execute"), stops("cancelled", usage=usage)]
    agent = Scripted(home, denied, [says("I may not."), stops(usage=usage)])
    async with agent.host() as host:
        seen = await watch(host)
    result = seen[-1].result
    assert (result.text, result.error, result.usage.input_tokens) == ("I may not.", None, 200)
    assert [event.status for event in only(seen, "tool_finished")] == ["denied"]
    assert "exec did not run: it was not approved" in agent.prompts[1]


async def test_an_agent_that_cancels_over_every_denial_is_not_prompted_for_ever(home):
    denied = [[asks(str(n), title="rm", kind="execute"), stops("cancelled")] for n in range(11)]
    agent = Scripted(home, *denied)
    async with agent.host() as host:
        with pytest.raises(errors.AbortedError, match="over a denial 10 times"):
            await host.run("hi")
    assert len(agent.prompts) == 10


async def test_an_interrupted_turn_does_not_go_on_after_a_denial(home):
    params = asks("2", title="make", kind="execute")[2]
    steps = [asks("1", title="rm", kind="execute"), ["request_later", params]]
    agent = Scripted(home, [*steps, ["wait_file", "stopping"], stops("cancelled")])
    waiting = anyio.Event()

    async def slow_to_stop(request):
        if request.command == "rm":
            return False
        try:
            waiting.set()
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                (agent.folder / "stopping").touch()
                await wait_until(lambda: "stopReason" in str(agent.heard("agent")))
                await anyio.wait_all_tasks_blocked()

    async with agent.host(approve=slow_to_stop) as host:
        turn = await host.session("s").start("hi")
        await waiting.wait()
        await turn.interrupt()
        assert (await turn.wait()).status == "interrupted"
    assert agent.prompts == ["hi"]


@pytest.mark.slow
@pytest.mark.parametrize("sign", [ACTIVE, begins("1", "make", kind="execute")])
async def test_an_agent_that_starts_work_between_turns_is_killed(home, sign):
    agent = Scripted(home, [says("done"), stops(), ["wait_file", "over"], sign], can=RESUMES)
    async with agent.host() as host:
        assert (await host.session("s").run("hi")).text == "done"
        (agent.folder / "over").touch()
        await wait_gone(agent.pids[0])
        assert (await host.session("s").run("again")).thread == "resumed"


async def test_an_agent_that_is_at_work_again_as_it_replies_is_killed(home):
    agent = Scripted(home, [says("done"), ACTIVE])
    async with agent.host() as host:
        seen = await watch(host.session("s"))
        await wait_gone(agent.pids[0])
    assert (seen[-1].result.text, seen[-1].result.error) == ("done", None)
    assert "a turn of its own" in only(seen, "notice")[0].message
