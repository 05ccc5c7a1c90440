"""`worker`, `run --detach` and `turns`, each in a process of its own."""

import json
import signal

import pytest

import programs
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
from harness_host.testing import Gate, ScriptedModel, call, comment, fail, say, shell, wait

slow = pytest.mark.slow

SHOP = '''
from pathlib import Path
from harness_host import TurnContext, tool

@tool(needs_approval=True)
def refund(order: int) -> str:
    """Refund an order."""
    with (Path.home() / "refunds").open("a") as file:
        print(order, file=file)
    print("noise")
    return "refunded"

@tool
def where(turn: TurnContext) -> str:
    """Name the workspace."""
    return f"{turn.workspace} {turn.access}"

@tool
async def block() -> str:
    """Hold the event loop."""
    import os, time
    os.write(2, b"blocking\\n")
    time.sleep(600)
'''


@pytest.fixture
def model(monkeypatch):
    with ScriptedModel() as model:
        monkeypatch.setenv("HARNESS_HOST_CONFIG", configure(model.config("embedded")))
        yield model


@pytest.fixture
def shop(home):
    (home / "shop.py").write_text(SHOP)
    return "--tools", str(home / "shop.py")


def log_of(id, *flags):
    lines = cli("turns", "attach", id, "--jsonl", *flags).stdout.splitlines()
    return list(map(json.loads, lines))


def status_of(id):
    return parsed("turns", "attach", id)["status"]


@slow
@pytest.mark.parametrize("runtime", ["embedded", "codex"])
def test_a_refund_survives_its_worker_and_runs_once(model, shop, home, runtime):
    if runtime == "codex":
        configure(model.config("codex", programs.codex()))
    model.script(call("refund", order=7), say("It is refunded."))
    submit = ("--session", "acme:42", "--idempotency-key", "hook-1", "Refund order 7")
    id = detach(*submit)
    assert detach(*submit) == id
    with worker(*shop) as first, running("turns", "attach", id, "--jsonl") as reader:
        seen = next_of(reader, "approval_requested")
        assert next_of(first, "request")["id"] == seen["id"]
        line_with(f"requests approve {seen['id']}", reader)
    shown = parsed("turns", "show", id)
    assert (shown["state"], shown["requests"][0]["arguments"]) == ("waiting", {"order": 7})
    assert shown["requests"] == parsed("requests", "list")
    assert "none is running" in cli("requests", "approve", seen["id"]).stderr
    assert not (home / "refunds").exists()

    with worker() as unfit:
        assert id in line_with("lacks the tool refund", unfit)
        assert "lacks the tool refund" in cli("turns", "show", id).stdout
    with worker(*shop) as last:
        rest = log_of(id, "--after", seen["seq"])
        assert next_of(last, "ended")["status"] == "completed"
    assert (home / "refunds").read_text() == "7\n"
    assert [event for event in log_of(id) if event["seq"] > seen["seq"]] == rest
    assert [event["type"] for event in rest].count("turn_ended") == 1
    assert log_of(id, "--after", rest[-1]["seq"]) == log_of(id, "--after", 10**30) == []
    assert cli("turns", "attach", id).stdout == "It is refunded.\n"


def test_detach_prints_the_id_alone_and_the_turn_waits_for_a_worker(model):
    done = cli("run", "--detach", "hi")
    [id] = done.stdout.split()
    assert (done.returncode, model.requests) == (0, [])
    assert "harness-host worker" in done.stderr
    assert "Waits for: a worker, and none is running" in cli("turns", "show", id).stdout


@slow
def test_with_no_session_each_turn_has_its_own_unless_it_repeats_a_key(model):
    plain = [parsed("run", "--detach", "hi") for _ in range(2)]
    keyed = [parsed("run", "--detach", "--idempotency-key", key, "hi") for key in "aab"]
    assert keyed[0] == keyed[1]
    assert len({turn["session"] for turn in plain + keyed}) == 4
    done = cli("run", "--detach", "--idempotency-key", "a", "--json", "another prompt")
    assert (done.returncode, list(json.loads(done.stdout))) == (2, ["error"])


