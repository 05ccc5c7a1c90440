"""Acting on a turn from another machine than the one that runs it."""

import subprocess
import sys
from pathlib import Path

import pytest

from cluster.support import (
    MARKS,
    completed,
    conversation,
    crashed,
    ran_on,
    result_of,
    whole_log,
)
from harness_host.testing import Gate, say, wait

pytestmark = MARKS


async def test_a_turn_is_steered_and_interrupted_from_another_machine(service):
    worker, desk = await service.worker("ann"), service.machine("desk")
    turn, gate = await service.submit_gated("s", "Write a poem")
    assert await turn.steer("In French")
    gate.open()
    assert (await ran_on(worker, turn)).text == "Answer to In French"
    assert service.model.requests[-1].texts.count("In French") == 1

    turn = await service.submit_ticking("s", "Tick", wait(Gate()))
    dropped, kept = await service.submit("s", "Dropped"), await service.submit("s", "Kept")
    await desk.cli("turns", "interrupt", dropped.id)
    await desk.cli("turns", "interrupt", turn.id)
    ticks = service.ticks()
    assert [(await result_of(each)).status for each in (turn, dropped)] == ["interrupted"] * 2
    await whole_log(turn)
    await ran_on(worker, kept)
    assert "Dropped" not in service.model.requests[-1].texts
    assert service.ticks() == ticks


class WebServer:
    def __init__(self, service, name):
        script = Path(__file__).with_name("web.py")
        command = (sys.executable, "-P", script, service.shared)
        self.program = service.machine(name).start(*command, stdin=subprocess.PIPE)
        self._host = service.host

    async def start(self, prompt):
        """Start a turn of the session `s` there. Returns a handle on it from outside."""
        self.program.process.stdin.write(f"s {prompt}\n".encode())
        self.program.process.stdin.flush()
        return await self._host.turn((await self.program.wait_news("started", prompt=prompt))["id"])


@pytest.mark.parametrize("engine", ["postgres"])
async def test_two_web_servers_share_a_session_with_no_worker(service):
    ann, bob = WebServer(service, "ann"), WebServer(service, "bob")
    service.scripts["One"] = [wait(gate := Gate()), say("Answer to One")]
    one = await ann.start("One")
    await gate.reached()
    two, three = await bob.start("Two"), await ann.start("Three")
    assert [await turn.state() for turn in (one, two, three)] == ["running", "queued", "queued"]
    gate.open()
    threads = [(await completed(turn)).thread for turn in (one, two, three)]
    assert threads == ["new", "rebuilt", "resumed"]
    assert [request.texts for request in service.model.requests] == [
        conversation("One"),
        conversation("One", "Two"),
        conversation("One", "Two", "Three"),
    ]
    (hit,) = await service.machine("bob").cli("sessions", "search", "answer three")
    assert hit["turnId"] == three.id

    service.scripts["Four"] = [wait(gate := Gate())]
    four = await ann.start("Four")
    await gate.reached()
    five = await bob.start("Five")
    service.machine("ann").power_off()
    await bob.program.wait_news("ended", prompt="Five", status="completed")
    await crashed(four)
    assert (await completed(five)).thread == "resumed"
    assert service.model.requests[-1].texts[:6] == conversation("One", "Two", "Three", "Four")[:6]
