"""`run` as a script uses it: on pipes."""

import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

import programs
from cli.support import HOSTILE, assert_inert, cli, configure, start
from harness_codex.testing import (
    FakeCodex,
    Gate,
    call,
    comment,
    empty,
    fail,
    fault,
    flood,
    partial,
    plan,
    question,
    say,
    shell,
    think,
    wait,
)
from harness_host.testing import ScriptedModel

TOOLS = '''
import os
from harness_host import Media, tool

print("loading")

@tool
def order_status(order_id: str) -> str:
    """Look up an order."""
    os.system("echo looking")
    return f"order {order_id} has shipped"

@tool
def chart() -> Media:
    """Draw a chart."""
    return Media(b"12345", "image/png", "chart.png")
'''


@pytest.fixture
def tools(home):
    (home / "tools.py").write_text(TOOLS)
    return home / "tools.py"


def test_piped_it_prints_only_the_answer(fake_codex):
    fake_codex.script(think("hm"), plan("a"), comment("looking"), shell("ls"), say("Hello."))
    done = cli("run", "hi")
    assert (done.returncode, done.stdout, done.stderr) == (0, "Hello.\n", "")


def test_a_pipe_gets_the_answer_exactly(fake_codex):
    fake_codex.script(say(HOSTILE))
    assert cli("run", "hi").stdout == HOSTILE + "\n"


def test_json_is_safe_on_a_terminal_and_loses_nothing(fake_codex):
    fake_codex.script(say(HOSTILE + "订单"))
    printed = cli("run", "--json", "hi").stdout
    assert printed.rstrip("\n").isprintable()
    assert json.loads(printed)["text"] == HOSTILE + "订单"


def test_an_error_is_never_interpreted(fake_codex):
    fake_codex.script(fail(400, message=HOSTILE))
    assert_inert(cli("run", "hi").stderr)


def test_real_codex_answers(codex_command):
    with ScriptedModel(say("Hello.")) as model:
        config = configure(model.config("codex", codex_command))
        done = cli("run", "--config", config, "--json", "hi")
    result = json.loads(done.stdout)
    assert (done.returncode, result["text"], result["runtime"]) == (0, "Hello.", "codex")
    assert model.requests[0].prompt == "hi"


@pytest.mark.natives
def test_an_old_codex_exits_4_naming_both_versions_and_the_program():
    command = programs.codex("0.124.0")
    with ScriptedModel() as model:
        done = cli("run", "--config", configure(model.config("codex", command)), "--json", "hi")
    assert done.returncode == 4
    for message in (done.stderr, json.loads(done.stdout)["error"]["message"]):
        assert all(fact in message for fact in ("0.124.0", "0.125.0", command[0]))
    assert model.requests == []


def test_a_pin_on_a_missing_harness_exits_3_and_spawns_nothing(fake_codex):
    config = fake_codex.config()
    config["agents"]["defaults"]["models"]["openai/gpt-5.5"]["agentRuntime"]["id"] = "absent"
    done = cli("--config", configure(config), "run", "--json", "hi")
    assert (done.returncode, json.loads(done.stdout)["error"]["kind"]) == (3, "selection")
    assert "absent" in done.stderr
    assert fake_codex.launches == []


@pytest.mark.parametrize(
    ("step", "flags", "code", "kind"),
    [
        (say("NO_REPLY"), [], 0, None),
        (fault("self-interrupt"), [], 1, "aborted"),
        (fail(401), [], 5, "auth"),
        (fail(429), [], 6, "rate_limit"),
        (wait(Gate()), ["--timeout", "0.5"], 7, "timeout"),
        (empty(), [], 8, None),
        (fault("crash"), [], 9, "crashed"),
    ],
)
def test_each_ending_has_its_exit_code(fake_codex, step, flags, code, kind):
    fake_codex.script(step)
    done = cli("run", "--json", *flags, "hi")
    error = json.loads(done.stdout)["error"]
    assert (done.returncode, error and error["kind"]) == (code, kind)
    assert ("error: " in done.stderr) == bool(code)


def test_a_failed_turn_prints_no_half_answer(fake_codex):
    fake_codex.script(partial("Half an"), fault("crash"))
    done = cli("run", "hi")
    assert (done.returncode, done.stdout) == (9, "")


