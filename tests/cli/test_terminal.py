"""`run` as a person uses it: on a terminal."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import click
import psutil
import pytest

from cli.support import HOSTILE, Terminal, assert_inert, configure
from harness_codex.testing import (
    Gate,
    call,
    comment,
    fault,
    partial,
    patch,
    plan,
    question,
    say,
    shell,
    think,
    wait,
)

BLOCKING_TOOL = '''
import os, time
from harness_host import tool

@tool
async def block() -> str:
    """Hold the event loop."""
    os.write(2, b"blocking")
    time.sleep(600)
'''

TALKING_TOOL = '''
import logging
from harness_host import tool

@tool
async def talk() -> str:
    """Write to stderr."""
    logging.getLogger("harness_host").debug("\\x1b[31mred\\x1b[0m " + "word " * 100)
    print("[/nope] :smile:", end="", flush=True)
    return "said"
'''

# A harness with the questions that Codex cannot be scripted to ask.
ASKER = """
from harness_protocol import *

class Asker(Harness):
    id, version = "asker", "1.0"
    contract = Contract(access=ACCESS_LEVELS, questions=True)

    def supports(self, route, *, pinned):
        return Support(True)

    async def run(self, attempt, host):
        if attempt.prompt == "secret":
            question = Question(id="q", question="Password?", is_secret=True)
        else:
            question = Question(id="q", question="Colour?", options=(Option("red"),))
        answer = (await host.ask([question]))["q"][0][::-1]
        host.emit(events.Message("m", f"got {answer}"))
        return AttemptResult()

