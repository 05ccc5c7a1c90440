"""A conversation is never forgotten in silence."""

from functools import partial

import pytest

from faults.support import failure, open_host
from harness_codex.testing import FakeCodex, Gate, call, fault, say, wait
from harness_host import Host, tool
from harness_host.testing import ScriptedModel

pytestmark = pytest.mark.anyio


async def run_in_new_host(fake, prompt, **options):
    async with Host(fake.config()) as host:
        return await host.session("s").run(prompt, **options)


def times_told(turn, words):
    return "\n".join(turn.texts).count(words)


async def test_a_thread_that_is_gone_is_rebuilt_once(version):
    with FakeCodex(say("answer-1"), version=version) as fake:
        await run_in_new_host(fake, "prompt-1")
        fake.forget_threads()
        states = [(await run_in_new_host(fake, f"prompt-{n}")).thread for n in (2, 3)]
    assert states == ["rebuilt", "resumed"]
    for turn in fake.turns[1:]:
        assert [times_told(turn, w) for w in ("prompt-1", "answer-1", "prompt-2")] == [1, 1, 1]


async def test_a_thread_that_is_gone_while_the_host_runs_is_rebuilt_too():
    fake = FakeCodex(say("answer-1"), fault("crash"), fault="thread-gone")
    async with open_host(fake) as host:
        await host.session("s").run("prompt-1")
        await failure(host.session("s").run("prompt-2"))
        assert (await host.session("s").run("prompt-3")).thread == "rebuilt"
    assert [times_told(fake.turns[-1], words) for words in ("prompt-1", "answer-1")] == [1, 1]


@pytest.mark.slow
async def test_a_thread_that_another_process_holds_is_busy_and_stays_bound():
    with FakeCodex() as fake:
        await run_in_new_host(fake, "first")
        fake.set_faults("thread-held")
        assert (await failure(run_in_new_host(fake, "second"))).kind == "busy"
        fake.set_faults()
        assert (await run_in_new_host(fake, "third")).thread == "resumed"
    assert len({turn.thread_id for turn in fake.turns}) == 1


@pytest.mark.slow
async def test_a_turn_that_ends_after_a_reset_cannot_touch_the_new_binding():
    gate = Gate()
    fake = FakeCodex(fault("deaf"), wait(gate), say("stale"), say("fresh"), say("again"))
    async with open_host(fake, {"requestTimeoutSeconds": 2}) as host:
        session = host.session("s")
        old = await session.start("old")
        await gate.reached()
        await session.reset()
        assert (await session.run("new")).thread == "new"
        gate.open()
        assert (await old.wait()).status == "interrupted"
        assert (await session.run("next")).thread == "resumed"
    assert fake.turns[-1].texts == ["new", "fresh", "next"]


async def test_a_runtime_that_a_session_returns_to_is_given_only_what_it_missed(version):
    with (
        FakeCodex(say("answer-1"), version=version) as fake,
        ScriptedModel(say("answer-2")) as model,
    ):
        config = fake.config() | {"models": model.config("embedded")["models"]}
        async with Host(config) as host:
            session = host.session("s")
            await session.run("prompt-1")
            await session.run("prompt-2", model="local/m")
            assert (await session.run("prompt-3")).thread == "resumed"
    assert model.requests[0].texts == ["prompt-1", "answer-1", "prompt-2"]
    said = ("prompt-1", "answer-1", "prompt-2", "answer-2", "prompt-3")
    assert [times_told(fake.turns[-1], words) for words in said] == [1] * 5


async def test_a_call_cut_off_by_a_crash_gets_one_result_marked_unknown():
    async with open_host(FakeCodex(fault("crash-in-command"))) as host:
        await failure(host.session("s").run("deploy"))
        transcript = await host.session("s").transcript()
    assert [entry.status for entry in transcript if entry.role == "tool"] == ["unknown"]


@pytest.mark.parametrize("restart", [False, True], ids=["same-host", "new-host"])
async def test_new_tools_and_instructions_reach_the_model_with_the_history(version, restart):
    @tool
    def lookup() -> str:
        """Look up."""
        return "found"

    with FakeCodex(say("answer-1"), say("answer-2"), call("lookup"), version=version) as fake:
        async with Host(fake.config()) as host:
            run = partial(run_in_new_host, fake) if restart else host.session("s").run
            await run("prompt-1", instructions="Be brief.")
            await run("prompt-2", instructions="Speak French.")
            await run("prompt-3", instructions="Speak French.", tools=[lookup])
    _, second, third = fake.turns
    assert "Speak French." in second.instructions
    assert "Speak French." in third.instructions
    assert (third.tools, len(fake.answers)) == (["lookup"], 1)
    assert [times_told(turn, "answer-1") for turn in (second, third)] == [1, 1]
