import json
import runpy
import subprocess
import sys

import pytest

import programs
from harness_host import Host, tool
from harness_host.testing import ScriptedModel, call, say, shell

EXAMPLES = programs.ROOT / "examples"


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
