"""A parked turn on an agent of which we do not know what it keeps."""

import anyio
import pytest

from acp_agents.support import RESUMES, Scripted, asks, says
from harness_host import DEFER
from runtimes.parking import PROMPT, wait_requests

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.mark.parametrize(
    ("name", "thread"),
    [
        ("scripted", "rebuilt"),
        ("@agentclientprotocol/claude-agent-acp", "rebuilt"),
        ("OpenCode", "resumed"),
    ],
)
async def test_only_an_agent_that_keeps_a_stopped_prompt_is_not_sent_it_again(home, name, thread):
    asking = asks("c", kind="execute", rawInput={"command": "ls"})
    agent = Scripted(home, [asking], [says("Done.")], can=RESUMES, name=name)
    async with agent.host(approve=DEFER) as host, anyio.create_task_group() as tasks:
        tasks.start_soon(host.work)
        turn = await host.session("s").submit(PROMPT)
        [request] = await wait_requests(host, turn)
        await host.aclose(drain=30)
    async with agent.host(approve=DEFER) as host, anyio.create_task_group() as tasks:
        tasks.start_soon(host.work)
        await host.answer(request.id, False)
        seen = [event async for _, event in (await host.turn(turn.id)).events()]
        await host.aclose()
    assert (seen[-1].result.text, seen[-1].result.thread) == ("Done.", thread)
    assert agent.prompts[1].count(PROMPT) == (thread == "rebuilt")
    assert [event for event in seen if event.type == "notice"] == []
