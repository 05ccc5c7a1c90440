"""The programs in examples/ that no other folder's tests run."""

import json
import runpy
import signal
import subprocess
import sys

import pytest

import programs
from harness_host import Host, tool
from harness_host.testing import ScriptedModel, call, say, shell
from manual.service import service
from manual.support import EXAMPLES


@pytest.mark.slow
def test_the_support_bot_refunds_only_small_orders_and_remembers(home, monkeypatch):
    def bot(message):
        command = [sys.executable, EXAMPLES / "support_bot.py", "c-100"]
        return subprocess.run(command, input=message, text=True, capture_output=True).stdout

    with ScriptedModel(call("refund", order_id=7), say("Done.")) as model:
        (home / "config.json").write_text(json.dumps(model.config("codex", programs.codex())))
        monkeypatch.setenv("HARNESS_HOST_CONFIG", str(home / "config.json"))
        assert bot("Refund order 7\n") == "Done.\n"
        model.script(call("refund", order_id=8), say("Sorry."))
        assert bot("And order 8\n") == "Sorry.\n"
    small, large = model.requests[-1].tool_results
    assert "order 7 is refunded" in small
    assert "denied" in large


@pytest.mark.anyio
async def test_the_guard_plugin_hides_cards_and_asks_before_a_push(workspace):
    @tool
    def billing() -> str:
        """The customer's card."""
        return "4242 4242 4242 1234"

    async def approve(request):
        asked.append(request.reason)
        return False

    asked, plugin = [], runpy.run_path(str(EXAMPLES / "guard_plugin.py"))["plugin"]
    with ScriptedModel(call("billing"), shell("touch ran; git push"), say("ok")) as model:
        config = model.config("codex", programs.codex())
        async with Host(config, plugins=[plugin], tools=[billing], approve=approve) as host:
            await host.run("hi", access="full", workspace=workspace)
    assert model.requests[-1].tool_results[0] == "card ending 1234"
    assert asked == ["this publishes commits"]
    assert not (workspace / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "redeployed"])
def test_the_support_service_refunds_once_though_its_process_goes(
    stop, home, workspace, monkeypatch
):
    monkeypatch.setenv("HARNESS_HOST_CONFIG", str(home / "config.json"))
    app, ledger = ("support_service:app", EXAMPLES, workspace), workspace / "refunds.txt"
    with ScriptedModel(call("refund", order=7), say("Done.")) as model:
        (home / "config.json").write_text(json.dumps(model.config("codex", programs.codex())))
        with service(*app) as first:
            # The second starts only now, so the turn is sure to be the first one's.
            turn = first.post("Refund order 7", "webhook-1").json()["id"]
            seen = first.read(turn, until="approval_requested")
            with service(*app) as second:
                assert second.post("Refund order 7", "webhook-1").json() == {"id": turn}
                assert second.post("Refund order 8", "webhook-1").status_code == 400
                with first.http.stream("GET", f"/turns/{turn}/events"):  # A reader is still there.
                    first.process.send_signal(stop)
                    first.process.wait(60)

                [request] = second.http.get("/approvals").json()
                assert (request["turnId"], request["arguments"]) == (turn, {"order": 7})
                assert not ledger.exists()
                assert second.approve(request["id"]).json() == {"accepted": True}
                seen += second.read(turn, after=seen[-1]["seq"])
                assert second.approve(request["id"]).json() == {"accepted": False}
                assert second.approve("nope").status_code == 400
                assert second.read(turn) == seen
    assert ledger.read_text() == "7\n"
    [end] = [event["result"] for event in seen if event["type"] == "turn_ended"]
    assert (end["status"], end["text"]) == ("completed", "Done.")
    assert "Order 7 is refunded." in json.dumps(model.requests[-1].body)
