"""`harness-host demo`: one turn with a scripted model, which needs no account."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from harness_host import Host
from harness_host.cli._exit import turn_exit_code
from harness_host.cli._options import examples
from harness_host.cli._print import paint, print_line, print_note
from harness_host.cli._run import run_turn
from harness_host.cli._stage import Stage
from harness_host.testing import ScriptedModel, call, pause, plan, say, shell, think
from harness_protocol.errors import SelectionError
from harness_protocol.script import Step

_PROMPT = "Which orders have not shipped yet?"
_ORDERS = """\
order,item,status
6,kettle,shipped
7,teapot,packing
8,cups,shipped
9,tray,backordered
"""
_STEPS = ("Look at the workspace", "Find the open orders")


@click.command("demo", epilog=examples("harness-host demo", "harness-host demo --verbose"))
def command() -> None:
    """Watch one turn on the real Codex, with a scripted model in place of an account.

    It works in a scratch directory, and reads none of your config, state or logins. With no Codex
    installed, it runs on the embedded runtime.
    """
    for name in ("NO_PROXY", "no_proxy"):  # A proxy could not reach the model on loopback.
        os.environ[name] = "127.0.0.1"
    with TemporaryDirectory(prefix="harness-host-demo-") as folder, ScriptedModel() as model:
        workspace, state = Path(folder, "workspace"), Path(folder, "state")
        workspace.mkdir()
        (workspace / "orders.csv").write_text(_ORDERS)
        host = _choose_host(model, state)
        model.script(*_script(host.select().runtime, pace=0.03 if sys.stderr.isatty() else 0))
        print_line(
            "\n", paint("> ", fg="cyan", bold=True), paint(_PROMPT, bold=True), "\n", err=True
        )
        # Full access, because many containers cannot start a sandbox. It is safe here, since the
        # commands are fixed.
        options = {"workspace": str(workspace), "access": "full"}
        result = run_turn(host, Stage(narrate=True), _PROMPT, options)
    sys.exit(turn_exit_code(result))


def _script(runtime: str, *, pace: float) -> list[Step]:
    def run(line: str) -> Step:
        # Codex's default is a login shell, which would print whatever the user's profile does.
        return call("exec_command", cmd=line, login=False) if runtime == "codex" else shell(line)

    beat = pause(pace * 15)
    return [
        think(
            "The orders should be in a file here. I will look, then filter by status.", pace=pace
        ),
        plan(*_STEPS),
        beat,
        run("ls"),
        plan(*_STEPS, done=1),
        beat,
        run("grep -v shipped orders.csv"),
        plan(*_STEPS, done=2),
        beat,
        say("Two orders are open: 7 (teapot) is packing, and 9 (tray) is backordered.", pace=pace),
    ]


def _choose_host(model: ScriptedModel, state: Path) -> Host:
    host = Host(model.config("codex"), state_dir=state)
    try:
        host.select()
    except SelectionError:
        print_note("Codex is not installed, so this runs on the embedded runtime.")
        print_note("To see it on Codex, install harness-host with its codex extra.")
        print_note("The model's words are scripted. The shell commands are real.")
        return Host(model.config("embedded"), state_dir=state)
    print_note("The model's words are scripted. Codex and its shell commands are real.")
    return host
