import json
import os
import signal
import stat
from pathlib import Path

from cli.support import Terminal, cli
from harness_codex.testing import Gate, fail, say, shell, wait

PROMPT = ">\x1b[0m "


def test_piped_each_line_is_a_turn_and_a_failure_does_not_end_it(fake_codex):
    fake_codex.script(say("one"), fail(429), say("three"))
    done = cli("chat", input="a\n\nb\n/bogus\n/etc/hosts is what?\n")
    assert (done.returncode, done.stdout) == (0, "one\nthree\n")
    assert done.stderr.count("error: ") == 2
    assert [turn.prompt for turn in fake_codex.turns] == ["a", "b", "/etc/hosts is what?"]
    assert "one" in fake_codex.turns[-1].texts


def test_piped_the_exit_code_is_that_of_the_last_line(fake_codex):
    fake_codex.script(fail(401))
    assert cli("chat", input="a\n").returncode == 5


def test_new_and_reset_forget_but_keep_the_transcript(fake_codex):
    cli("chat", "--session", "work", input="apple\n/reset\nbanana\n/new\ncherry\n/exit\nunsent\n")
    assert [turn.prompt for turn in fake_codex.turns] == ["apple", "banana", "cherry"]
    assert "apple" not in fake_codex.turns[1].texts
    assert "banana" not in fake_codex.turns[2].texts
    assert len(json.loads(cli("sessions", "list", "--json").stdout)) == 2


def test_model_switches_and_is_stored(fake_codex):
    lines = "a\n/model openai/gpt-5.4\nb\n/model\n/status\n"
    done = cli("chat", "--session", "work", "--model", "openai/gpt-5.2", input=lines)
    assert [turn.model for turn in fake_codex.turns] == ["gpt-5.2", "gpt-5.4"]
    assert "* openai/gpt-5.4\n" in done.stdout
    assert "Model: openai/gpt-5.4\n" in done.stdout
    done = cli("chat", "--session", "work", input="c\n/model default\nd\n")
    assert [turn.model for turn in fake_codex.turns[2:]] == ["gpt-5.4", "gpt-5.5"]


def test_compact_goes_to_the_runtime(fake_codex):
    assert "compacted" in cli("chat", input="a\n/compact\n").stderr
    assert len(fake_codex.params("thread/compact/start")) == 1


def test_help_lists_the_commands(fake_codex):
    listed = {line.split()[0] for line in cli("chat", input="/help\n").stdout.splitlines()}
    assert {"/new", "/reset", "/model", "/status", "/compact", "/help"} <= listed


def test_ctrl_c_interrupts_the_turn_and_not_the_chat(fake_codex):
    fake_codex.script(
        wait(gate := Gate()), say("unsaid"), shell("ls", approval="why"), say("Back.")
    )
    with Terminal("chat") as terminal:
        terminal.expect(PROMPT)
        terminal.type("first\n")
        gate.wait_reached()
        terminal.type("\x03")
        terminal.expect("interrupted")
        terminal.expect(PROMPT)
        terminal.type("second\n")
        terminal.expect("[y/N]")
        terminal.type("y\n")
        terminal.expect("Back.")
        terminal.expect(PROMPT)
        terminal.type("\x04")
        assert terminal.wait() == 0
    assert terminal.text.count("Back.") == 1


def test_history_is_private_and_outlives_the_chat(fake_codex):
    for keys in ("remember me\n", "\x1b[A\n"):
        with Terminal("chat") as terminal:
            terminal.expect(PROMPT)
            terminal.type(keys)
            terminal.expect(" s ")
            terminal.expect(PROMPT)
            terminal.type("/exit\n" if "A" in keys else "\x04")
            assert terminal.wait() == 0
    assert [turn.prompt for turn in fake_codex.turns] == ["remember me"] * 2
    history = Path(os.environ["HARNESS_HOST_HOME"], "chat-history")
    assert stat.S_IMODE(history.stat().st_mode) == 0o600


def typed(session, *messages):
    with Terminal("chat", "--session", session) as terminal:
        for keys in messages:
            terminal.expect(PROMPT)
            terminal.type(keys + "\n")
            terminal.expect("afresh" if keys == "/reset" else " s ")
        terminal.expect(PROMPT)
        terminal.type("\x04")
        assert terminal.wait() == 0


def test_deleting_a_session_erases_its_lines_from_the_history(fake_codex):
    typed("kept", "apple")
    typed("gone", "  zebra café ", "/reset", "\x1b[200~pasted zebra\ranother zebra\x1b[201~")
    history = Path(os.environ["HARNESS_HOST_HOME"], "chat-history")
    assert history.read_text().count("zebra") == 3
    assert cli("sessions", "delete", "gone").returncode == 0
    assert history.read_text().split() == ["apple", "/reset"]
    typed("kept", "\x1b[A\x1b[A")
    assert fake_codex.turns[-1].prompt == "apple"


def test_a_history_that_cannot_be_erased_is_reported_and_the_session_still_goes(fake_codex):
    cli("chat", "--session", "gone", input="zebra\n")
    Path(os.environ["HARNESS_HOST_HOME"], "chat-history").mkdir()
    done = cli("sessions", "delete", "gone")
    assert (done.returncode, "chat-history" in done.stderr) == (0, True)
    assert json.loads(cli("sessions", "list", "--json").stdout) == []


def test_sigterm_ends_the_chat(fake_codex):
    fake_codex.script(wait(gate := Gate()))
    with Terminal("chat") as terminal:
        terminal.expect(PROMPT)
        terminal.type("hi\n")
        gate.wait_reached()
        terminal.process.send_signal(signal.SIGTERM)
        assert terminal.wait() == 130
