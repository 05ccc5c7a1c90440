import json

import anyio
import pytest

from cli.support import HOSTILE, Terminal, assert_inert, cli
from harness_codex.testing import plan, say, shell
from puppet import Puppet, host_of


@pytest.fixture
def work(fake_codex):
    fake_codex.script(plan("Build", done=1), shell("cat x", output="```\n"), say("Use c++ -x."))
    assert cli("run", "--session", "work", "How?").returncode == 0
    return fake_codex


def parsed(*words):
    return json.loads(cli("sessions", *words, "--json").stdout)


@pytest.mark.slow
def test_run_continues_a_session_and_list_counts_its_turns(work):
    cli("run", "--session", "work", "And then?")
    cli("run", "A one-off")
    assert "How?" in work.turns[1].texts
    assert [(session["key"], session["turns"]) for session in parsed("list")] == [("work", 2)]
    assert cli("sessions", "list").stdout.splitlines()[1].split()[:2] == ["work", "2"]


@pytest.mark.slow
def test_show_and_export_hold_the_whole_turn(work):
    entries = parsed("show", "work")
    assert [entry["role"] for entry in entries] == ["user", "plan", "tool", "assistant"]
    lines = cli("sessions", "export", "work").stdout.splitlines()
    assert list(map(json.loads, lines)) == parsed("export", "work") == entries
    shown = cli("sessions", "show", "work").stdout
    markdown = cli("sessions", "export", "work", "--format", "markdown").stdout
    for fact in ("How?", "Build", "cat x", "Use c++ -x.", "codex"):
        assert fact in shown
        assert fact in markdown
    assert "````text\n```\n````" in markdown


def test_search_words_are_text(work):
    for words in (["c++"], ["-x"], ["use", "-x", "--session", "work", "--limit", "1"]):
        assert "Use c++ -x." in [hit["text"] for hit in parsed("search", *words)]
    assert parsed("search", "-help", '"', "*") == []
    assert "Use c++ -x." in cli("sessions", "search", "c++").stdout


@pytest.mark.slow
def test_reset_keeps_the_transcript_searchable_and_delete_does_not(work):
    assert parsed("reset", "work") == {"session": "work", "reset": True}
    assert parsed("show", "work") == []
    assert len(parsed("show", "work", "--archived")) == 4
    assert [hit["archived"] for hit in parsed("search", "How")] == [True]
    assert parsed("delete", "work") == {"session": "work", "deleted": True}
    assert parsed("search", "How") == parsed("list") == []


@pytest.mark.parametrize("verb", ["show", "export", "reset", "delete"])
def test_an_unknown_session_is_an_error(verb):
    done = cli("sessions", verb, "nope", "--json")
    assert (done.returncode, json.loads(done.stdout)["error"]["kind"]) == (2, "input")
    assert "nope" in done.stderr


@pytest.mark.slow
def test_what_is_stored_is_never_interpreted(fake_codex):
    fake_codex.script(say(f"needle {HOSTILE}"))
    cli("run", "--session", HOSTILE, "hi")
    export = ["export", HOSTILE, "--format", "markdown"]
    for words in (["list"], ["show", HOSTILE], ["search", "needle"], export, ["delete", HOSTILE]):
        with Terminal("sessions", *words) as terminal:
            assert terminal.wait() == 0
        assert_inert(terminal.text)


def test_wide_characters_keep_the_columns_in_line(fake_codex):
    cli("run", "--session", "会話", "hi")
    header, row = cli("sessions", "list").stdout.splitlines()
    assert (header[:11], row[:5]) == ("KEY   TURNS", "会話  1")


def store_sessions(*keys):
    async def store():
        async with host_of(Puppet()) as host:
            for key in keys:
                await host.session(key).run("hi")

    anyio.run(store)


def listed(*flags):
    done = cli("sessions", "list", "--json", *flags)
    return [session["key"] for session in json.loads(done.stdout)], done.stderr


@pytest.mark.slow
def test_list_shows_a_page_and_says_how_to_get_the_next():
    keys = [f"a {number}" for number in range(52)]
    store_sessions("other", *reversed(keys))
    page, note = listed()
    assert page == keys[:50]
    assert "--after 'a 49'" in note
    assert listed("--after", "a 49") == ([*keys[50:], "other"], "")
    assert listed("--all") == ([*keys, "other"], "")
    assert listed("--prefix", "a 5", "--limit", "3") == (["a 5", "a 50", "a 51"], "")
    assert listed("--prefix", "a 5", "--limit", "1", "--after", "a 5")[0] == ["a 50"]
    assert "no session 'a'" in cli("sessions", "list", "--after", "a").stderr


@pytest.mark.slow
def test_prune_removes_only_what_is_old_and_idle():
    store_sessions("idle")
    cli("run", "--detach", "--session", "queued", "hi")
    assert parsed("prune", "--older-than", "30d") == {"deleted": 0}
    assert parsed("prune", "--older-than", "2001-01-01") == {"deleted": 0}
    assert cli("sessions", "prune", "--older-than", "0s").stdout == "1 session was deleted.\n"
    assert listed()[0] == ["queued"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "age", ["30", "-1d", "", "1e9d", "9" * 30 + "w", "2026-13-01", "2999-01-01"]
)
def test_prune_refuses_an_age_that_is_unclear(age):
    store_sessions("kept")
    done = cli("sessions", "prune", "--older-than", age, "--json")
    assert (done.returncode, json.loads(done.stdout)["error"]["kind"]) == (2, "input")
    assert "--older-than" in done.stderr
    assert listed()[0] == ["kept"]
