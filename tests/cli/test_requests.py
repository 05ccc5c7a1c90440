"""`requests`, and `--approve defer`."""

import json
import sys

import click
import pytest

from cli.support import (
    HOSTILE,
    Terminal,
    assert_inert,
    cli,
    configure,
    detach,
    line_with,
    next_of,
    parsed,
    running,
    worker,
)
from durable.support import on_disk

pytestmark = pytest.mark.slow

# It puts the request that the prompt describes, and answers with the reply, written backwards.
ASKER = """
import json
from harness_protocol import *

QUESTIONS = {
    "pin": Question(id="pin", question="Your PIN?", is_secret=True),
    "colour": Question(id="colour", question="Colour?", options=(Option("red"), Option("blue"))),
    "name": Question(id="name", question="Name?"),
}

class Asker(Harness):
    id, version = "asker", "1.0"
    contract = Contract(access=ACCESS_LEVELS, questions=True)

    def supports(self, route, *, pinned):
        return Support(True)

    async def run(self, attempt, host):
        if attempt.prompt.startswith("{"):
            said = str(await host.approve(Approval(**json.loads(attempt.prompt))))
        else:
            answers = await host.ask([QUESTIONS[id] for id in attempt.prompt.split()])
            said = "got " + "/".join("".join(each)[::-1] for each in answers.values())
        host.emit(events.Message("m", said))
        return AttemptResult()

serve(Asker())
"""
PUSH = json.dumps({"tool": "exec", "command": "git push"})


@pytest.fixture(autouse=True)
def asker(home, monkeypatch):
    (home / "asker.py").write_text(ASKER)
    harness = {"kind": "stdio", "command": [sys.executable, str(home / "asker.py")]}
    config = {
        "harnesses": {"asker": {**harness, "providers": ["acme"]}},
        "agents": {"defaults": {"model": "acme/m1"}},
    }
    monkeypatch.setenv("HARNESS_HOST_CONFIG", configure(config))


@pytest.fixture
def ask():
    """Submit a turn to a worker, and return the id of its request."""

    def ask(*words):
        detach(*words)
        return next_of(process, "request")["id"]

    with worker() as process:
        yield ask


def outcome(request):
    return parsed("turns", "attach", request.rpartition("-")[0])["text"]


def refusal(*words, **options):
    done = cli("requests", *words, "--json", **options)
    assert done.returncode == 2
    return json.loads(done.stdout)["error"]["message"]


@pytest.mark.parametrize("approved", [True, False])
def test_only_the_first_answer_of_the_right_kind_counts(ask, approved):
    id = ask("--session", "s", PUSH)
    assert [request["id"] for request in parsed("requests", "list", "--session", "s")] == [id]
    assert parsed("requests", "list", "--session", "other") == []
    assert f"requests approve {id}" in refusal("answer", id, "yes")
    assert "no request" in refusal("approve", id + "0")
    done = parsed("requests", "approve" if approved else "deny", id)
    assert done == {"request": id, "approved": approved}
    for late in (["approve", id], ["deny", id], ["answer", id, "yes"]):
        assert "already answered" in refusal(*late)
    assert outcome(id) == str(approved)
    assert parsed("requests", "list") == []


def test_a_mistaken_answer_leaves_the_questions_open(ask):
    id = ask("colour name")
    assert f"requests answer {id}" in refusal("approve", id)
    assert "one answer for each" in refusal("answer", id, "red")
    assert "one of red, blue" in refusal("answer", id, "green", "Ann")
    assert "--skip" in refusal("answer", id, "", "")
    assert "no terminal" in refusal("answer", id)
    assert "UTF-8" in refusal("answer", id, "-", input=b"\xff")
    assert parsed("requests", "answer", id, "2", "Ann") == {"request": id, "answered": True}
    assert outcome(id) == "got eulb/nnA"


def test_questions_can_be_skipped(ask):
    parsed("requests", "answer", id := ask("name"), "--skip")
    assert outcome(id) == "got "


def test_a_worker_can_leave_questions_unanswered():
    with worker("--ask", "never"):
        assert parsed("turns", "attach", detach("name"))["text"] == "got "


def test_a_secret_comes_from_stdin_and_is_left_nowhere(ask, home):
    id = ask("name pin")
    done = cli("requests", "answer", id, "-", input="Ann\nhunter2\n")
    assert (done.returncode, done.stderr) == (0, "")
    assert outcome(id) == "got nnA/2retnuh"
    assert b"hunter2" not in on_disk(home)


@pytest.mark.parametrize("words", [(), ("-",)])
def test_a_secret_is_not_echoed(ask, words):
    with Terminal("requests", "answer", id := ask("pin"), *words) as terminal:
        terminal.expect("(hidden)")
        terminal.type("hunter2\n")
        assert terminal.wait() == 0
    assert "hunter2" not in terminal.text
    assert outcome(id) == "got 2retnuh"


def test_ctrl_c_at_the_prompt_restores_echo_and_answers_nothing(ask):
    with Terminal("requests", "answer", id := ask("pin")) as terminal:
        terminal.expect("(hidden)")
        terminal.type("\x03")
        assert terminal.wait() == 130
        assert terminal.echoes
    assert "others can read a command line" in cli("requests", "answer", id, "1234").stderr


def test_all_of_a_request_is_shown_and_none_of_it_can_pose_as_ours(ask):
    command = f"{HOSTILE}\nrm a\u200bb\r\n{' ' * 190}To approve: fake {'x' * 5000} the end"
    approval = {
        "tool": "deploy",
        "command": command,
        "arguments": {"command": command, "force": True},
        "diff": "+added",
        "reason": "fine\n$ ls",
    }
    id = ask(json.dumps(approval))
    for words in (("requests", "list"), ("turns", "show", id.rpartition("-")[0])):
        with Terminal(*words) as terminal:
            assert terminal.wait() == 0
        assert_inert(terminal.text)
        _, _, shown = click.unstyle(terminal.text).partition("needs your approval")
        *lines, approve, deny = shown.splitlines()[1:]
        assert all(line.startswith("┃ ") and len(line) <= 200 for line in lines)
        assert (approve.split()[-2:], deny.split()[-2:]) == (["approve", id], ["deny", id])
        whole = "".join(line[2:] for line in lines)
        for part in (r"a\u200bb\r", "x" * 5000 + " the end", '"force": true', "+added"):
            assert part in whole
        assert "┃ $ ls" not in lines


def test_a_deferring_run_with_no_session_gets_one_and_names_its_request():
    with running("run", "--approve", "defer", PUSH) as run:
        session = line_with("is in session", run).split()[-1].rstrip(".")
        line_with("$ git push", run)
        id = line_with("requests approve", run).split()[-1]
        assert parsed("requests", "list")[0]["session"] == session
        parsed("requests", "approve", id)
        assert (run.stdout.read(), run.wait()) == (b"True\n", 0)


def test_a_deferring_chat_leaves_its_questions_too():
    with Terminal("chat", "--approve", "defer") as terminal:
        terminal.expect("/help")
        terminal.type("name\n")
        terminal.expect("requests answer")
        parsed("requests", "answer", parsed("requests", "list")[0]["id"], "Ann")
        terminal.expect("got nnA")


def test_an_answer_from_elsewhere_closes_the_prompt_of_run():
    with Terminal("run", "--session", "s", "pin") as terminal:
        terminal.expect("(hidden)")
        parsed("requests", "answer", parsed("requests", "list")[0]["id"], "-", input="hunter2")
        terminal.expect("got 2retnuh")
        assert terminal.wait() == 0
        assert terminal.echoes