serve(Asker())
"""


@pytest.fixture
def asker(home):
    (home / "asker.py").write_text(ASKER)
    harness = {"kind": "stdio", "command": [sys.executable, str(home / "asker.py")]}
    config = {"harnesses": {"asker": {**harness, "providers": ["acme"]}}}
    return ("run", "--config", configure(config), "--model", "acme/m1")


def decisions(fake):
    return [answer.result["decision"] for answer in fake.answers]


def test_it_shows_the_work_while_it_waits_and_the_answer_once(fake_codex):
    working, speaking = Gate(), Gate()
    fake_codex.script(
        think("Let me think."),
        shell("ls", output="a.txt\n"),
        shell("make", exit_code=2),
        plan("Look", "Fix", "Test", done=1),
        wait(working),
        partial("Streamed "),
        wait(speaking),
        say("answer."),
    )
    with Terminal("run", "hi") as terminal:
        terminal.expect("Test")
        terminal.expect("Working")
        working.open()
        terminal.expect("Streamed ")
        speaking.open()
        assert terminal.wait() == 0
    shown = click.unstyle(terminal.text)
    for line in ("✓ $ ls", "a.txt", "✗ $ make  exit 2", "✓ Look", "▸ Fix", "○ Test"):
        assert line in shown
    assert "\x1b[2;3mLet me think." in terminal.text
    assert (shown.count("Streamed"), shown.count("Streamed answer.")) == (1, 1)


def test_with_stdout_redirected_the_answer_goes_only_there(fake_codex, home):
    fake_codex.script(comment("Looking."), shell("ls"), say("The answer."))
    with Terminal("run", "hi", shell=f'"$@" > {home}/out') as terminal:
        assert terminal.wait() == 0
    assert (home / "out").read_text() == "The answer.\n"
    assert "Looking." in terminal.text
    assert "The answer." not in terminal.text


def test_retried_text_is_marked(fake_codex):
    fake_codex.script(partial("Wrong"), fault("retry"), say("Right."))
    with Terminal("run", "hi") as terminal:
        assert terminal.wait() == 0
    assert re.search("Wrong.*withdrawn.*Right", terminal.text, re.DOTALL)


@pytest.mark.parametrize(
    "step",
    [
        say(HOSTILE),
        think(HOSTILE),
        plan(HOSTILE),
        shell("ls", output=HOSTILE),
        shell(HOSTILE),
    ],
    ids=["answer", "reasoning", "plan", "output", "command"],
)
def test_nothing_from_the_model_is_interpreted(fake_codex, step):
    fake_codex.script(step)
    with Terminal("run", "hi") as terminal:
        assert terminal.wait() == 0
    assert_inert(terminal.text)


def test_no_color_is_obeyed(fake_codex):
    fake_codex.script(think("hm"), plan("a"), shell("ls", approval="why"), say("done"))
    with Terminal("run", "hi", NO_COLOR="1") as terminal:
        terminal.expect("[y/N]")
        terminal.type("y\n")
        assert terminal.wait() == 0
    assert not re.search(r"\x1b\[[0-9;]*m", terminal.text)


@pytest.mark.parametrize(
    ("keys", "decision"), [("y\n", "accept"), ("\n", "decline"), ("\x04", "decline")]
)
def test_an_approval_shows_the_whole_command_and_defaults_to_no(fake_codex, keys, decision):
    fake_codex.script(shell(f"{HOSTILE}\nsecond line", approval="to tidy up"), say("done"))
    with Terminal("run", "hi") as terminal:
        for text in ("to tidy up", r"d\re", "second line", "[y/N]"):
            terminal.expect(text)
        terminal.type(keys)
        assert terminal.wait() == 0
    assert_inert(terminal.text)
    assert decisions(fake_codex) == [decision]


def test_what_was_typed_earlier_approves_nothing(fake_codex):
    fake_codex.script(wait(gate := Gate()), shell("rm x", approval="why"), say("done"))
    with Terminal("run", "hi") as terminal:
        terminal.type("yes\n")
        terminal.expect("yes")
        gate.open()
        terminal.expect("[y/N]")
        terminal.type("n\n")
        assert terminal.wait() == 0
    assert decisions(fake_codex) == ["decline"]


def test_it_asks_on_the_terminal_when_the_prompt_came_by_pipe(fake_codex):
    fake_codex.script(shell("rm x", approval="why"), say("done"))
    with Terminal("run", "-", shell='echo hi | "$@"') as terminal:
        terminal.expect("[y/N]")
        terminal.type("y\n")
        assert terminal.wait() == 0
    assert decisions(fake_codex) == ["accept"]


def test_an_approval_shows_the_diff(fake_codex):
    fake_codex.script(patch("notes.txt", "new\n"), say("done"))
    with Terminal("run", "hi") as terminal:
        for text in ("notes.txt", "+new", "[y/N]"):
            terminal.expect(text)
        terminal.type("y\n")
        assert terminal.wait() == 0
    assert decisions(fake_codex) == ["accept"]


def test_an_open_prompt_ends_when_the_runtime_dies(fake_codex):
    fake_codex.script(shell("rm x", approval="why"))
    with Terminal("run", "hi") as terminal:
        terminal.expect("[y/N]")
        psutil.Process(fake_codex.launches[0].pid).kill()
        assert terminal.wait() == 9


def test_a_question_is_answered_by_number(fake_codex):
    fake_codex.script(question("Which colour?", "red", "blue"), say("done"))
    with Terminal("run", "hi") as terminal:
        terminal.expect("2. blue")
        terminal.expect("Answer:")
        terminal.type("2\n")
        assert terminal.wait() == 0
    assert '["blue"]' in json.dumps(fake_codex.answers[0].result)


def test_an_answer_that_is_no_choice_is_asked_for_again(asker):
    with Terminal(*asker, "colour") as terminal:
        terminal.expect("Answer:")
        terminal.type("7\n")
        terminal.expect("not one of the choices")
        terminal.type("1\n")
        terminal.expect("got der")


def test_a_secret_is_not_echoed(asker):
    with Terminal(*asker, "secret") as terminal:
        terminal.expect("(hidden)")
        terminal.type("hunter2\n")
        assert terminal.wait() == 0
        assert terminal.echoes
    assert "got 2retnuh" in terminal.text
    assert "hunter2" not in terminal.text


def test_ctrl_c_at_a_secret_prompt_interrupts_and_restores_echo(asker):
    with Terminal(*asker, "secret") as terminal:
        terminal.expect("(hidden)")
        assert not terminal.echoes
        terminal.type("\x03")
        assert terminal.wait() == 130
        assert terminal.echoes


def test_a_second_signal_leaves_even_a_blocked_loop(fake_codex, home):
    (home / "tools.py").write_text(BLOCKING_TOOL)
    fake_codex.script(wait(gate := Gate()), call("block"))
    with Terminal("run", "--json", "--tools", home / "tools.py", "hi") as terminal:
        terminal.expect("Working")
        gate.open()
        terminal.expect("blocking")
        child = psutil.Process(fake_codex.launches[0].pid)
        terminal.process.send_signal(signal.SIGINT)
        # While that one is pending, Linux gives another to a thread that cannot wake the main one.
        status = Path(f"/proc/{terminal.process.pid}/status")
        while not re.search(r"ShdPnd:\s+0+\n", status.read_text()):
            os.sched_yield()
        terminal.process.send_signal(signal.SIGTERM)  # Two of one kind could merge.
        assert terminal.wait() == 130
    assert '"status": "interrupted"' in terminal.text
    assert terminal.text.rindex("\x1b[?25h") > terminal.text.rindex("\x1b[?25l")  # The cursor.
    child.wait(10)


@pytest.mark.parametrize(
    ("flag", "start"), [("--verbose", "harness_host: red "), ("--log-json", r"red\u001b[0m ")]
)
def test_logs_and_prints_pass_the_spinner_unchanged(fake_codex, home, flag, start):
    (home / "tools.py").write_text(TALKING_TOOL)
    fake_codex.script(wait(gate := Gate()), call("talk"), say("done"))
    with Terminal("run", flag, "--tools", home / "tools.py", "hi") as terminal:
        terminal.expect("Working")
        gate.open()
        assert terminal.wait() == 0
    assert start + "word " * 99 in terminal.text
    assert "[/nope] :smile:" in terminal.text


def test_windows_line_ends_are_line_ends(fake_codex):
    fake_codex.script(say("one\r\ntwo", deltas=1))
    with Terminal("run", "hi") as terminal:
        assert terminal.wait() == 0
    assert "one\r\ntwo" in terminal.text
