"""The shell blocks of the command, pasted into bash, on real Codex."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

import programs
from cli.support import cli, detach, parsed
from editor.test_clients import wait_for_idle
from harness_host import blocking, tool
from harness_host.testing import say, shell, usage
from manual.pages import Example, runs
from manual.shell import Shell, install, install_new_node, until
from manual.support import EXAMPLES, SHOP, git_repository

pytestmark = pytest.mark.slow

QUESTION = "What does this repository do?"


@runs(lines=Example("sh", "pip install", "harness-host doctor", "harness-host run"))
def test_the_first_steps_need_only_a_key(lines, bash, model):
    bash.run("unset HARNESS_HOST_CONFIG")
    assert bash.run(lines).out.endswith("\nok\n")
    assert [request.prompt for request in model.requests] == [QUESTION]
    assert "exec_command" in model.requests[0].tools  # So it was Codex that asked.


@runs(line=Example("sh", "_HARNESS_HOST_COMPLETE"))
def test_bash_completes_a_command(line, bash):
    bash.run(line)
    function = re.search(r"-F (\S+)", bash.run("complete -p harness-host").out)[1]
    typed = "COMP_WORDS=(harness-host doc) COMP_CWORD=1"
    assert bash.run(f"{typed}; {function} harness-host; echo $COMPREPLY").out == "doctor\n"


@runs(lines=Example("sh", "run - < prompt.txt"))
def test_a_prompt_comes_from_an_argument_a_file_or_a_pipe(lines, bash, model, workspace):
    git_repository(workspace, {"shop.py": "old\n"})
    Path("shop.py").write_text("new\n")
    Path("prompt.txt").write_text("From a file")
    assert bash.run(lines).out == "ok\n" * 3
    first, second, third = (request.prompt for request in model.requests)
    assert (first, second) == (QUESTION, "From a file")
    assert re.fullmatch(r"(?s)Review this change\s+diff --git.*-old\n\+new\s*", third)


@runs(lines=Example("sh", "--credentials keys.py"))
def test_a_worker_takes_each_tenants_key_from_a_file(lines, bash, model):
    bash.run("export KEY_OF_ACME=sk-made-up-for-acme")
    bash.start(lines, ready="ready")
    assert cli("turns", "attach", detach("--session", "acme:42", "Hello")).stdout == "ok\n"
    assert model.requests[0].headers["authorization"] == "Bearer sk-made-up-for-acme"


@runs(submit=Example("sh", "--idempotency-key hook-9"), answer=Example("sh", "requests approve"))
def test_a_detached_turn_refunds_once_it_is_approved(submit, answer, bash, model):
    Path("shop.py").write_text(SHOP)
    bash.run(submit)
    [request] = until(lambda: parsed("requests", "list"))
    assert re.fullmatch(rf"(?s).*{request['id']}.*\nDone.\n", bash.run(answer).out)
    assert model.requests[-1].tool_results == ["Order 7 is refunded."]


@runs(line=Example("sh", "harness-host usage"))
def test_usage_adds_up_one_tenants_tokens(line, bash, model):
    for session, tokens in (("acme:1", 700), ("zeta:1", 5000), ("acme:2", 77)):
        model.script(usage(tokens, 3), say("ok"))
        with blocking.Host() as host:
            host.session(session).run("Hello")
    assert re.search(r"local/gpt-5.5 .*\b777\b", bash.run(line).out)


@runs(lines=Example("sh", "--record bug.jsonl", "--replay bug.jsonl"))
def test_a_recording_is_replayed_without_the_model(lines, bash, model):
    model.script(say("Fixed."))
    assert bash.run(lines).out == "Fixed.\n" * 2
    assert len(model.requests) == 1


@runs(
    line=Example("sh", "harness-host scripted-model"),
    script=Example("json", '"call": "order_status"'),
)
def test_the_scripted_model_plays_its_script_and_logs_it(line, script, bash):
    @tool
    def order_status(order_id: str) -> str:
        """Look up an order."""
        return f"{order_id} is on its way"

    Path("script.json").write_text(script)
    url = bash.start(line, ready="\n").out.splitlines()[0]
    config = {"models": {"providers": {"local": {"baseUrl": f"{url}/v1"}}}}
    with blocking.Host(config, tools=[order_status]) as host:
        assert host.run("Where is order 7?", model="local/m1").text == "It has shipped."
    log = map(json.loads, Path("requests.jsonl").read_text().splitlines())
    assert [request["toolResults"] for request in log] == [[], ["7 is on its way"]]


@pytest.mark.natives
@runs(
    config=Example("json5", "echo_harness.mjs"),
    lines=Example("sh", "harness-host conformance", "--model acme/m1"),
)
def test_the_first_harness_conforms_and_answers(config, lines, bash):
    shutil.copy(EXAMPLES / "echo_harness.mjs", ".")
    Path("config.json5").write_text(config)
    printed = bash.run(lines).out
    assert re.search(r"passed +turn\b", printed)
    assert printed.endswith("\necho: hello\n")


@pytest.mark.natives
@runs(line=Example("sh", "harness-host conformance", "examples/echo_harness"))
def test_the_kit_passes_the_example(line, bash):
    Path("examples").symlink_to(EXAMPLES)
    assert re.search(r"passed +turn\b", bash.run(line).out)


@pytest.mark.natives
@runs(lines=Example("sh", "acpx --agent"))
def test_acpx_runs_one_turn_and_then_a_conversation_that_may_write(lines, model, home):
    install_new_node()
    install("acpx", programs.from_npm("clients", "acpx"))
    # Its daemon would otherwise stay for five minutes.
    Path(".acpxrc.json").write_text('{"ttl": 1}')
    model.script(say("It sells trays."), shell("touch fixed"), say("It passes now."))
    with Shell(Path.cwd()) as bash:
        printed = bash.run(lines).out
    wait_for_idle(home)
    assert re.search("(?s)It sells trays.*It passes now", printed)
    assert Path("fixed").exists()


@runs(settings=Example("json", "agent_servers"))
def test_zeds_settings_start_an_agent_that_may_write(settings, model):
    """The host's own ACP client stands for Zed, which needs a screen."""
    [agent] = json.loads(settings)["agent_servers"].values()
    env = {"HARNESS_HOST_CONFIG": os.environ["HARNESS_HOST_CONFIG"], **agent["env"]}
    harness = {"kind": "acp", "command": [agent["command"], *agent["args"]], "env": env}
    model.script(shell("touch made"), say("Made."))
    with blocking.Host({"harnesses": {"zed": harness}}) as host:
        result = host.run("Make it", runtime="zed", model="local/gpt-5.5", access="full")
    assert (result.text, Path("made").exists()) == ("Made.", True)
