"""Each kind of runtime behind a launcher, with its real program."""

import json
from contextlib import suppress

import anyio
import pytest

from disk import files_with
from doubles.test_replay_runtimes import events_of, replayed
from harness_host import DEFER, Host, errors, events, tool
from harness_host.testing import Gate, call, partial, say, shell, wait
from launcher.support import make_repository
from processes import wait_until
from runtimes.parking import wait_parked, wait_requests
from runtimes.support import CONFIGS, case, times_said

pytestmark = [pytest.mark.anyio, pytest.mark.slow, pytest.mark.timeout(300)]

every = pytest.mark.parametrize(
    "runtime", [case(name) for name in ("embedded", "codex", "claude-cli", "opencode")]
)
sandboxed = pytest.mark.parametrize(
    "runtime", [case(name) for name in ("embedded", "codex", "claude-cli")]
)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def config(runtime, far, model):
    config = far.behind(CONFIGS[runtime](model))
    config["agents"]["defaults"]["workspace"] = "~/project"
    return config


@tool(needs_approval=True)
async def refund(order: str) -> str:
    """Refund an order."""
    return f"receipt R-{order}"


async def allow(request):
    return True


@every
async def test_a_session_acts_resumes_forks_and_is_erased_over_there(config, model, far, runtime):
    make_repository(far.workspace)
    (far.workspace / "AGENTS.md").write_text("Answer in couplets.")
    (far.workspace / "CLAUDE.md").write_text("Answer in couplets.")
    write = shell("echo $COLOUR > made", approval="It writes a file")
    model.script(call("refund", order="7"), write, say("Done."), say("Second."), say("Third."))
    options = {"tools": [refund], "approve": allow, "env": {"COLOUR": "mauve"}}
    async with Host(config, **options) as host:
        first = await host.session("s").run("I like teal-green", access="workspace-write")
    async with Host(config, **options) as host:
        second = await host.session("s").run("And then?")
        fork = await host.session("s").fork("t")
        await fork.run("In the fork")
        kept = files_with("teal-green", far.state_dir)
        for session in (fork, host.session("s")):
            await session.delete()
    assert (first.text, first.runtime, second.thread) == ("Done.", runtime, "resumed")
    assert first.runtime_version
    assert "+mauve" in first.diff
    assert "receipt R-7" in model.requests[1].tool_results[0]
    assert "couplets" in json.dumps(model.requests[0].body)
    assert times_said(model.requests[-1], "I like teal-green") == 1
    assert bool(kept) == (runtime in ("codex", "claude-cli"))
    assert files_with("teal-green", far.state_dir) == []


@sandboxed
async def test_the_sandbox_is_the_far_sides_and_hides_both_states(config, model, far, home):
    (far.home / "out").mkdir()
    for folder in (far.state_dir, home / "state"):
        folder.mkdir(parents=True)
        (folder / "private").write_text("of another session")
    command = f"touch ~/out/in {far.home}/out/in ../not; cat {far.state_dir}/private"
    model.script(shell(f"{command} {home}/state/private; echo $((6 * 7))"), say("Done."))
    async with Host(config, access="workspace-write", writable=["~/out"], os_sandbox=True) as host:
        await host.run("Try")
    told = model.requests[-1].tool_results[0]
    assert ("42" in told, "of another session" in told) == (True, False)
    assert ((far.home / "out" / "in").exists(), (far.home / "not").exists()) == (True, False)


@sandboxed
async def test_a_link_to_the_threads_of_another_host_shows_nothing(config, model, far):
    (threads := far.state_dir / "harnesses" / "codex@another").mkdir(parents=True)
    (far.workspace / "skills").symlink_to(threads)
    (threads / "thread").write_text("of another host")
    model.script(shell("cat skills/thread"), say("Done."))
    async with Host(config, skills=["~/project/skills"], os_sandbox=True) as host:
        with suppress(errors.SelectionError):
            await host.run("Try")
    assert [each for each in model.requests if "another host" in str(each.tool_results)] == []


