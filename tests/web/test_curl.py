"""The real `curl` goes on at a second server after the first is killed, with real Codex."""

import json
import shutil
import subprocess
from contextlib import contextmanager

import pytest

import programs
from cli.support import PATIENCE, configure
from each_store import expire_children
from harness_host.testing import Gate, ScriptedModel, comment, say, shell, wait
from puppet import CHILD_LEASE_SECONDS
from web.command import AUTHORIZATION, server

pytestmark = pytest.mark.slow

ANSWER = " ".join(f"word{n}" for n in range(60))


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model


@pytest.fixture
def serve(model, store_url, home):
    """Starts servers on one store. On PostgreSQL each is a node with a state directory of its own.

    Only the lease of the one that `is_doomed` is long enough for `expire_children` to end it.
    """

    def serve(name, *flags, is_doomed=False):
        config, env = model.config("codex", programs.codex()), {}
        if store_url:
            seconds = CHILD_LEASE_SECONDS if is_doomed else CHILD_LEASE_SECONDS / 3
            config["store"] = {"url": store_url, "leaseSeconds": seconds}
            env["HARNESS_HOST_HOME"] = str(home / name)
        return server("--config", configure(config), *flags, env=env)

    return serve


@contextmanager
def curl(url, *flags):
    assert shutil.which("curl"), "curl is missing: install your system's package of that name"
    command = ["curl", "--silent", "--fail", "--no-buffer", "--max-time", str(2 * PATIENCE)]
    command += ["--header", f"Authorization: {AUTHORIZATION}", *flags, url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def events_from(process, until=None):
    """The whole events that curl prints, with their ids, up to the first that holds `until`."""
    seen, fields = [], {}
    for line in process.stdout:
        if line != "\n":
            name, _, fields[name] = line.partition(": ")
        elif "data" in fields:
            seen.append((int(fields["id"]), json.loads(data := fields.pop("data"))))
            if until and until in data:
                break
    return seen


def read(web, turn, after=None):
    flags = [] if after is None else ["--header", f"Last-Event-ID: {after}"]
    with curl(web.events_url(turn), *flags) as process:
        seen = events_from(process)
        assert process.wait() == 0
    return seen


def submit(web):
    body = ["--header", "Content-Type: application/json", "--data", '{"session":"s","prompt":"Go"}']
    with curl(f"{web.url}/v1/turns", *body) as process:
        return json.load(process.stdout)["id"]


def read_and_kill(web, turn, until):
    with curl(web.events_url(turn)) as process:
        seen = events_from(process, until)
        web.kill()
        seen += events_from(process)
        assert process.wait() != 0
    web.wait()
    assert "turn_ended" not in [event["type"] for _, event in seen]
    return seen


def test_curl_resumes_a_turn_that_runs_on_in_the_second_server(serve, model):
    last = Gate()
    model.script(comment(ANSWER, pace=0.01), wait(last), say("Done."))
    with serve("first", "--no-worker") as first, serve("second") as second:
        turn = submit(first)
        seen = read_and_kill(first, turn, until="text_delta")
        resume = ["--header", f"Last-Event-ID: {seen[-1][0]}"]
        with curl(second.events_url(turn), "--include", *resume) as process:
            assert " 200 " in process.stdout.readline()
            last.open()
            seen += events_from(process)
            assert process.wait() == 0
        assert seen == read(second, turn)
        assert read(second, turn, after=seen[-1][0]) == []
    deltas = [event["text"] for _, event in seen if event["type"] == "text_delta"]
    assert "".join(deltas) == f"{ANSWER}Done."
    assert seen[-1][1]["result"]["status"] == "completed"
    assert len(model.requests) == 1


def test_curl_gets_the_end_of_a_turn_that_the_killed_server_ran(serve, model, home):
    model.script(shell("echo ran >> runs"), comment("Half way."), wait(gate := Gate()))
    with serve("first", "--access", "full", is_doomed=True) as first:
        turn = submit(first)
        gate.wait_reached()
        with serve("second") as second, curl(second.events_url(turn)) as bystander:
            watched = events_from(bystander, until="Half")
            seen = read_and_kill(first, turn, until="Half")
            expire_children()
            watched += events_from(bystander)
            seen += read(second, turn, after=seen[-1][0])
            assert seen == watched == read(second, turn)
    assert [event["type"] for _, event in seen].count("turn_ended") == 1
    result = seen[-1][1]["result"]
    assert (result["error"]["kind"], result["replaySafe"]) == ("crashed", False)
    assert (home / "runs").read_text() == "ran\n"
