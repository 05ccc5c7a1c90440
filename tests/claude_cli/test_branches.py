"""Forks and rewinds that go on from the real CLI's own thread."""

import pytest

from claude_cli.support import real_host
from disk import files_with
from harness_host.testing import ScriptedModel, say, shell

pytestmark = [pytest.mark.anyio, pytest.mark.natives]


def on_disk(home, text):
    return any("threads" in file.parts for file in files_with(text, home))


async def test_a_fork_keeps_real_roles_and_outlives_its_parent(workspace, home):
    with ScriptedModel(shell("echo pear"), say("first"), say("later-answer")) as model:
        async with real_host(model, workspace) as host:
            parent = host.session("parent")
            await parent.run("one")
            await parent.run("later-prompt")
            fork = await parent.fork("fork", at=(await parent.transcript())[0].turn_id)
            await fork.run("two")
            assert model.requests[-1].texts == ["one", "first", "two"]
            assert model.requests[-1].tool_results[0].startswith("pear")
            await parent.run("three")
            assert "two" not in model.requests[-1].texts
            assert on_disk(home, "later-prompt")
            await parent.delete()
            assert not on_disk(home, "later-")
            assert (await fork.run("four", instructions="A new child")).thread == "resumed"
    assert model.requests[-1].texts == ["one", "first", "two", "ok", "four"]


async def test_a_rewind_undoes_a_turn_and_a_compaction_after_it(workspace):
    with ScriptedModel(say("first"), say("undone"), say("A summary: undone")) as model:
        async with real_host(model, workspace) as host:
            session = host.session("s")
            await session.run("one")
            second = await session.run("undone")
            undone = (await session.transcript())[-1].turn_id
            await session.compact()
            await session.rewind(undone)
            result = await session.run("two")
    assert model.requests[-1].texts == ["one", "first", "two"]
    assert "undone" not in str(model.requests[-1].body)
    assert result.usage.total_tokens == second.usage.total_tokens


@pytest.mark.parametrize("why", ["the parent is gone", "a result is in a file of the parent"])
async def test_a_fork_that_would_not_be_whole_is_rebuilt(workspace, why):
    steps = [] if why == "the parent is gone" else [shell("seq 100000")]
    with ScriptedModel(*steps, say("first")) as model:
        async with real_host(model, workspace, access="full") as host:
            parent = host.session("parent")
            await parent.run("one")
            fork = await parent.fork("fork")
            if not steps:
                await parent.delete()
            await fork.run("two")
    (prompt,) = model.requests[-1].texts
    assert "first" in prompt
    assert prompt.endswith("two")
