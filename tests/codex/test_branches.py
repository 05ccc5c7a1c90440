"""A rewind forks the native thread where that is sound. A forked session gets a thread anew."""

import shutil

import pytest

from codex.support import ON_EACH_RELEASE, ON_ONE_RELEASE
from disk import files_with
from harness_codex.testing import FakeCodex
from harness_host import Host
from harness_host.testing import say, think, usage

pytestmark = pytest.mark.anyio


def has_reasoning(request):
    """Only the native thread has the model's reasoning. The transcript cannot give it back."""
    return any(item.get("type") == "reasoning" for item in request.body["input"])


async def run_and_undo(session):
    await session.run("undone")
    await session.rewind((await session.transcript())[-1].turn_id)


async def test_a_rewound_session_keeps_what_only_its_thread_had(open_host, model, release, home):
    model.script(think("Hm."), usage(7000, 70), say("ok"))
    async with open_host() as host:
        session = host.session("s")
        await session.run("kept-4711")
        await run_and_undo(session)
        await run_and_undo(session)
        result = await session.run("next")
        await run_and_undo(session)
        await session.run("last")
        await session.delete()
    assert model.requests[-1].texts == ["kept-4711", "ok", "next", "ok", "last"]
    assert has_reasoning(model.requests[-1]) == (release != "0.125.0")
    assert result.usage.input_tokens == 100
    assert files_with("kept-4711", home / "state" / "harnesses") == []


@ON_EACH_RELEASE
async def test_a_fork_outlives_its_parent(open_host, model, home):
    async with open_host() as host:
        parent = host.session("parent")
        await parent.run("kept")
        await parent.run("later-4711")
        fork = await parent.fork("fork", at=(await parent.transcript())[0].turn_id)
        await fork.run("one")
        await parent.delete()
    async with open_host() as host:
        assert (await host.session("fork").run("two")).thread == "resumed"
    assert model.requests[-1].texts == ["kept", "ok", "one", "ok", "two"]
    assert files_with("later-4711", home / "state" / "harnesses") == []


@ON_ONE_RELEASE
async def test_a_rewind_whose_thread_is_gone_is_rebuilt(open_host, model, home):
    async with open_host() as host:
        await host.session("s").run("kept")
        await run_and_undo(host.session("s"))
    shutil.rmtree(home / "state/harnesses/codex/home/sessions")
    async with open_host() as host:
        await host.session("s").run("next")
    assert model.requests[-1].texts == ["kept", "ok", "next"]


@ON_ONE_RELEASE
async def test_the_fake_forks_at_the_turn_too(variant):
    with FakeCodex() as fake:
        async with Host(fake.config()) as host:
            await host.session("s").run("kept")
            await run_and_undo(host.session("s"))
            await host.session("s").run("next")
    assert "thread/fork" in [request.method for request in fake.requests]
    assert fake.turns[-1].texts == ["kept", "ok", "next"]
