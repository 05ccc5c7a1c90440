"""What is resolved, checked and kept on the far side, and what travels there."""

import json
import subprocess
import sys

import anyio
import pytest

import programs
from disk import files_with
from harness_host import Host, errors
from harness_host.testing import fail, say, shell
from harness_protocol import Media
from launcher.support import HERE, make_repository, teller_config
from processes import wait_until

pytestmark = pytest.mark.anyio


async def told(runner, command="true", **options):
    return json.loads((await runner.run(command, **options)).text)


async def test_paths_and_settings_are_resolved_on_the_far_side(far, monkeypatch):
    for name in ("out", "skills"):
        (far.home / name).mkdir()
    (far.home / "mine.py").write_text((HERE / "teller.py").read_text())
    monkeypatch.setenv("SSH_AUTH_SOCK", "/run/agent")
    monkeypatch.setenv("DOCKER_HOST", "unix:///run/docker")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-of-this-machine")
    agent = {"workspace": "~/project", "writable": ["out"], "skills": ["~/skills"]}
    config = teller_config(**agent, access="workspace-write", env={"CACHE": "~/cache"})
    config["models"]["providers"]["local"]["apiKey"] = "sk-of-the-route"
    settings = {
        "command": [sys.executable, "~/mine.py"],
        "env": {"TOKEN": "a secret; $(true)", "DATA": "~/data", "KEPT": "$${HOME}"},
        "config": {"depth": 3},
    }
    async with Host(far.behind(config, **settings)) as host:
        result = await host.run("true", env={"PLAIN": "~/as-it-is"})
        given = json.loads(result.text)
        assert (await told(host, workspace="project/.."))["workspace"] == str(far.home)
        for options, problem in (
            ({"workspace": "~/workspace"}, f"the workspace {far.home}/workspace is not a"),
            ({"writable": ["~/gone"]}, f"writable has '{far.home}/gone'"),
            ({"skills": ["gone"]}, "skills has 'gone'"),
        ):
            with pytest.raises(errors.InputError, match=f"on the far side of python .*: {problem}"):
                await host.run("true", **options)
        with pytest.raises(errors.SelectionError, match="teller cannot run its commands in a sand"):
            await host.run("true", os_sandbox=True)
    assert (result.runtime, result.runtime_version) == ("teller", "1.2.3")
    assert given["workspace"] == str(far.workspace)
    assert (given["writable"], given["skills"]) == ([f"{far.home}/out"], [f"{far.home}/skills"])
    assert given["env"] == {"CACHE": f"{far.home}/cache", "PLAIN": "~/as-it-is"}
    assert (given["config"], given["route"]["apiKey"]) == ({"depth": 3}, "sk-of-the-route")
    variables = [given["environ"][name] for name in settings["env"]]
    assert variables == ["a secret; $(true)", f"{far.home}/data", "${HOME}"]
    [dial] = far.dials
    assert dial["words"] == ["harness-host", "adapter", "teller"]
    assert dial["env"].items() >= {
        ("SSH_AUTH_SOCK", "/run/agent"),
        ("SSH_ASKPASS_REQUIRE", "never"),
    }
    assert "DOCKER_HOST" in dial["env"]
    assert [word for word in ("sk-of", "a secret") if word in json.dumps(dial)] == []
    assert await wait_until(lambda: far.adapters[0].poll() == 0)


async def test_files_and_the_diff_are_those_of_the_far_side(far, home):
    make_repository(home / "project")
    make_repository(home / "plain")
    (far.home / "plain").mkdir()
    make_repository(far.workspace)
    notes = Media(b"Buy milk", "text/plain", "notes.txt")
    async with Host(far.behind(teller_config()), access="full", workspace="~/project") as host:
        session = host.session("s")
        result = await session.run(
            f"cat $READABLE/* > there; touch {home}/project/here", files=[notes]
        )
        [folder] = json.loads(result.text)["readable"]
        assert folder.startswith(f"{far.home}/tmp/")
        assert f"{folder}/1-notes.txt" in json.loads(result.text)["prompt"]
        assert "+Buy milk" in result.diff
        assert "/here" not in result.diff
        later = await session.run("cat $READABLE/*")
        assert (json.loads(later.text)["output"], later.diff) == ("Buy milk", "")
        assert (await host.run("touch made", workspace="~/plain")).diff is None
        await wait_until(lambda: not files_with("Buy milk", far.home / "tmp"))


@pytest.mark.slow
async def test_a_fallback_to_a_runtime_of_this_machine_checks_its_folders_here(far, model, home):
    config = far.behind(model.config("embedded"))
    config["models"]["providers"]["near"] = {"agentRuntime": {"id": "teller"}}
    config["harnesses"] |= teller_config()["harnesses"]
    config["agents"]["defaults"]["model"] = {"primary": "local/m1", "fallbacks": ["near/m1"]}
    model.script(default=fail(401))
    make_repository(far.workspace)
    async with Host(config, workspace="~/project", access="full") as host:
        with pytest.raises(errors.InputError, match=f"^the workspace {home}/project is not") as no:
            await host.run("touch made")
        first = no.value.result.attempts[0].error
        assert (first.kind, first.message[:15], no.value.result.diff) == (
            "auth",
            "on the far side",
            None,
        )
        make_repository(home / "project")
        result = await host.run("echo near > made")
    assert json.loads(result.text)["workspace"] == str(home / "project")
    assert "+near" in result.diff
    assert list(far.state_dir.glob("scratch/*")) == []