@slow
def test_a_repeated_key_gives_the_first_answer_and_runs_nothing(model):
    model.script(say("first"), say("second"))
    for _ in range(2):
        assert cli("run", "--session", "s", "--idempotency-key", "k", "hi").stdout == "first\n"
    assert len(model.requests) == 1
    assert "needs a session" in cli("run", "--idempotency-key", "k", "hi").stderr


@slow
def test_a_repeat_says_how_to_answer_what_its_turn_waits_for(model, shop):
    model.script(call("refund", order=7), say("done"))
    turn = ("--session", "s", "--idempotency-key", "k", "Refund")
    detach(*turn)
    with worker(*shop), running("run", *turn) as repeat:
        cli("requests", "deny", line_with("requests deny", repeat).split()[-1])
        assert (repeat.stdout.read(), repeat.wait()) == (b"done\n", 0)


@slow
def test_a_detached_turn_runs_where_run_would(model, shop, home, workspace):
    for name in ("agents", "given", "workers"):
        (home / name).mkdir()
    config = model.config("embedded")
    config["agents"]["list"] = [{"id": "main"}, {"id": "placed", "workspace": "agents"}]
    configure(config)
    cases = {
        (): f"{workspace} full",
        ("--agent", "placed"): f"{home}/agents full",
        ("--cwd", "../given", "--access", "read-only"): f"{home}/given read-only",
    }
    with worker(*shop, "--cwd", home / "workers", "--access", "full"):
        for flags, expected in cases.items():
            model.script(call("where"), say("done"))
            log = log_of(detach(*flags, "Where?", cwd=workspace))
            assert [e["output"] for e in log if e["type"] == "tool_finished"] == [expected]


@slow
@pytest.mark.parametrize(
    "flags", [("--approve", "ask"), ("--tools", __file__), ("--record", "wire"), ("--jsonl",)]
)
def test_detach_refuses_the_flags_that_it_cannot_honour(flags):
    done = cli("run", "--detach", *flags, "hi")
    assert done.returncode == 2
    assert flags[0] in done.stderr.splitlines()[-1]
    assert parsed("sessions", "list") == []


@slow
@pytest.mark.parametrize(
    "flags",
    [
        ("--drain", "nan"),
        ("--drain", "-1"),
        ("--concurrency", "0"),
        ("--approve", "ask"),
        ("--agent", "nobody"),
        ("--timeout", "-1"),
        ("--runtime", "absent"),
    ],
)
def test_a_worker_with_a_bad_flag_never_says_that_it_is_ready(model, flags):
    with worker():  # Another one that is running must not make this one look ready.
        done = cli("worker", "--json", *flags)
    assert done.returncode in (2, 3)
    assert list(json.loads(done.stdout)) == ["error"]


@slow
@pytest.mark.parametrize(("mode", "refunded"), [("always", True), ("never", False)])
def test_a_worker_can_decide_for_itself(model, shop, home, mode, refunded):
    model.script(call("refund", order=7), say("done"))
    with worker(*shop, "--approve", mode) as process:
        assert status_of(detach("Refund")) == "completed"
        next_of(process, "ended")  # What the tool printed is not among the JSON lines.
    assert (home / "refunds").exists() == refunded


@slow
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
async def test_a_signal_lets_running_turns_finish_and_leaves_the_rest(model, number):
    model.script(wait(gate := Gate()), say("done"))
    first, second = detach("one"), detach("two")
    with worker("--concurrency", "1") as process:
        await gate.reached()
        assert parsed("turns", "show", second)["waitsFor"] == "a free worker"
        process.send_signal(number)
        assert next_of(process, "draining")["seconds"] == 30
        gate.open()
        next_of(process, "stopped")
        assert process.wait() == 0
    assert status_of(first) == "completed"
    assert parsed("turns", "show", second)["state"] == "queued"


