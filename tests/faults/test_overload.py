"""Caps and overload make turns wait, not fail, and a turn that waits for a person holds no slot."""

import sys

import anyio
import pytest

from faults.support import failure, open_host, processes, streamed
from harness_codex._pacer import PLACES
from harness_codex.testing import FakeCodex, Gate, call, fault, question, say, shell, wait
from harness_host import Host, events, tool
from harness_protocol import AttemptResult, Waits
from puppet import Puppet, host_of, of_type

pytestmark = pytest.mark.anyio


@tool(needs_approval=True)
async def refund() -> str:
    """Refund the order."""
    return "refunded"


class Person:
    """An `approve` and an `ask` that answer only after lunch."""

    def __init__(self):
        self.asked, self.back = anyio.Event(), anyio.Event()

    async def approve(self, request):
        self.asked.set()
        await self.back.wait()
        return True

    async def ask(self, request):
        await self.approve(request)
        return "A"


@pytest.fixture(params=["maxChildren", "maxThreads"])
def cap(request):
    return request.param


def capped(fake, cap):
    """A config with room for one turn, in which the models `a/m` and `b/m` compete for it."""
    config = fake.config(harness={cap: 1})
    route = {"baseUrl": "http://127.0.0.1/v1", "agentRuntime": {"id": "codex"}}
    keys = {name: f"sk-{name if cap == 'maxChildren' else 'one'}-key" for name in "ab"}
    config["models"] = {"providers": {n: {**route, "apiKey": key} for n, key in keys.items()}}
    return config


@pytest.mark.parametrize(
    "step",
    [
        call("refund"),
        pytest.param(shell("deploy", approval="why"), marks=pytest.mark.slow),
        pytest.param(question("Which?", "A", "B"), marks=pytest.mark.slow),
    ],
    ids=["host-tool", "command", "question"],
)
async def test_a_turn_that_waits_for_a_person_does_not_count_against_the_cap(cap, step):
    person = Person()
    with FakeCodex(
        default=lambda t: [step, say("done")] if t.prompt == "wait" else say("ok")
    ) as fake:
        handlers = {"approve": person.approve, "ask": person.ask}
        async with Host(capped(fake, cap), tools=[refund], **handlers) as host:
            waiting = await host.session("a").start("wait", model="a/m")
            await person.asked.wait()
            assert (await host.session("b").run("hi", model="b/m")).text == "ok"
            person.back.set()
            assert (await waiting.wait()).text == "done"


async def test_a_turn_that_waits_for_a_turn_of_its_own_tool_does_not_count_either(cap):
    @tool
    async def consult() -> str:
        """Ask another model."""
        return (await host.run("inner", model="b/m")).text

    outer = [call("consult"), say("done")]
    with FakeCodex(default=lambda turn: outer if turn.prompt == "outer" else say("ok")) as fake:
        async with Host(capped(fake, cap)) as host:
            assert (await host.run("outer", model="a/m", tools=[consult])).text == "done"
    assert [turn.prompt for turn in fake.turns] == ["outer", "inner"]


async def test_a_turn_that_waits_for_a_slot_says_so_and_is_safe_to_send_again(cap):
    gate = Gate()
    with FakeCodex(wait(gate), say("first"), say("second")) as fake:
        async with Host(capped(fake, cap)) as host:
            holder = await host.session("a").start("hold", model="a/m")
            await gate.reached()
            async with host.session("b").stream("hello", model="b/m") as turn:
                async for event in turn:
                    if isinstance(event, events.Notice):
                        assert cap in event.message
                        await turn.interrupt()
            assert (turn.result.status, turn.result.replay_safe) == ("interrupted", True)
            late = await streamed(host.session("b"), "hello", model="b/m", timeout=0.2)
            assert (late[-1].result.error.kind, late[-1].result.replay_safe) == ("timeout", True)
            gate.open()
            await holder.wait()
            again = await streamed(host.session("b"), "hello", model="b/m")
    assert (again[-1].result.text, of_type(again, events.Notice)) == ("second", [])
    assert fake.turns[-1].texts == ["hello"]


async def test_a_wait_that_the_harness_itself_gave_up_does_not_make_a_turn_safe_to_replay():
    async def play(attempt, host):
        with anyio.move_on_after(0), Waits.current().before_prompt():
            await anyio.sleep_forever()
        return AttemptResult(replay_safe=False)

    async with host_of(Puppet(play)) as host:
        assert not (await host.run("hi")).replay_safe


async def test_only_a_few_threads_load_at_once_and_the_other_turns_can_be_sent_again():
    fake = FakeCodex(fault="no-thread")
    async with open_host(fake) as host:
        turns = [await host.session(f"s{n}").start("hi") for n in range(3 * PLACES)]
        await fake.received("thread/start", count=PLACES)
        for turn in reversed(turns):
            await turn.interrupt()
        assert len(await fake.received("thread/start")) == PLACES
    assert {turn.result.replay_safe for turn in turns} == {True}


async def test_turns_that_wait_to_start_all_end_when_the_child_dies():
    fake = FakeCodex(default=[fault("early-events"), wait(Gate()), say("never")])
    async with open_host(fake) as host:
        turns = [await host.session(f"s{n}").start("hi") for n in range(3 * PLACES)]
        await fake.received("thread/start", count=len(turns))
        await fake.received("turn/start", count=PLACES)
        processes(fake)[0].kill()
        errors = [await failure(turn.wait()) for turn in turns]
    assert {error.kind for error in errors} == {"crashed"}
    assert sum(not error.result.replay_safe for error in errors) >= PLACES
    assert any(error.result.replay_safe for error in errors)


LOSES_RACES = """
import os, sys
losses = sys.argv[1]
if os.path.getsize(losses):
    os.truncate(losses, os.path.getsize(losses) - 1)
    sys.exit("Error: failed to initialize sqlite state runtime under /home")
os.execv(sys.argv[2], sys.argv[2:])
"""


@pytest.mark.slow
async def test_a_start_that_loses_the_race_for_a_new_home_is_repeated_but_not_for_ever(home):
    losses = home / "losses"
    with FakeCodex() as fake:
        config = fake.config()
        settings = config["harnesses"]["codex"]
        settings["command"] = [sys.executable, "-c", LOSES_RACES, str(losses), *settings["command"]]
        losses.write_text("xx")
        async with Host(config) as host:
            assert (await host.run("hi")).text == "ok"
        losses.write_text("x" * 100)
        async with Host(config) as host:
            error = await failure(host.run("hi"))
    assert (error.kind, "sqlite state runtime" in error.message) == ("handshake", True)
