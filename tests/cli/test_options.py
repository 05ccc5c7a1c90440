"""The flags for what a turn asks of its runtime, in each command that takes them."""

import json
import sys

import pytest

from cli.support import cli, configure, detach, parsed, worker
from durable.support import on_disk
from harness_host.testing import ScriptedModel, call, say, usage

pytestmark = pytest.mark.slow

DEFAULTS = {
    "project_instructions": True,
    "os_sandbox": False,
    "network": None,
    "writable": [],
    "env": {},
    "skills": [],
    "max_tokens": None,
    "max_tool_calls": None,
}
# It answers with the options that it was given.
MIRROR = f"""
import json
from harness_protocol import *

NAMES = {list(DEFAULTS)}

class Mirror(Harness):
    id, version = "mirror", "1.0"
    contract = Contract(access=ACCESS_LEVELS, **dict.fromkeys(NAMES, True))

    def supports(self, route, *, pinned):
        return Support(True)

    async def run(self, attempt, host):
        host.emit(events.Message("m", json.dumps({{n: getattr(attempt, n) for n in NAMES}})))
        return AttemptResult()

serve(Mirror())
"""
KEYS = '''
from harness_host import tool
print("loading")

@tool
def look() -> str:
    """Look."""
    return "seen"

async def credentials(turn):
    return {"acme": "sk-of-" + "acme-0123", "own": None}[turn.session]
'''


@pytest.fixture
def mirror(home, monkeypatch):
    """Makes the mirror every command's runtime, with these settings of the agent."""

    def mirror(**agent):
        harness = {"kind": "stdio", "command": [sys.executable, "mirror.py"], "providers": ["acme"]}
        defaults = {"model": "acme/m1", "access": "workspace-write", **agent}
        config = {"harnesses": {"mirror": harness}, "agents": {"defaults": defaults}}
        monkeypatch.setenv("HARNESS_HOST_CONFIG", configure(config))

    (home / "mirror.py").write_text(MIRROR)
    for name in ("out", "more", "skill"):
        (home / name).mkdir()
    (home / "skill/SKILL.md").write_text("---\nname: skill\ndescription: A skill.\n---\n")
    monkeypatch.chdir(home)
    return mirror


@pytest.fixture
def model(monkeypatch, home):
    with ScriptedModel() as model:
        monkeypatch.setenv("HARNESS_HOST_CONFIG", configure(model.config("embedded")))
        (home / "keys.py").write_text(KEYS)
        monkeypatch.chdir(home)
        yield model


def through(command, *flags):
    """The answer to one turn, where `command` is given the flags."""
    if command == "run":
        return cli("run", *flags, "hi").stdout
    if command == "chat":
        return cli("chat", *flags, input="hi\n").stdout
    turn = detach(*(flags if command == "detach" else ()), "hi")
    with worker(*(flags if command == "worker" else ())):
        return cli("turns", "attach", turn).stdout


@pytest.mark.parametrize("command", ["run", "chat", "detach", "worker"])
def test_each_flag_reaches_the_runtime(mirror, home, command):
    mirror()
    flags = "--no-project-instructions --os-sandbox --no-network --writable out --writable more"
    flags += " --skills skill --max-tokens 900 --max-tool-calls 0 --env EMPTY= --env"
    assert json.loads(through(command, *flags.split(), "ODD=a='$b'\nc")) == {
        "project_instructions": False,
        "os_sandbox": True,
        "network": False,
        "writable": [str(home / "out"), str(home / "more")],
        "env": {"EMPTY": "", "ODD": "a='$b'\nc"},
        "skills": [str(home / "skill")],
        "max_tokens": 900,
        "max_tool_calls": 0,
    }


def test_a_flag_outranks_the_agent_and_one_that_is_left_out_does_not(mirror, home):
    lists = {"writable": [str(home / "out")], "skills": [str(home / "skill")], "env": {"A": "1"}}
    mirror(projectInstructions=False, osSandbox=True, network=False, maxTokens=5, **lists)
    agents = DEFAULTS | lists | {"max_tokens": 5}
    switches = {"project_instructions": False, "os_sandbox": True, "network": False}
    assert json.loads(through("run")) == agents | switches
    flags = "--project-instructions --no-os-sandbox --network --env B=2 --writable more"
    given = {"network": True, "env": {"A": "1", "B": "2"}, "writable": [str(home / "more")]}
    assert json.loads(through("run", *flags.split())) == agents | given


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run hi --writable gone", "'gone' does not exist"),
        ("run hi --detach --skills keys.py", "is a file"),
        ("run hi --max-tokens -1", "--max-tokens"),
        ("run hi --env hunter2", "NAME=VALUE"),
        ("run hi --file gone.pdf", "'gone.pdf' does not exist"),
        ("run hi --writable . --access read-only", "workspace-write"),
        ("run hi --detach --credentials keys.py", "give --credentials to `harness-host worker`"),
        ("run hi --credentials /dev/null", "no function named credentials"),
        ("chat --env 1A=hunter2", "bad name at '1A'"),
        ("worker --env =hunter2", "bad name"),
    ],
)
def test_a_bad_value_is_refused_before_anything_runs(model, words, cause):
    done = cli(*words.split())
    assert (done.returncode, done.stdout, model.requests) == (2, "", [])
    assert cause in done.stderr
    assert "hunter2" not in done.stderr


def test_a_file_reaches_the_model_even_after_a_detach(model, home):
    (home / "sales.csv").write_text("month,sum\nMay,4217\n")
    turn = detach("--file", "sales.csv", "Sum it")
    (home / "sales.csv").unlink()
    with worker():
        assert cli("turns", "attach", turn).returncode == 0
    assert "May,4217" in model.requests[0].prompt


@pytest.mark.parametrize("flag", ["--max-tokens", "--max-tool-calls"])
def test_a_turn_past_its_budget_exits_7(model, flag):
    model.script(usage(50, 5), call("look"), call("look"), say("Unsaid."))
    done = cli("run", "--tools", "keys.py", flag, 1, "hi")
    assert (done.returncode, done.stdout) == (7, "")
    assert flag.removeprefix("--").replace("-", "_") in done.stderr


def test_credentials_give_each_turn_its_key_and_a_failure_uses_none(model, home):
    flags = ("--credentials", "keys.py", "--tools", "keys.py", "--verbose", "--session")
    ran = cli("run", *flags, "acme", "hi")
    assert (ran.stdout, ran.stderr.count("loading")) == ("ok\n", 1)
    assert cli("chat", *flags, "own", input="hi\n").returncode == 0
    assert cli("run", *flags, "stranger", "hi").returncode == 5
    turn = detach("--session", "acme", "hi")
    with worker("--credentials", "keys.py"):
        assert parsed("turns", "attach", turn)["status"] == "completed"
    used = ["sk-of-acme-0123" in str(request.headers) for request in model.requests]
    assert used == [True, False, True]
    assert "sk-of-acme" not in ran.stderr
    assert b"sk-of-acme" not in on_disk(home)
