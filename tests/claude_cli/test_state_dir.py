"""The real CLI's file tools cannot reach the state directory, which any number of hosts share."""

import re
import subprocess

import pytest

import programs
from claude_cli.support import Approver, only, real_host, watch
from disk import files_in
from harness_host import events
from harness_host.testing import ScriptedModel, call, patch, say, shell
from wire.support import write_json

pytestmark = [pytest.mark.anyio, pytest.mark.natives]


@pytest.mark.parametrize("access", ["read-only", "full"])
async def test_no_file_tool_reaches_the_state_directory(workspace, home, access):
    state = workspace / "our [state], too"
    state.mkdir()
    (state / "hidden.txt").write_text("needle PRIVATE")
    (workspace / "near.txt").write_text("needle near")
    (workspace / "link").symlink_to(state)
    refused = [
        call("Read", file_path=str(state / "hidden.txt")),
        call("Read", file_path="link/hidden.txt"),
        call("Grep", pattern="needle", path="~/workspace/link", output_mode="content"),
        call("Glob", pattern="*", path=str(state)),
        patch(str(workspace / "link" / "new" / "made.txt"), "x"),
        call("Edit", file_path=str(state / "made.txt"), old_string="", new_string="x"),
    ]
    searches = [
        call("Grep", pattern="needle", output_mode="content"),
        call("Grep", pattern="needle", path=str(home), glob="**/*.txt", output_mode="content"),
        call("Glob", pattern="**/*.txt"),
    ]
    through_link = call("Glob", pattern=f"{workspace}/link/*")
    with ScriptedModel(*refused, *searches, through_link, say("ok")) as model:
        options = {"state_dir": state, "access": access, "approve": Approver(True)}
        async with real_host(model, workspace, **options) as host:
            seen, _ = await watch(host.session("s"), "go")
    ends, told = only(events.ToolFinished, seen), model.requests[-1].tool_results
    assert [end.status for end in ends] == ["denied"] * 6 + ["completed"] * 4
    assert ["near.txt" in result for result in told[6:9]] == [True] * 3
    assert [result for result in told if "PRIVATE" in result or "hidden" in result] == []
    assert files_in(state, "made.txt") == []


async def test_a_session_reads_back_its_own_large_result_and_no_other_session_does(home):
    def reply(request):
        if not request.tool_results and request.prompt == "make":
            return shell("yes needle | head -c 300000; echo THE-END")
        if request.tool_results:
            paths.extend(re.findall(r"saved to: (\S+)", request.tool_results[0]))
        first = [shell("unused")] if request.prompt == "make" else []
        grep = call("Grep", pattern="THE-END", path=paths[0], output_mode="content")
        return [*first, call("Read", file_path=paths[0], limit=1), grep, say("ok")]

    paths, ends = [], {}
    with ScriptedModel(default=reply) as model:
        async with real_host(model, home, access="full") as host:
            for prompt in ("make", "pry"):
                seen, _ = await watch(host.session(prompt), prompt)
                ends[prompt] = only(events.ToolFinished, seen)[-2:]
    assert ["needle" in ends["make"][0].output, "THE-END" in ends["make"][1].output] == [True] * 2
    assert [end.status for end in ends["pry"]] == ["denied"] * 2


async def test_a_workspace_inside_the_state_directory_is_usable(home):
    workspace = home / "state" / "workspace"
    workspace.mkdir(parents=True)
    steps = (
        patch(str(workspace / "a.txt"), "needle"),
        call("Grep", pattern="needle"),
        call("Glob", pattern="*"),
        call("Grep", pattern="go", path=".."),
    )
    with ScriptedModel(*steps, say("ok")) as model:
        async with real_host(model, workspace, access="full") as host:
            seen, _ = await watch(host.session("s"), "go")
    ends = only(events.ToolFinished, seen)
    assert [end.status for end in ends] == ["completed"] * 3 + ["denied"]
    assert ["a.txt" in end.output for end in ends[1:3]] == [True] * 2


def test_six_processes_start_at_once_on_a_new_state_directory(home, workspace):
    with ScriptedModel() as model:
        config = write_json(home / "config.json", model.config("claude-cli", programs.claude()))
        argv = [programs.HARNESS_HOST, "run", "--config", config, "--session"]
        runs = [subprocess.Popen([*argv, key, "hi"], cwd=workspace, stdout=-1) for key in "abcdef"]
        assert [(run.communicate()[0], run.returncode) for run in runs] == [(b"ok\n", 0)] * 6
