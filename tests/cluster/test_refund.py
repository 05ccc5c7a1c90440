"""The story of docs/durable-turns.md, with each part on a machine of its own."""

import anyio
import pytest

from cluster.support import MARKS, next_request, only, ran_on, stop, whole_log
from harness_host import events
from harness_host.testing import call, comment, say

pytestmark = MARKS

PROMPT = "Refund order 7"


@pytest.mark.parametrize("departure", ["drain", "power-off"])
async def test_a_refund_outlives_its_machine_and_runs_once(service, departure):
    service.model.script(comment("One moment."), call("refund", order=7), say("Refunded."))
    web, desk = service.machine("web"), service.machine("desk")
    submit = ("run", "--detach", "--session", "acme:42", "--cwd", service.shared, PROMPT)
    submit += ("--idempotency-key", "hook-1")
    turn = await service.host.turn((await web.cli(*submit))["id"])
    assert (await desk.cli(*submit))["id"] == turn.id
    web.power_off()
    followed = []

    async def follow():
        followed.extend(await whole_log(turn))

    async with anyio.create_task_group() as readers:
        readers.start_soon(follow)
        first = await service.worker("first")
        request = await next_request(turn)
        if departure == "drain":
            await stop(first)
        service.machine("first").power_off()

        (listed,) = await desk.cli("requests", "list")
        assert (listed["id"], listed["arguments"]) == (request.id, {"order": 7})
        assert (await turn.state(), service.ledger()) == ("waiting", [])
        await desk.cli("requests", "approve", request.id)
        assert not await service.host.answer(request.id, False)
        result = await ran_on(await service.worker("second"), turn)

    assert result.text == "Refunded."
    assert service.ledger() == [("refund-7", "second")]
    last = service.model.requests[-1]
    assert "\n".join(last.texts).count(PROMPT) == 1
    assert "\n".join(text for _, text in last.messages).count("receipt R-7") == 1

    assert followed == await whole_log(await service.host.turn(turn.id))
    assert [event.text for event in only(events.Message, followed)] == ["One moment.", "Refunded."]
    assert "".join(delta.text for delta in only(events.TextDelta, followed)) == (
        "One moment.Refunded."
    )
    assert only(events.ApprovalRequested, followed) == [request]
    assert [event.approved for event in only(events.ApprovalDecided, followed)] == [True]
    assert [(event.status, event.output) for event in only(events.ToolFinished, followed)] == [
        ("completed", "receipt R-7")
    ]
