"""On the real programs, a thread that is rebuilt after a compaction is short, or says why not."""

import shutil

import pytest

from harness_host import Host, events
from harness_host.testing import ScriptedModel, say
from runtimes.support import CONFIGS, case, times_said

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.mark.parametrize("runtime", [case("embedded"), case("codex"), case("claude-cli")])
async def test_a_compaction_outlives_the_files_of_its_thread(runtime, home, workspace):
    with ScriptedModel(say("First answer"), say("Last answer")) as model:
        model.script(say("<summary>In short</summary>"))
        async with Host(CONFIGS[runtime](model), workspace=workspace) as host:
            session = host.session("s")
            await session.run("One")
            await session.run("Two")
            await session.compact()
        shutil.rmtree(home / "state/harnesses", ignore_errors=True)
        host = Host(CONFIGS[runtime](model), workspace=workspace)
        async with host, host.session("s").stream("Three") as turn:
            told = [event.message async for event in turn if isinstance(event, events.Notice)]
    is_lost = any("compaction was lost" in message for message in told)
    assert is_lost == (runtime == "codex")
    assert times_said(model.requests[-1], "In short") == (not is_lost)
    assert times_said(model.requests[-1], "First answer") == is_lost
    assert times_said(model.requests[-1], "Last answer") == (runtime != "embedded")
