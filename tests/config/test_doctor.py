"""The `doctor` command, against a fake Codex."""

import json
import sys
from pathlib import Path

import anyio
import pytest
from click.testing import CliRunner

from durable.support import client, refund_tool, until, worker
from harness_codex.testing import FakeCodex
from harness_host import DEFER, events
from harness_host.cli import main
from harness_protocol import run_in_thread

ABSENT = {"claude-cli": {"command": "/nonexistent/claude"}}
UNCONFINED = """
from harness_protocol import Harness, Support, serve

class Mine(Harness):
    id, version = "mine", "1.0"
    def supports(self, route, *, pinned): return Support(True)
    async def run(self, attempt, host): raise AssertionError

serve(Mine())
"""


@pytest.fixture
def doctor(home):
    def doctor(config, *flags):
        path = home / "config.json5"
        if isinstance(config, dict):
            config = json.dumps(config | {"harnesses": ABSENT | config.get("harnesses", {})})
        if config is not None:
            path.write_text(config)
        return CliRunner().invoke(main, ["doctor", "--config", str(path), *flags])

    return doctor


@pytest.fixture
def codex():
    with FakeCodex() as fake:
        yield fake


def found(result, status):
    report = json.loads(result.stdout)
    assert (report["ok"], result.exit_code) in [(True, 0), (False, 1)]
    return {f["subject"]: f["message"] for f in report["findings"] if f["status"] == status}


def on(fake, **settings):
    return {"harnesses": {"codex": {"command": fake.command}}, "agents": {"defaults": settings}}


def test_a_sound_set_up_passes_although_an_unused_runtime_is_absent(doctor, codex):
    result = doctor(on(codex), "--json")
    assert (result.exit_code, found(result, "error"), found(result, "warning")) == (0, {}, {})
    assert "login ready" in found(result, "ok")["codex for openai"]
    assert found(result, "note")["claude-cli"].startswith("not in use")
    assert codex.params("initialize")
    assert not codex.params("turn/start")


@pytest.mark.parametrize(
    ("fault", "words"),
    [({"version": "0.124.0"}, ["0.124.0", "0.125.0"]), ({"logged_in": False}, ["codex login"])],
)
def test_a_runtime_in_use_that_cannot_run_is_an_error(doctor, fault, words):
    with FakeCodex(**fault) as fake:
        result = doctor(on(fake), "--json")
    assert result.exit_code == 1
    assert all(word in found(result, "error")["codex for openai"] for word in words)


def test_every_agent_fallback_and_pin_is_checked(doctor, codex):
    config = on(codex, model={"primary": "openai/gpt-5.5", "fallbacks": ["anthropic/m"]})
    config["agents"]["entries"] = {"a": {"model": "keyed/m"}, "b": {"workspace": "gone"}}
    config["models"] = {
        "providers": {
            "keyed": {"baseUrl": "http://127.0.0.1:1", "apiKey": "${KEYED}"},
            "spare": {"agentRuntime": {"id": "ghost"}},
        }
    }
    errors = found(doctor(config, "--json"), "error")
    assert "ANTHROPIC_API_KEY" in errors.pop("embedded for anthropic")
    assert "KEYED is unset" in errors.pop("embedded for keyed")
    assert "ghost" in errors.pop("spare/*")
    assert "is not a directory" in errors.pop("agent b")
    assert errors == {}


def test_a_missing_workspace_holds_up_no_other_check(doctor, codex):
    result = doctor(on(codex, workspace="gone"), "--json")
    assert list(found(result, "error")) == ["agents.defaults"]
    assert "codex for openai" in found(result, "ok")


def test_what_a_contract_cannot_enforce_is_an_error(doctor, codex, home):
    (home / "mine.py").write_text(UNCONFINED)
    config = on(codex, model="acme/m1")
    command = [sys.executable, "mine.py"]
    config["harnesses"]["mine"] = {"kind": "stdio", "command": command, "providers": ["acme"]}
    errors = found(doctor(config, "--json"), "error")
    assert "cannot enforce access read-only" in errors["mine for acme/m1"]
    config["agents"]["defaults"]["access"] = "full"
    assert doctor(config).exit_code == 0


def test_what_is_merely_untidy_is_no_failure(doctor, codex):
    config = on(codex, model="codex/gpt-5.5", agentRuntime={"id": "codex"}) | {
        "gateway": {},
        "models": {"providers": {"spare": {"apiKey": "${SPARE}"}}},
    }
    config["harnesses"]["codx"] = {}
    result = doctor(config, "--json")
    assert result.exit_code == 0
    assert found(result, "note")["keys that are not used"] == "gateway"
    assert set(found(result, "warning")) == {
        "codex/gpt-5.5",
        "ignored pin",
        "models.providers.spare.apiKey",
        "harnesses.codx",
    }


def test_a_damaged_store_is_an_error(doctor, codex, home):
    (home / "state").mkdir()
    (home / "state" / "sessions.db").write_text("not a database, " * 100)
    errors = found(doctor(on(codex), "--json"), "error")
    assert "move it away" in errors[str(home / "state" / "sessions.db")]


def test_queued_turns_with_no_worker_are_a_warning(doctor, codex):
    async def submit():
        async with client() as host:
            turns = [await host.session(key).submit("hi") for key in "abcde"]
            await turns.pop().interrupt()
            return turns[0].id

    first = anyio.run(submit)
    result = doctor(on(codex), "--json")
    assert result.exit_code == 0
    assert f"no worker is running for 4 turns ({first}, " in found(result, "warning")["queued"]


@pytest.mark.slow
@pytest.mark.anyio
async def test_it_says_why_a_worker_left_a_turn(doctor, codex):
    async def examine():
        return await run_in_thread(doctor, on(codex), "--json")

    async with client() as host:
        turn = await host.session("s").submit("Refund 7")
        async with worker(tools=[refund_tool([])], approve=DEFER):
            request = await until(turn, events.ApprovalRequested)
        result = await examine()
        assert found(result, "warning") == {}
        assert turn.id in found(result, "note")["waiting"]
        await host.answer(request.id, True)
        async with worker():
            await host._tracker.wait(turn.id, lambda stored: stored.reason is not None)
            [warning] = found(await examine(), "warning").values()
        assert f"left turn {turn.id}" in warning
        assert "lacks the tool refund" in warning


def test_a_config_that_does_not_load_exits_2(doctor):
    result = doctor("{tools: {denied: []}}")
    assert result.exit_code == 2
    assert "tools.denied: unknown key; did you mean 'deny'?" in result.stderr


def test_it_lists_what_a_whole_openclaw_config_has_in_vain(doctor):
    result = doctor(Path(__file__).with_name("openclaw.json5").read_text(), "--json")
    notes = found(result, "note")
    assert {"channels", "gateway"} <= {*notes["keys that are not used"].split(", ")}
    assert notes["plugins that are not installed"] == "telegram"


def test_fix_shows_its_work_and_then_has_none(doctor, codex, home):
    config = on(codex, model="openai-codex/gpt-5.5")
    config["harnesses"] |= ABSENT
    first = doctor("// Mine.\n" + json.dumps(config), "--fix")
    assert first.exit_code == 0
    assert '+      "model": "openai/gpt-5.5",' in first.stdout
    assert f"{home}/config.json5.bak" in first.stdout
    assert "comments are lost" in first.stderr
    assert "legacy" not in first.stdout
    assert doctor(None, "--fix").stdout.startswith("Nothing to fix.")