@pytest.mark.slow
async def test_a_submitted_turn_keeps_its_paths_as_written(far):
    (far.home / "out").mkdir()
    config = far.behind(teller_config(access="workspace-write"))
    async with Host(config) as web:
        turn = await web.session("s").submit("true", workspace="~/project", writable=["out"])
    assert far.dials == []
    async with Host(config) as worker, anyio.create_task_group() as tasks:
        tasks.start_soon(worker.work)
        given = json.loads((await (await worker.turn(turn.id)).wait()).text)
        await worker.aclose()
    assert (given["workspace"], given["writable"]) == (str(far.workspace), [f"{far.home}/out"])


@pytest.mark.slow
async def test_the_far_sides_own_keys_do_not_reach_the_host(far, model, home):
    key = far.env["OPENAI_API_KEY"] = "sk-of-the-far-side"
    (make_repository(far.workspace) / "key").write_text(key)
    model.script(shell("cat key; cp key copy"), say(f"It is {key}, see s", deltas=9))
    config = far.behind(model.config("embedded"))
    host = Host(config, workspace="~/project", access="full", record=home / "wire")
    async with host, host.session("s").stream("Show the key") as turn:
        deltas = [event.text async for event in turn if event.type == "text_delta"]
    assert "".join(deltas) == turn.result.text == "It is [redacted], see s"
    assert "+[redacted]" in turn.result.diff
    assert key.encode() not in far.said


def test_selection_needs_neither_the_program_nor_the_link(far):
    missing = {"command": ["/opt/only-there/codex"], "launcher": far.launcher}
    host = Host({"harnesses": {"codex": missing, "teller": {"kind": "acp", **missing}}})
    assert (host.select().runtime, host.select().reason) == ("codex", "claimed")
    assert host.select(runtime="teller").execution == "behind a launcher, read-only"
    assert far.dials == []


@pytest.mark.parametrize(
    ("harnesses", "problem"),
    [
        ({"my agent;": {"kind": "acp", "command": "x", "launcher": "ssh box"}}, "use only letters"),
        ({"-v": {"kind": "acp", "command": "x", "launcher": "ssh box"}}, "use only letters"),
        ({"codex": {"launcher": [""]}}, "harnesses.codex.launcher: its first word is empty"),
    ],
)
def test_a_launcher_that_cannot_work_is_refused(harnesses, problem):
    with pytest.raises(errors.ConfigError, match=problem):
        Host({"harnesses": harnesses})


def command(home, config, *words):
    (path := home / "config.json").write_text(json.dumps(config))
    words = [programs.HARNESS_HOST, *words, "--config", path]
    return subprocess.run(words, capture_output=True, text=True, stdin=subprocess.DEVNULL)


@pytest.mark.slow
def test_the_command_takes_folders_that_only_the_far_side_has(far, home):
    config = far.behind(teller_config(workspace="project"))
    ran = command(home, config, "run", "true", "--cwd", "~/project", "--skills", "tmp")
    given = json.loads(ran.stdout)
    assert (given["workspace"], given["skills"]) == (str(far.workspace), [f"{far.home}/tmp"])
    ran = command(home, config, "run", "true", "--cwd", "~/gone")
    assert (ran.returncode, "on the far side of" in ran.stderr) == (2, True)
    id = command(home, config, "run", "true", "--detach", "--session", "s").stdout.strip()

    async def work():
        async with Host(config) as host, anyio.create_task_group() as tasks:
            tasks.start_soon(host.work)
            result = await (await host.turn(id)).wait()
            await host.aclose()
        return json.loads(result.text)

    assert anyio.run(work)["workspace"] == str(far.workspace)


@pytest.mark.slow
def test_doctor_checks_the_launcher_and_the_folders_over_there(far, home):
    def examine(**agent):
        config = far.behind(teller_config(**agent)) | {"plugins": {"deny": ["codex", "claude-cli"]}}
        findings = json.loads(command(home, config, "doctor", "--json").stdout)
        findings = findings["findings"] if isinstance(findings, dict) else findings
        launcher = [each["message"] for each in findings if each["check"] == "launcher"]
        return launcher, [each["message"] for each in findings if each["status"] == "error"]

    [reached], problems = examine(workspace="~/project", skills=["~/tmp"])
    assert (": harness-host 0." in reached, problems) == (True, [])
    [problem] = examine(workspace="~/gone")[1]
    assert f"the workspace {far.home}/gone is not a directory" in problem
    far.switch_off()
    [problem] = examine()[1]
    assert "ConnectionRefusedError" in problem