@slow
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("drain", ["0.1", "600"])
async def test_the_drain_ends_with_its_time_or_a_second_signal(model, drain):
    model.script(wait(gate := Gate()))
    id = detach("hi")
    with worker("--drain", drain) as process:
        await gate.reached()
        process.terminate()
        next_of(process, "draining")
        if drain == "600":
            process.terminate()
        assert process.wait() == 0
    done = cli("turns", "attach", id, "--json")
    assert (done.returncode, json.loads(done.stdout)["status"]) == (130, "interrupted")


@slow
def test_a_third_signal_leaves_even_a_blocked_loop(model, shop):
    model.script(call("block"))
    id = detach("hi")
    with worker(*shop) as process:
        line_with("blocking", process)
        while process.poll() is None:  # Signals of one kind can merge.
            process.terminate()
        assert process.returncode == 130
    assert cli("turns", "attach", id).returncode == 9


@slow
def test_a_worker_whose_reader_has_gone_still_defers(model, shop):
    model.script(call("refund", order=7), say("done"))
    with worker(*shop) as process:
        process.stdout.close()
        with running("turns", "attach", detach("Refund"), "--jsonl") as reader:
            parsed("requests", "approve", next_of(reader, "approval_requested")["id"])
            assert next_of(reader, "approval_decided")["approved"]


@slow
def test_a_failure_shows_in_the_workers_log_and_in_the_exit_code(model):
    model.script(fail(401))
    id = detach("hi")
    with running("worker", "--log-json") as process:
        assert json.loads(line_with("is ready", process))["logger"] == "harness_host.worker"
        assert id in line_with("ended as failed", process)
    assert cli("turns", "attach", id).returncode == 5
    shown = cli("turns", "show", id)
    assert (shown.returncode, "(auth)" in shown.stdout) == (0, True)


@slow
def test_ctrl_c_detaches_and_only_interrupt_stops_the_turn(model):
    model.script(comment("Looking."), call("read", path="x"), wait(Gate()))
    id = detach("hi")
    with Terminal("turns", "attach", id) as terminal:
        terminal.expect("none is running")
        with worker():
            terminal.expect("Looking.")
            terminal.type("\x03")
            assert terminal.wait() == 130
            assert f"turns attach {id} --after" in terminal.text
            assert parsed("turns", "show", id)["state"] == "running"
            assert cli("turns", "interrupt", id).stdout == f"Turn {id} was interrupted.\n"
    assert "already ended" in cli("turns", "interrupt", id).stdout
    assert parsed("turns", "interrupt", id)["result"]["status"] == "interrupted"


@slow
def test_detaching_makes_up_no_end(model):
    with running("turns", "attach", detach("hi"), "--jsonl") as reader:
        line_with("none is running", reader)
        reader.terminate()
        assert (reader.stdout.read(), reader.wait()) == (b"", 130)


@slow
def test_a_terminal_can_attach_after_any_event(model):
    model.script(shell("echo printed"), say(HOSTILE))
    with worker("--access", "full", "--approve", "always"):
        log = log_of(id := detach("--session", HOSTILE, "hi"))
    started = next(event["seq"] for event in log if event["type"] == "tool_started")
    with Terminal("turns", "attach", id, "--after", started) as terminal:
        terminal.expect("printed")
        assert terminal.wait() == 0
    assert_inert(terminal.text)
    assert_inert(cli("turns", "show", id).stdout)


@slow
def test_run_says_which_turn_it_is_queued_behind(model, shop):
    model.script(call("refund", order=7), say("first"), say("second"))
    id = detach("--session", "s", "Refund")
    with worker(*shop) as process:
        request = next_of(process, "request")
        with running("run", "--session", "s", "And then?") as later:
            line_with(f"waits for turn {id}", later)
            cli("requests", "deny", request["id"])
            assert later.stdout.read() == b"second\n"


@pytest.mark.parametrize(
    "verb", ["show", pytest.param("attach", marks=slow), pytest.param("interrupt", marks=slow)]
)
def test_an_unknown_turn_is_an_error(verb):
    done = cli("turns", verb, "nope", "--json")
    assert (done.returncode, json.loads(done.stdout)["error"]["kind"]) == (2, "input")
    assert "no turn 'nope'" in done.stderr
