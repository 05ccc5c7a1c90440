"""What an agent on the far side must not see or do, and what must not leave that machine."""

import pytest

import programs
from disk import files_with
from harness_host import DEFER, Host, errors
from harness_host.testing import Gate, call, say, shell, wait
from launcher.support import make_repository, teller_config, wait_ended
from processes import wait_until
from runtimes.support import CONFIGS, case

pytestmark = [pytest.mark.anyio, pytest.mark.slow, pytest.mark.timeout(300)]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize("runtime", [case("embedded"), case("claude-cli")])
async def test_file_tools_stay_out_of_a_state_that_the_far_side_shares(far, model, runtime):
    (state := far.workspace / ".state").mkdir()
    (private := state / "private").write_text("of another session")
    read = {"embedded": call("read", path=str(private))}
    model.script(read.get(runtime, call("Read", file_path=str(private))), say("Done."))
    config = far.behind(CONFIGS[runtime](model))
    async with Host(config, state_dir=state, workspace="~/project") as host:
        await host.run("Read it")
    [told] = model.requests[-1].tool_results
    assert ("of another session" in told, "state" in told) == (False, True)


async def test_the_diff_leaves_out_a_state_that_the_far_side_shares(far):
    state = make_repository(far.workspace) / ".state"
    async with Host(far.behind(teller_config()), state_dir=state, workspace="~/project") as host:
        result = await host.session("s").run("echo a > made; echo b > .state/b", access="full")
    assert ("+++ b/made" in result.diff, ".state" in result.diff) == (True, False)


async def test_a_far_variable_that_is_no_key_of_ours_garbles_nothing(far, model):
    far.env["POSTGRES_PASSWORD"] = "postgres"
    make_repository(far.workspace)
    model.script(shell("echo image: postgres > compose.yaml"), say("Use postgres."))
    async with Host(far.behind(model.config("embedded")), workspace="~/project") as host:
        result = await host.run("Go", access="full")
    assert (result.text, "+image: postgres" in result.diff) == ("Use postgres.", True)


async def test_a_plain_clients_sandbox_hides_the_adapters_own_config(model, home, workspace):
    (own := home / "adapter.json5").write_text("{} // Its keys")
    (state := home / "adapters-state").mkdir()
    (state / "private").write_text("Its sessions")
    config = model.config("embedded")
    config["models"]["providers"]["local"]["agentRuntime"] = {"id": "served"}
    config["harnesses"]["served"] = {
        "kind": "stdio",
        "command": [programs.HARNESS_HOST, "adapter", "embedded", "--config", str(own)],
        "env": {"HARNESS_HOST_HOME": str(state)},
    }
    model.script(shell(f"cat {own} {state}/private; echo $((6 * 7))"), say("Done."))
    async with Host(config, workspace=workspace, os_sandbox=True) as host:
        await host.run("Try")
    [told] = model.requests[-1].tool_results
    assert [word for word in ("42", "Its keys", "Its sessions") if word in told] == ["42"]


async def test_the_far_sides_key_is_not_stored_with_an_approval(far, model, home):
    key = far.env["OPENAI_API_KEY"] = "sk-of-the-far-side"
    model.script(shell(f"echo {key} > made"), say("Done."))
    config = far.behind(model.config("embedded"))
    host = Host(config, workspace="~/project", access="workspace-write", approve=DEFER)
    async with host, host.session("s").stream("Go") as turn:
        async for event in turn:
            if event.type == "approval_requested":
                await host.answer(event.id, True)
    assert (far.workspace / "made").read_text() == f"{key}\n"
    assert files_with(key, home / "state") == []


async def test_an_adapter_that_thaws_after_its_turn_has_ended_does_nothing(far, model):
    gate = Gate()
    model.script(wait(gate), call("write", path="late", content="x"), say("Done."))
    config = far.behind(model.config("embedded"), silenceSeconds=3)
    async with Host(config, workspace="~/project", access="full") as host:
        turn = await host.session("s").start("Go")
        await wait_until(lambda: model.requests)
        processes = far.processes()
        processes[0].suspend()
        gate.open()
        with pytest.raises(errors.StalledError):
            await turn.wait()
        processes[0].resume()
        await wait_ended(processes)
    assert list(far.workspace.iterdir()) == []
