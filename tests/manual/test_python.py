"""Each Python block, as a program of its own, on real Codex unless it brings a double."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness_host.testing import fail, question, say, shell
from manual.pages import Example, runs
from manual.shell import alias
from manual.support import git_repository
from programs import ROOT

pytestmark = pytest.mark.slow

APPS = Example("python", "FastAPI(")  # test_web.py serves these.
HARNESS = Example("python", "serve(Echo())")
BATCH = Example("python", 'Path("repos")')
HANDLERS = Example("python", "approve=approve, ask=ask")
HOOK = Example("python", "only CI may push")
OPTIONS = Example("python", "result.usage.cost_usd")
ONE_HOST = Example("python", "def post_message(")

# All that an example prints, by a phrase of its code. The others have assertions of their own.
PRINTS = {
    'Where is order 7?") as turn': "ok",
    "host.answer(event.id, True)": "Done.\n",
    "What is in this directory?": "embedded I have looked around.\n",
    "Name a prime number.": r"ok \d+\n",
    "credentials=key_of": "ok\n",
    "with blocking.Host(": "refunding 7\nDone.",
    'host.search("ada")': "resumed ok\nsupport-42 user My name is Ada.\n",
    "session.rewind(": "",
    '"asked_on"': r'\{"id": ?7, ?"state": ?"shipped", ?"asked_on": ?"web"\}\nIt has shipped.\n',
    "result.output.reasons": r"\['No tests.'\]\n",
    "ConsoleSpanExporter": r'(?s).*"name": "chat gpt-5.5".*"name": "invoke_agent".*',
}


def run(code, status=0):
    Path("example.py").write_text(code)
    runner = ["-m", "pytest", "-q", "-p", "no:hypothesispytest"] if "def test_" in code else []
    ran = subprocess.run(
        [sys.executable, *runner, "example.py"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert (ran.returncode, ran.stderr) == (status, ""), ran.stdout
    return ran.stdout


@runs(code=Example("python", but=[APPS, HARNESS, BATCH, HANDLERS, HOOK, OPTIONS, ONE_HOST]))
def test_an_example_does_what_it_shows(code, model, workspace):
    # This is the name that the pages give to the reader's own harness.
    alias(workspace / "my-harness", sys.executable, ROOT / "examples/echo_harness.py")
    printed = run(code)
    expected = [pattern for phrase, pattern in PRINTS.items() if phrase in code]
    assert expected or "assert " in code, f"add to PRINTS that it prints {printed!r}"
    assert all(re.fullmatch(pattern, printed) for pattern in expected), printed
    assert model.requests or re.search("ScriptedModel|Fake|fake|my-harness", code)


@runs(code=HARNESS)
def test_the_first_harness_is_the_example_that_the_kit_passes(code):
    assert (ROOT / "examples/echo_harness.py").read_text().endswith(code)


@runs(code=BATCH)
def test_the_batch_reports_on_each_repository(code, model, workspace):
    def review(request):
        if "repos/leaky" in (sent := json.dumps(request.body)):
            return say('{"problems": ["a key in .env"]}')
        return fail(401) if "repos/unlucky" in sent else say('{"problems": []}')

    model.script(default=review)
    for name in ("a", "b", "c", "leaky", "unlucky"):
        (workspace / "repos" / name).mkdir(parents=True)
    *reviewed, failed = run(code, status=1).splitlines()
    assert reviewed == ["a: ok", "b: ok", "c: ok", "leaky: a key in .env"]
    assert failed.startswith("unlucky: not reviewed (auth)")


@runs(code=HANDLERS)
def test_the_handlers_allow_one_command_and_choose_an_option(code, model, workspace):
    git_repository(workspace, {"a.txt": ""})
    asks = [shell(command, approval="May I?") for command in ("git status", "touch made")]
    model.script(*asks, question("Which folder?", "src", "docs"), say("Tidy."))
    assert re.fullmatch(r"(?s).*Which folder\?.*\nTidy.\n", run(code))
    status, _, answer = model.requests[-1].tool_results
    assert "On branch" in status
    assert "docs" in answer
    assert not Path("made").exists()


@runs(code=HOOK)
def test_the_hook_blocks_a_push(code, model):
    model.script(shell("git push"), say("I may not."))
    assert run(code) == "I may not.\n"
    assert "only CI may push" in model.requests[-1].tool_results[0]


@runs(code=OPTIONS)
def test_the_options_let_a_turn_write_with_a_variable_and_give_its_diff(code, model, workspace):
    git_repository(workspace, {"ci.txt": ""})
    model.script(shell("echo CI=$CI > ci.txt"), say("They pass."))
    assert "\n+CI=1\n" in run(code)


@runs(code=ONE_HOST)
def test_one_host_for_a_whole_program_answers_a_message_once(code, model):
    assert [run(code) for _ in range(2)] == ["ok\n", "ok\n"]
    assert [request.prompt for request in model.requests] == ["Where is my order?"]
