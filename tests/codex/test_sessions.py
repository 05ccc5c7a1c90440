import json
import shutil
import signal
import subprocess

import anyio
import pytest

import programs
from codex.support import ON_THE_NEWEST_MODEL_TOO, conversation, events_of, guardians, only, until
from disk import files_in, files_with
from harness_host import events, tool
from harness_host.testing import Gate, call, say, usage, wait
from processes import send_to_all

pytestmark = pytest.mark.anyio


def echo(request):
    return say(f"re: {request.prompt}")


@pytest.fixture
def run_command(model, codex_command, workspace, home):
    """The command line of `harness-host run` on session `s`."""
    config = home / "config.json"
    config.write_text(json.dumps(model.config("codex", codex_command)))
    options = ["--config", str(config), "--cwd", str(workspace), "--session", "s", "--json"]
    return [programs.HARNESS_HOST, "run", *options]


@pytest.mark.slow
async def test_a_second_process_resumes_the_thread(open_host, model, run_command):
    model.script(default=echo)
    first = await anyio.run_process([*run_command, "one"], stdin=subprocess.DEVNULL)
    model.script(usage(7, 3), say("two"))
    async with open_host() as host:
        second = await host.session("s").run("again")
    assert (json.loads(first.stdout)["thread"], second.thread) == ("new", "resumed")
    assert conversation(model.requests[-1], "one", "re: one") == ["one", "re: one"]
    assert second.usage.total_tokens == 10


@pytest.mark.slow
async def test_a_thread_whose_files_are_gone_is_rebuilt(open_host, model, home):
    @tool
    def lookup() -> str:
        """Look it up."""
        return "shipped"

    model.script(call("lookup"), say("It has shipped."))
    async with open_host(tools=[lookup]) as host:
        await host.session("s").run("Where is it?")
    (sessions,) = (home / "state").rglob("sessions")
    shutil.rmtree(sessions)
    async with open_host(tools=[lookup]) as host:
        rebuilt = await host.session("s").run("Sure?")
    async with open_host(tools=[lookup]) as host:
        resumed = await host.session("s").run("Really?")

    said = ["Where is it?", "It has shipped.", "Sure?", "Really?"]
    assert (rebuilt.thread, resumed.thread) == ("rebuilt", "resumed")
    assert conversation(model.requests[-1], *said) == said
    assert model.requests[-1].tool_results == ["shipped"]


@pytest.mark.slow
async def test_killing_the_host_mid_turn_loses_no_ended_turn(open_host, model, run_command):
    gate = Gate()
    model.script(say("re: one"), wait(gate), say("never heard"))
    async with open_host() as host:
        await host.session("s").run("one")
    async with await anyio.open_process([*run_command, "two"], stdin=subprocess.DEVNULL) as process:
        await gate.reached()
        process.kill()
    async with open_host() as host:
        result = await host.session("s").run("three")
        transcript = await host.session("s").transcript()

    assert result.thread == "resumed"
    assert conversation(model.requests[-1], "one", "re: one") == ["one", "re: one"]
    assert [(e.text, e.turn_status) for e in transcript if e.role == "user"] == [
        ("one", "completed"),
        ("two", "interrupted"),
        ("three", "completed"),
    ]


@pytest.mark.slow
async def test_fifty_sessions_run_at_once_on_one_child(open_host, model):
    gate = Gate()
    model.script(default=lambda request: [wait(gate), echo(request)])
    async with open_host() as host:
        turns = [await host.session(f"s{n}").start(f"turn {n}") for n in range(50)]
        await gate.reached(50)
        assert len(guardians()) == 1
        gate.open()
        answers = [(await turn.wait()).text for turn in turns]
    assert answers == [f"re: turn {n}" for n in range(50)]


@pytest.mark.slow
async def test_turns_over_the_cap_on_threads_wait(open_host, model):
    gate = Gate()
    model.script(default=lambda request: [wait(gate), echo(request)])
    async with open_host(harness={"maxThreads": 2}) as host:
        turns = [await host.session(f"s{n}").start(f"turn {n}") for n in range(5)]
        await gate.reached(2)
        assert len(model.requests) == 2
        gate.open()
        assert [(await turn.wait()).text for turn in turns] == [f"re: turn {n}" for n in range(5)]
        assert (await host.session("s0").run("again")).thread == "resumed"


@pytest.mark.slow
async def test_two_hosts_on_one_session_never_fork_it(open_host, model):
    prompts = [f"turn {n}" for n in range(4)]
    async with open_host() as one, open_host() as other:
        threads = [
            (await host.session("s").run(prompt)).thread
            for host, prompt in zip((one, other, one, other), prompts, strict=True)
        ]
    assert threads == ["new", "resumed", "resumed", "resumed"]
    for count, request in enumerate(model.requests, 1):
        assert conversation(request, *prompts) == prompts[:count]


