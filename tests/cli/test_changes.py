"""How the command shows a turn's changed files, its cost and its subagents."""

import subprocess
import sys

import click
import pytest

from cli.support import Terminal, cli, configure, parsed

pytestmark = pytest.mark.slow

# Its prompt is a shell command, which it runs as the tool call of a subagent and then its own.
DOER = """
import subprocess
from harness_protocol import *

class Doer(Harness):
    id, version = "doer", "1.0"
    contract = Contract(access=ACCESS_LEVELS, native_tools=True)

    def supports(self, route, *, pinned):
        return Support(True)

    async def run(self, attempt, host):
        for id, subagent in (("one", "x9"), ("two", "y7"), ("three", "x9"), ("own", None)):
            host.emit(events.ToolStarted(id, "exec", title=id, subagent=subagent))
            host.emit(events.ToolFinished(id))
        subprocess.run(["bash", "-c", attempt.prompt], cwd=attempt.workspace, check=True)
        host.emit(events.Usage(input_tokens=10, output_tokens=2, cost_usd=0.0125))
        host.emit(events.Message("m", "Done."))
        return AttemptResult()

serve(Doer())
"""
EDIT = r"printf 'a\n++ b\ndiff --git a/x b/x\n' > kept; rm old; printf '\0' > 'a b/b.bin'; : > nil"
HOSTILE_FILE = r"printf '\e]0;owned\a\n' > $'é\e[2J\n  added    \"x\"\u202e'"


@pytest.fixture(autouse=True)
def repository(home, workspace, monkeypatch):
    (home / "doer.py").write_text(DOER)
    command = [sys.executable, str(home / "doer.py")]
    harnesses = {"doer": {"kind": "stdio", "command": command, "providers": ["acme"]}}
    agent = {"model": "acme/m1", "access": "full"}
    config = configure({"harnesses": harnesses, "agents": {"defaults": agent}})
    monkeypatch.setenv("HARNESS_HOST_CONFIG", config)
    monkeypatch.chdir(workspace)
    setup = "git init -q; mkdir 'a b'; printf 'a\\n-- b\\n' > kept; echo x > old; git add ."
    subprocess.run(["sh", "-ec", setup], check=True)


def test_the_changed_files_and_the_cost_stay_out_of_stdout():
    done = cli("run", "--session", "s", EDIT)
    listed = [
        "Changed 4 files",
        "  added    a b/b.bin  binary",
        "  modified kept  +2 -1",
        "  added    nil",
        "  deleted  old  +0 -1",
    ]
    assert (done.stdout, done.stderr.splitlines()) == ("Done.\n", [*listed, "Cost: $0.0125"])
    [turn] = parsed("sessions", "turns", "s")
    assert "\n".join(listed) in cli("turns", "show", turn["turnId"]).stdout
    assert cli("run", "true").stderr == "Cost: $0.0125\n"
    assert "1 file\n  modified kept  +1 -3\n" in cli("run", "ln -sf nil kept").stderr
    assert cli("run", "--json", "touch more").stderr == ""


def test_a_long_list_is_cut():
    lines = cli("run", "touch f{1..30}").stderr.splitlines()
    assert (lines[0], len(lines), lines[-2]) == ("Changed 30 files", 23, "  and 10 more")


def test_a_terminal_shows_subagents_and_keeps_names_and_diffs_as_text():
    with Terminal("chat", "--session", "s") as terminal:
        terminal.expect("/help")
        terminal.type(HOSTILE_FILE + "\n")
        terminal.expect("$0.0125")
        terminal.type("/diff\n")
        terminal.expect(r"+\x1b]0;owned\x07")
        terminal.type("/exit\n")
        assert terminal.wait() == 0
    assert not any(raw in terminal.text for raw in ("\x1b]0", "\x1b[2J", "\u202e"))
    shown = click.unstyle(terminal.text)
    assert r'  added    é\x1b[2J\n  added    "x"\u202e  +1 -0' in shown
    for line in ("[subagent 1] $ one", "[subagent 2] $ two", "[subagent 1] $ three", "$ own"):
        assert f"✓ {line}" in shown
    assert cli("sessions", "show", "s").stdout.count("tool [subagent]\n") == 3


def test_diff_prints_a_patch_that_applies_even_in_a_later_chat(workspace):
    cli("chat", "--session", "s", input="echo y > old\ntrue\n")
    first, _ = parsed("sessions", "turns", "s")
    done = cli("chat", "--session", "s", input=f"/diff\n/diff {first['turnId']}\n")
    assert "changed no files" in done.stderr
    subprocess.run(["git", "apply", "--reverse"], input=done.stdout.encode(), check=True)
    assert (workspace / "old").read_text() == "x\n"
    assert "git workspace" in cli("chat", "--cwd", "..", input="true\n/diff\n").stderr


def test_usage_counts_this_session_and_no_other():
    for session in ("s", "s2"):
        cli("run", "--session", session, "true")
    done = cli("chat", "--session", "s", input="true\n/usage\n")
    row = done.stdout.splitlines()[-1].split()
    assert (row[0], row[1], row[-1]) == ("acme/m1", "20", "$0.0250")
