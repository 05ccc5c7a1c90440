"""Nothing is approved by default, and nobody's wait holds up anyone else."""

import anyio
import pytest

from faults.support import open_host, streamed
from harness_codex.testing import FakeCodex, call, fault, patch, say, shell
from harness_host import events, tool
from puppet import of_type

pytestmark = pytest.mark.anyio

RISKY = shell("rm -r build", approval="to clean up")


async def broken(request):
    raise RuntimeError("the policy is broken")


@pytest.mark.parametrize("step", [RISKY, patch("a.txt", "a")], ids=["command", "patch"])
@pytest.mark.parametrize("options", [{}, {"approve": broken}], ids=["no-handler", "raises"])
async def test_an_approval_that_nobody_gives_is_denied_and_recorded(step, options):
    fake = FakeCodex(step, say("done"))
    async with open_host(fake, **options) as host:
        seen = await streamed(host.session("s"))
        transcript = await host.session("s").transcript()
    assert [answer.result for answer in fake.answers] == [{"decision": "decline"}]
    assert [decided.approved for decided in of_type(seen, events.ApprovalDecided)] == [False]
    assert [entry.status for entry in transcript if entry.role == "tool"] == ["denied"]
    assert seen[-1].result.text == "done"


async def test_a_wait_for_a_person_holds_up_nobody_and_can_be_cancelled():
    asked, cancelled = anyio.Event(), anyio.Event()

    async def ponder(request):
        asked.set()
        try:
            await anyio.sleep_forever()
        finally:
            cancelled.set()

    async with open_host(FakeCodex(RISKY, say("never"), say("mine")), approve=ponder) as host:
        waiting = await host.session("a").start("clean up")
        await asked.wait()
        assert (await host.session("b").run("hi")).text == "mine"
        await waiting.interrupt()
        assert (await waiting.wait()).status == "interrupted"
        await cancelled.wait()


async def test_a_tools_clock_starts_after_its_approval():
    @tool(timeout=0.3, needs_approval=True)
    async def refund() -> str:
        """Refund an order."""
        return "refunded"

    async def slowly(request):
        await anyio.sleep(0.6)
        return True

    fake = FakeCodex(call("refund"))
    async with open_host(fake, tools=[refund], approve=slowly) as host:
        (finished,) = of_type(await streamed(host), events.ToolFinished)
    assert (finished.status, finished.output) == ("completed", "refunded")


async def test_a_request_of_an_unknown_kind_is_refused_once_with_a_notice():
    fake = FakeCodex(fault("unknown-request"), say("done"))
    async with open_host(fake) as host:
        seen = await streamed(host)
    (answer,) = fake.answers
    assert answer.error
    assert [answer.method in notice.message for notice in of_type(seen, events.Notice)] == [True]
    assert seen[-1].result.text == "done"