@pytest.mark.parametrize(
    ("words", "kind"),
    [
        (["--config", "missing.json5", "hi"], "config"),
        (["--access", "all", "hi"], "input"),
        (["--no-such-flag", "hi"], "input"),
        (["--image", "missing.png", "hi"], "input"),
        (["--output-schema", __file__, "hi"], "input"),
        (["--timeout", "-1", "hi"], "input"),
        (["--session", "", "hi"], "input"),
        (["two", "words"], "input"),
        (["\udcff"], "input"),
        (["-"], "input"),
        ([], "input"),
    ],
)
def test_json_prints_a_result_even_for_bad_input(fake_codex, words, kind):
    done = cli("run", *words, "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["status"], result["error"]["kind"]) == (2, "failed", kind)
    assert fake_codex.launches == []


def test_jsonl_prints_every_event_and_ends_once(fake_codex):
    fake_codex.script(think("hm"), shell("ls"), say("Hello."))
    seen = [json.loads(line) for line in cli("run", "--jsonl", "hi").stdout.splitlines()]
    types = [event["type"] for event in seen]
    assert (types[0], types.index("turn_ended")) == ("turn_started", len(types) - 1)
    assert {"reasoning_delta", "tool_started", "tool_finished", "text_delta"} <= set(types)
    assert seen[-1]["result"]["text"] == "Hello."


def test_jsonl_ends_even_when_no_turn_began():
    event = json.loads(cli("run", "--jsonl", "--config", "missing.json5", "hi").stdout)
    assert (event["type"], event["result"]["error"]["kind"]) == ("turn_ended", "config")


def test_the_flags_reach_the_runtime(fake_codex, workspace):
    (workspace / "a.png").write_bytes(b"\x89PNG...")
    flags = ["--model=openai/gpt-5.4", "--runtime=codex", "--access=full", "--thinking=high"]
    files = ["--cwd", workspace, "--image", workspace / "a.png", "--record", workspace / "wire"]
    assert cli("run", *flags, *files, "hi").returncode == 0
    sent = json.dumps(fake_codex.params("thread/start") + fake_codex.params("turn/start"))
    for fact in ('"gpt-5.4"', "dangerFullAccess", '"high"', str(workspace), "data:image/png"):
        assert fact in sent
    assert "turn/start" in (workspace / "wire").read_text()


@pytest.mark.slow
def test_an_output_schema_is_enforced(fake_codex, home):
    (home / "schema.json").write_text('{"type": "object", "required": ["n"]}', "utf-8-sig")
    fake_codex.script(say('{"n": 1}'), say("{}"))
    words = ("run", "--output-schema", home / "schema.json", "hi")
    assert json.loads(cli(*words).stdout) == {"n": 1}
    assert ((done := cli(*words)).returncode, done.stdout) == (8, "")


@pytest.mark.parametrize(("words", "prompt"), [(["-"], "é"), (["Review", "-"], "Review\n\né")])
def test_a_dash_reads_stdin(fake_codex, words, prompt):
    assert cli("run", *words, input="é\n").stderr == ""
    assert fake_codex.turns[0].prompt == prompt


@pytest.mark.parametrize("words", [["run", "-"], ["chat"]])
def test_a_byte_order_mark_is_no_part_of_the_prompt(fake_codex, words):
    cli(*words, input="\ufeffhi\n")
    assert fake_codex.turns[0].prompt == "hi"


def test_stdin_that_is_not_text_is_refused(fake_codex):
    done = cli("run", "-", input=b"ok\xff")
    assert done.returncode == 2
    assert "not UTF-8" in done.stderr


def test_an_endless_stdin_is_refused(fake_codex):
    with open("/dev/zero") as endless:
        assert cli("run", "-", stdin=endless).returncode == 2


@pytest.mark.parametrize("waiting", [b"", b"a diff"])
def test_it_never_waits_on_stdin_but_warns_of_unread_input(fake_codex, waiting):
    reader, writer = os.pipe()
    with open(reader) as stdin, open(writer, "wb", buffering=0) as still_open:
        still_open.write(waiting)
        done = cli("run", "hi", stdin=stdin)
    assert (done.stdout, fake_codex.turns[0].prompt) == ("ok\n", "hi")
    assert ("stdin has input" in done.stderr) == bool(waiting)


@pytest.mark.parametrize("flags", [[], ["--jsonl"]])
def test_a_closed_stdout_is_quiet(fake_codex, flags):
    fake_codex.script(flood(1000))
    with start("run", *flags, "hi") as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 1


@pytest.mark.parametrize(
    ("redirection", "ending"),
    [("<&- 2>&-", (0, "ok\n", "")), ("> /dev/full", (1, "", "error: cannot write to stdout"))],
)
def test_closed_and_full_streams_are_no_crash(fake_codex, redirection, ending):
    line = ["sh", "-c", f'"$0" run hi {redirection}', programs.HARNESS_HOST]
    done = subprocess.run(line, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.rpartition(":")[0]) == ending


@pytest.mark.parametrize(
    ("mode", "decision"), [("ask", "decline"), ("never", "decline"), ("always", "accept")]
)
def test_with_no_terminal_only_always_approves(fake_codex, mode, decision):
    fake_codex.script(shell("rm x", approval="to tidy"), say("done"))
    done = cli("run", "--approve", mode, "hi")
    assert [answer.result["decision"] for answer in fake_codex.answers] == [decision]
    assert ("no terminal" in done.stderr) == (mode == "ask")


def test_with_no_terminal_a_question_goes_unanswered(fake_codex):
    fake_codex.script(question("Which?", "red", "blue"), say("done"))
    done = cli("run", "hi")
    assert (done.stdout, done.stderr.count("no terminal")) == ("done\n", 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_interrupts_cleanly(fake_codex, number):
    fake_codex.script(wait(gate := Gate()))
    with start("run", "--json", "hi") as process:
        gate.wait_reached()
        process.send_signal(number)
        stdout, stderr = process.communicate()
    assert (process.returncode, json.loads(stdout)["status"], stderr) == (130, "interrupted", b"")
    assert len(fake_codex.params("turn/interrupt")) == 1
    assert not psutil.pid_exists(fake_codex.launches[0].pid)


def test_a_tool_file_is_loaded_and_what_it_prints_is_not_the_answer(fake_codex, tools):
    fake_codex.script(call("order_status", order_id="7"), say("Shipped."))
    done = cli("run", "--tools", tools, "--tools", tools, "hi")
    assert (done.stdout, done.stderr) == ("Shipped.\n", "loading\nlooking\n")
    assert "order 7 has shipped" in str(fake_codex.answers[0].result)


def test_media_is_mentioned(fake_codex, tools):
    fake_codex.script(call("chart"), say("Here."))
    assert "chart.png (image/png, 5 bytes)" in cli("run", "--tools", tools, "hi").stderr


@pytest.mark.parametrize(
    ("source", "fact"),
    [
        ("x = 1", "has no tools"),
        ("def broken(", "SyntaxError"),
        ("\nimport no_such_module", "line 2: ModuleNotFoundError"),
        ("raise SystemExit(0)", "line 1: SystemExit"),
    ],
)
def test_a_bad_tool_file_is_named(fake_codex, tools, source, fact):
    tools.write_text(source)
    done = cli("run", "--tools", tools, "hi")
    assert done.returncode == 2
    assert str(tools) in done.stderr
    assert fact in done.stderr


def test_verbose_shows_the_selection_and_the_childs_stderr():
    with FakeCodex(fault="exit-at-start") as fake:
        done = cli("--verbose", "run", "--config", configure(fake.config()), "hi")
    assert "agent harness selected" in done.stderr
    assert 'runtime="codex"' in done.stderr
    assert "debug: harness_protocol.stderr: " in done.stderr


def test_log_json_has_one_flat_selection_record(fake_codex):
    done = cli("run", "--log-json", "hi")
    records = [json.loads(line) for line in done.stderr.splitlines()]
    [record] = [r for r in records if r["logger"] == "harness_host.selection"]
    assert (record["message"], record["runtime"]) == ("agent harness selected", "codex")
    assert done.stdout == "ok\n"


def test_a_warning_is_shown_once(fake_codex, monkeypatch):
    monkeypatch.setenv("OPENCLAW_AGENT_RUNTIME", "embedded")
    [line] = cli("run", "hi").stderr.splitlines()
    assert line.startswith("warning: ")
    assert "OPENCLAW_AGENT_RUNTIME" in line


def test_agent_end_has_run_when_the_command_exits(fake_codex):
    capture = Path.home() / "runs.jsonl"
    config = configure({**fake_codex.config(), "researchCapture": str(capture)})
    assert cli("run", "--config", config, "hi").returncode == 0
    assert len(capture.read_text().splitlines()) == 1


def test_ctrl_c_while_reading_the_prompt_still_gives_a_result(fake_codex):
    with start("run", "--json", "-", stdin=subprocess.PIPE) as process:
        process.stdin.write(b"x" * 2**20)  # More than a pipe holds, so the command is reading.
        process.stdin.flush()
        process.send_signal(signal.SIGINT)
        stdout, _ = process.communicate()
    assert (process.returncode, json.loads(stdout)["status"]) == (130, "interrupted")
