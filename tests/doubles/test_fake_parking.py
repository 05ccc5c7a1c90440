"""A parked turn goes on in the fake Codex as it does in the real one."""

import pytest

from harness_codex.testing import FakeCodex
from harness_protocol.script import call, say
from runtimes.parking import PROMPT, wait_requests, worker
from runtimes.service import ledger

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("workspace")]


@pytest.mark.parametrize("version", ["0.167.0", "0.125.0"])
async def test_a_parked_turn_goes_on_with_a_message_only_on_an_old_release(version):
    with FakeCodex(call("refund", order="7"), say("Never said."), version=version) as fake:
        async with worker(fake.config()) as host:
            turn = await host.session("s").submit(PROMPT)
            [request] = await wait_requests(host, turn)
        fake.script(say("Refunded."))
        async with worker(fake.config()) as host:
            await host.answer(request.id, True)
            result = await (await host.turn(turn.id)).wait()
    assert (result.text, result.thread, ledger()) == ("Refunded.", "resumed", ["7"])
    last = fake.turns[-1]
    if version == "0.125.0":
        assert (last.texts, "receipt R-7" in last.prompt) == ([PROMPT, last.prompt], True)
    else:
        assert (last.texts, last.prompt) == ([PROMPT], "")