@pytest.mark.slow
async def test_processes_that_race_for_a_session_take_turns(model, run_command):
    prompts = ["one", "two", "three"]

    async def run(prompt):
        await anyio.run_process([*run_command, prompt], stdin=subprocess.DEVNULL)

    async with anyio.create_task_group() as group:
        for prompt in prompts:
            group.start_soon(run, prompt)
    order = [request.prompt for request in model.requests]
    assert [conversation(r, *prompts) for r in model.requests] == [order[:1], order[:2], order]


async def test_a_child_killed_while_idle_is_replaced(open_host, model):
    async with open_host() as host:
        await host.session("s").run("one")
        (guardian,) = guardians()
        send_to_all(guardian.children(recursive=True), signal.SIGKILL)
        await until(lambda: not guardians())
        assert (await host.session("s").run("two")).thread == "resumed"
    assert conversation(model.requests[-1], "one", "two") == ["one", "two"]


async def test_changed_tools_rebuild_the_thread(open_host, model):
    @tool
    def lookup() -> str:
        """Look it up."""

    async with open_host() as host:
        await host.session("s").run("one")
        result = await host.session("s").run("two", tools=[lookup])
    assert result.thread == "rebuilt"
    assert "lookup" in model.requests[-1].tools
    assert conversation(model.requests[-1], "one", "two") == ["one", "two"]


@ON_THE_NEWEST_MODEL_TOO
async def test_changed_settings_reach_the_model_and_outlast_a_compaction(open_host, model):
    async with open_host() as host:
        session = host.session("s")
        await session.run("one", instructions="Speak French.", thinking="xhigh")
        changed = await session.run("two", instructions="Speak German.")
        after_change = model.requests[-1]
        seen = []
        await host.session("s", instructions="Speak German.").compact(on_event=seen.append)
        await session.run("three", instructions="Speak German.")

    assert changed.thread == "resumed"
    assert after_change.body["reasoning"]["effort"] != "xhigh"
    assert [event.phase for event in only(events.Compaction, seen)] == ["started", "finished"]
    for request in (after_change, model.requests[-1]):
        assert request.instructions.rfind("German") > request.instructions.rfind("French")


async def test_a_returning_session_is_given_only_what_it_missed(open_host, model):
    model.script(default=echo)
    async with open_host() as host:
        session = host.session("s")
        await session.run("one")
        await session.run("two", runtime="embedded")
        seen = await events_of(session, "three")
    said = ["one", "re: one", "two", "re: two", "three"]
    assert conversation(model.requests[-1], *said) == said
    assert (seen[-1].result.thread, only(events.Native, seen)) == ("resumed", [])


async def test_a_reset_session_and_a_one_off_turn_start_afresh(open_host, model, home):
    async with open_host() as host:
        await host.run("one-off")
        assert not files_in(home / "state", "rollout-*")
        await host.session("s").run("one")
        await host.session("s").reset()
        assert (await host.session("s").run("two")).thread == "new"
    assert conversation(model.requests[-1], "one-off", "one", "two") == ["two"]


@pytest.mark.parametrize("restart", [False, True], ids=["same-host", "new-host"])
@pytest.mark.slow
async def test_deleting_a_session_erases_all_its_threads(open_host, model, home, restart):
    @tool
    def lookup() -> str:
        """Look it up."""

    def reply(request):
        if request.prompt != "zebra one":
            return echo(request)
        if not request.tool_results:
            return call("spawn_agent", message="zebra for a subagent")
        waiting = call("wait_agent", targets=[json.loads(request.tool_results[0])["agent_id"]])
        return [waiting, waiting, say("done")]  # The first stands for the reply that is past.

    model.script(default=reply)
    codex_files = home / "state" / "harnesses"
    async with open_host() as host:
        await host.session("kept").run("giraffe")
        await host.session("s").run("zebra one", model="local/plain")
        assert (await host.session("s").run("zebra two", tools=[lookup])).thread == "rebuilt"
        assert len(files_in(codex_files, "rollout-*")) == 4
        if not restart:
            await host.session("s").delete()
            assert (await host.session("kept").run("more")).thread == "resumed"
    async with open_host() as host:
        await host.session("s").delete()
        left = [path.name for path in files_with("zebra", codex_files)]
        assert (await host.session("kept").run("more")).thread == "resumed"
    assert left == []
    assert conversation(model.requests[-1], "giraffe") == ["giraffe"]
