"""Sessions on the real CLI: resume, rebuild, compaction and reset."""

import psutil
import pytest

import programs
from claude_cli.support import (
    eventually,
    only,
    real_children,
    real_host,
    thread_files,
    watch,
)
from harness_host import Host, errors, events, tool
from harness_host.testing import ScriptedModel, call, fail, say

pytestmark = [pytest.mark.anyio, pytest.mark.natives]


@pytest.fixture
def model():
    with ScriptedModel(default=lambda request: say(f"re {request.prompt[-5:]}")) as model:
        yield model


async def test_one_child_serves_a_session_and_a_killed_one_is_replaced(model, workspace):
    async with real_host(model, workspace) as host:
        session = host.session("s")
        await session.run("alpha")
        [child] = real_children()
        await session.run("bravo")
        assert real_children() == [child]
        guardian = child.parent().pid
        child.kill()
        await eventually(lambda: not psutil.pid_exists(guardian))
        assert (await session.run("delta")).thread == "resumed"
    assert model.requests[-1].texts == ["alpha", "re alpha", "bravo", "re bravo", "delta"]


async def test_new_instructions_tools_and_model_apply_with_the_history(model, workspace):
    @tool
    def weather() -> str:
        """Today's weather."""
        return "sunny"

    async with real_host(model, workspace) as host:
        await host.session("s").run("alpha", instructions="Speak French.")
        model.script(call("weather"), say("ok"))
        changed = {"instructions": "Speak Dutch.", "tools": [weather], "model": "local/claude-x"}
        assert (await host.session("s").run("bravo", **changed)).thread == "resumed"
    last = model.requests[-1]
    assert "Speak Dutch." in last.instructions
    assert "Speak French." not in last.instructions
    assert (last.model, last.texts[:2]) == ("claude-x", ["alpha", "re alpha"])
    assert last.tool_results[0].startswith("sunny")


async def test_a_new_key_and_workspace_keep_the_thread(model, workspace, home):
    config = model.config("claude-cli", programs.claude())
    for key, folder in (("sk-the-first-key", workspace), ("sk-the-second-key", home)):
        config["models"]["providers"]["local"]["apiKey"] = key
        async with Host(config, workspace=folder) as host:
            result = await host.session("s").run("alpha")
    assert (result.thread, len(model.requests[-1].texts)) == ("resumed", 3)


async def test_two_hosts_never_fork_a_thread(model, workspace):
    async with real_host(model, workspace) as one, real_host(model, workspace) as other:
        for host, prompt in zip(
            [one, other] * 2, ["alpha", "bravo", "delta", "gamma"], strict=True
        ):
            result = await host.session("s").run(prompt)
    assert model.requests[-1].texts[::2] == ["alpha", "bravo", "delta", "gamma"]
    assert result.thread == "resumed"


@pytest.mark.parametrize("damage", ["deleted", "a turn behind"])
async def test_a_damaged_thread_is_rebuilt_once(model, workspace, home, damage):
    async with real_host(model, workspace) as host:
        await host.session("s").run("alpha")
        [file] = thread_files(home)
        behind = file.read_bytes()
        await host.session("s").run("bravo")
    file.unlink() if damage == "deleted" else file.write_bytes(behind)
    async with real_host(model, workspace) as host:
        states = [(await host.session("s").run(prompt)).thread for prompt in ("delta", "gamma")]
    said = "\n".join(model.requests[-1].texts)
    assert states == ["rebuilt", "resumed"]
    assert (said.count("re alpha"), said.count("re bravo")) == (1, 1)


@pytest.mark.parametrize(("form", "tries"), [("<summary>{}</summary>", 1), ("{}", 2)])
async def test_compaction_reveals_its_summary_and_survives_a_restart(model, workspace, form, tries):
    seen = []
    async with real_host(model, workspace) as host:
        session = host.session("s")
        await session.run("alpha")
        await session.run("bravo")
        model.script(default=say(form.format("Two greetings.")))
        assert (await session.compact(on_event=seen.append)).usage.input_tokens == 100 * tries
    async with real_host(model, workspace) as host:
        assert (await host.session("s").run("delta")).thread == "resumed"
    started, finished = only(events.Compaction, seen)
    assert (started.phase, finished.phase) == ("started", "finished")
    assert finished.summary == "Two greetings."
    said = "\n".join(model.requests[-1].texts)
    assert "Two greetings." in said
    assert "alpha" not in said


async def test_a_compaction_first_gives_the_thread_what_it_missed(model, workspace):
    async with real_host(model, workspace) as host:
        session = host.session("s")
        await session.run("alpha")
        await session.run("bravo", runtime="embedded")
        await session.compact()
        await session.run("delta")
    assert "re bravo" in str([request.texts for request in model.requests[2:]])


async def test_a_failed_compaction_is_an_error(model, workspace):
    async with real_host(model, workspace) as host:
        await host.session("s").run("alpha")
        await host.session("s").run("bravo")
        model.script(default=fail(400))
        seen = []
        with pytest.raises(errors.ModelError, match="compaction failed"):
            await host.session("s").compact(on_event=seen.append)
    assert [event.phase for event in only(events.Compaction, seen)] == ["started"]
    assert "did not compact" in only(events.Notice, seen)[-1].message


async def test_an_overflow_is_compacted_within_the_turn(model, workspace):
    overflow = fail(400, message="prompt is too long: 250000 tokens > 200000 maximum")
    async with real_host(model, workspace) as host:
        await host.session("s").run("alpha")
        await host.session("s").run("bravo")
        model.script(overflow, say("<summary>Two greetings.</summary>"), say("It fits."))
        seen, result = await watch(host.session("s"), "delta")
    assert [event.phase for event in only(events.Compaction, seen)] == ["started", "finished"]
    assert result.text == "It fits."


async def test_a_reset_and_a_one_off_turn_leave_no_child_and_no_thread(model, workspace, home):
    async with real_host(model, workspace) as host:
        await host.session("s").run("alpha")
        await host.session("s").reset()
        assert real_children() == []
        await host.run("bravo")
        assert thread_files(home) == []
        assert (await host.session("s").run("delta")).thread == "new"
    assert model.requests[-1].texts == ["delta"]
