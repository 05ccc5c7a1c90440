"""Forks, rewinds and the answer "always", in `chat`, `sessions` and `requests`."""

import pytest

from cli.support import Terminal, cli, configure, detach, next_of, parsed, worker
from harness_host.testing import ScriptedModel, call, say

pytestmark = pytest.mark.slow

FRUIT = ("apple", "banana", "cherry")
SHOP = '''
from harness_host import tool

@tool(needs_approval=True)
def refund(order: int) -> str:
    """Refund an order."""
    return f"refunded {order}"
'''


@pytest.fixture(autouse=True)
def model(monkeypatch, home):
    with ScriptedModel() as model:
        monkeypatch.setenv("HARNESS_HOST_CONFIG", configure(model.config("embedded")))
        (home / "shop.py").write_text(SHOP)
        monkeypatch.chdir(home)
        yield model


@pytest.fixture
def ids():
    """The turns of the session `work`, one for each fruit."""
    cli("chat", "--session", "work", input="\n".join(FRUIT))
    return [turn["turnId"] for turn in parsed("sessions", "turns", "work")]


def recalled(request):
    return [fruit for fruit in FRUIT if fruit in request.texts]


def test_a_user_can_find_the_ids_of_turns(ids):
    table = cli("sessions", "turns", "work").stdout
    rows = [line.split() for line in table.splitlines()[1:]]
    assert [(row[0], row[-1]) for row in rows] == list(zip(ids, FRUIT, strict=True))
    assert cli("chat", "--session", "work", input="/turns\n").stdout == table
    shown = cli("sessions", "show", "work").stdout
    assert all(f"turn {id} " in shown for id in ids)


def test_sessions_forks_and_rewinds(model, ids):
    assert parsed("sessions", "fork", "work", "copy", "--at", ids[1]) == {"session": "copy"}
    assert parsed("sessions", "rewind", "work", ids[1]) == {"session": "work", "undone": 2}
    for session in ("work", "copy"):
        cli("run", "--session", session, "Which?")
    assert list(map(recalled, model.requests[-2:])) == [["apple"], ["apple", "banana"]]
    for words in (
        ("fork", "work", "copy"),
        ("fork", "ghost", "new"),
        ("fork", "work", "new", "--at", ""),
        ("rewind", "work", ids[2]),
        ("turns", "ghost"),
    ):
        assert cli("sessions", *words).returncode == 2, words
    assert {session["key"] for session in parsed("sessions", "list")} == {"work", "copy"}


def test_chat_goes_on_in_a_fork_and_rewinds_only_that(model, ids):
    lines = f"/fork copy {ids[1]}\nWhich?\n/rewind\n/rewind\nWhich?\n/fork\nWhich?\n"
    done = cli("chat", "--session", "work", input=lines)
    assert (done.returncode, done.stderr.count("1 turn was undone")) == (0, 2)
    assert list(map(recalled, model.requests[3:])) == [["apple", "banana"], ["apple"], ["apple"]]
    assert [session["turns"] for session in parsed("sessions", "list")] == [3, 2, 3]
    assert "3 turns" in cli("chat", "--session", "work", input=f"/rewind {ids[0]}\n").stderr


def test_a_mistake_in_chat_changes_nothing_and_the_chat_goes_on(model, ids):
    lines = f"/rewind\n/diff\napple\n/rewind {ids[0]}\n/diff {ids[0]}\n/fork work\n/rewind a b\nx\n"
    done = cli("chat", "--session", "other", input=lines)
    assert (done.returncode, done.stderr.count("error: ")) == (0, 6)
    turns = {session["key"]: session["turns"] for session in parsed("sessions", "list")}
    assert turns == {"work": 3, "other": 2}


def test_always_at_the_prompt_covers_only_the_identical_call(model):
    model.script(*(call("refund", order=order) for order in (7, 7, 8)), say("Done."))
    with Terminal("run", "--tools", "shop.py", "hi") as terminal:
        for order, keys in ((7, "a\n"), (8, "n\n")):
            terminal.expect(f'"order": {order}')
            terminal.expect("always")
            terminal.type(keys)
        assert terminal.wait() == 0
    assert terminal.text.count("Allow?") == 2
    seen = str(model.requests[-1].tool_results)
    assert (seen.count("refunded 7"), seen.count("refunded 8")) == (2, 0)


def test_approve_always_lasts_into_the_sessions_next_turn(model):
    model.script(*[call("refund", order=7), say("Done.")] * 2)
    with worker("--tools", "shop.py") as process:
        detach("--session", "s", "hi")
        id = next_of(process, "request")["id"]
        assert parsed("requests", "approve", id, "--always")["approved"] == "always"
        next_of(process, "ended")
    cli("run", "--session", "s", "--tools", "shop.py", "--approve", "never", "again")
    assert str(model.requests[-1].tool_results).count("refunded 7") == 2