@sandboxed
async def test_steering_a_budget_and_compaction(config, model):
    gate = Gate()
    model.script(wait(gate), shell("true"), say("Steered."))
    async with Host(config, access="full") as host:
        session = host.session("s")
        turn = await session.start("Begin")
        await wait_until(lambda: model.requests)
        assert await turn.steer("Use blue")
        gate.open()
        await turn.wait()
        assert "Use blue" in json.dumps(model.requests[-1].body)
        assert (await session.compact()).status == "completed"
        model.script(shell("touch never"))
        with pytest.raises(errors.BudgetError):
            await session.run("More", max_tool_calls=0)


@sandboxed
async def test_a_steer_right_behind_the_start_is_taken(config, model):
    async with Host(config) as host:
        for _ in range(4):
            model.script(wait(gate := Gate()), say("Steered."))
            turn = await host.session("s").start("Begin")
            assert await turn.steer("Use blue")
            gate.open()
            await turn.wait()


@every
async def test_a_recording_replays_with_no_launcher(config, model, far, home):
    model.script(call("refund", order="7"), say("Done."), partial("Once "), wait(Gate()))
    async with Host(config, tools=[refund], approve=allow, record=home / "wire") as host:
        live = []
        for prompt, stop_at in (("Refund", None), ("Tell a story", "Once ")):
            async with host.session("s").stream(prompt) as turn:
                live.append(await events_of(turn, stop_at))
    far.switch_off()
    ends = [[turn[-1]["result"][key] for key in ("status", "text")] for turn in live]
    again = await replayed(home / "wire")
    assert [[turn[-1]["result"][key] for key in ("status", "text")] for turn in again] == ends
    assert ends[0] == ["completed", "Done."]
    assert model.api_key not in (home / "wire").read_text()


@pytest.mark.parametrize("runtime", [case("claude-cli")])
async def test_a_waiting_turn_gives_its_far_child_to_another_and_goes_on_later(config, model):
    config["harnesses"]["claude-cli"]["maxChildren"] = 1
    config["agents"]["defaults"]["parkSeconds"] = 3600
    model.script(call("refund", order="7"))
    async with Host(config, tools=[refund], approve=DEFER) as host, anyio.create_task_group() as tg:
        tg.start_soon(host.work)
        turn = await host.session("s").submit("Refund order 7")
        [request] = await wait_requests(host, turn)
        assert (await host.session("t").run("Hello")).status == "completed"
        await wait_parked(turn)
        await host.answer(request.id, True)
        assert (await turn.wait()).status == "completed"
        await host.aclose()
    assert "receipt R-7" in json.dumps(model.requests[-1].body)


@pytest.mark.parametrize("runtime", [case("claude-cli")])
async def test_a_turn_that_is_stopped_while_it_waits_for_a_far_child_is_safe(config, model):
    config["harnesses"]["claude-cli"]["maxChildren"] = 1
    model.script(wait(Gate()), say("never"))
    async with Host(config) as host:
        await host.session("s").start("Hold the only child")
        await wait_until(lambda: model.requests)
        async with host.session("t").stream("Wait") as turn:
            async for event in turn:
                if isinstance(event, events.Notice) and "maxChildren" in event.message:
                    await turn.interrupt()
    assert (turn.result.status, turn.result.replay_safe) == ("interrupted", True)


@pytest.mark.parametrize("runtime", ["codex"])
async def test_two_hosts_keep_their_threads_apart_and_an_erasure_waits_for_the_link(
    config, model, far, home
):
    for name in ("ann", "bob"):
        async with Host(config, state_dir=home / name) as host:
            await host.session("s").run(f"I am {name}-the-user")
    unreachable = far.behind(config, launcher=["false"])
    async with Host(unreachable, state_dir=home / "ann") as host:
        await host.session("s").reset()
    assert files_with("ann-the-user", far.state_dir)
    async with Host(config, state_dir=home / "ann") as host:
        await host.sessions()
    assert files_with("ann-the-user", far.state_dir) == []
    assert files_with("bob-the-user", far.state_dir)
