"""Chromium's own `EventSource`, on the page of `examples/web_chat.py`, with real Codex."""

import json
import re
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

import programs
from cli.support import cli, configure, worker
from harness_host.testing import Gate, ScriptedModel, comment, say, wait
from web.browser import Relay, chromium

# The page's source is the browser's own. This only listens in on it.
LISTEN_IN = """
window.seen = [];
window.errors = 0;
window.EventSource = class extends EventSource {
  constructor(url) {
    super(url);
    window.source = this;
    this.addEventListener("message", (m) => seen.push([+m.lastEventId, JSON.parse(m.data)]));
    this.addEventListener("error", () => errors++);
  }
};
document.forms[0].text.value = "Count to three";
document.forms[0].requestSubmit();
"""
SHOWN = "document.querySelector('pre').textContent"


@contextmanager
def example(listener):
    """The example's server, which is killed with SIGKILL as the block ends."""
    command = [
        sys.executable,
        "-B",
        "-m",
        "uvicorn",
        "web_chat:app",
        "--fd",
        str(listener.fileno()),
    ]
    command += ["--app-dir", programs.ROOT / "examples"]
    with subprocess.Popen(command, pass_fds=[listener.fileno()]) as process:
        try:
            yield
        finally:
            process.kill()


@pytest.mark.natives
def test_an_event_source_resumes_after_a_cut_and_a_restart_and_stops_at_the_end(home, monkeypatch):
    second, third = Gate(), Gate()
    steps = comment("One."), wait(second), comment("Two."), wait(third), say("Three.")
    with ScriptedModel(*steps) as model, socket.create_server(("127.0.0.1", 0)) as listener:
        config = configure(model.config("codex", programs.codex()))
        monkeypatch.setenv("HARNESS_HOST_CONFIG", config)
        with (
            worker("--cwd", str(home)),
            Relay(listener.getsockname()[1]) as relay,
            chromium(home / "profile") as page,
        ):
            with example(listener):
                page.open(relay.url)
                page.run(LISTEN_IN)
                page.wait_until(f"{SHOWN}.includes('One.')")
                relay.cut()
                page.wait_until("errors > 0")
                second.open()
                page.wait_until(f"{SHOWN}.includes('Two.')")
                relay.refuse()
                errors = page.run("errors")
            third.open()
            page.wait_until(f"errors >= {errors} + 2")  # It lost its stream, and was then refused.
            with example(listener):
                relay.listen()
                page.wait_until("source.readyState === source.CLOSED")
            seen, shown = page.run(f"[seen, {SHOWN}]")

    assert shown == "One.\nTwo.\nThree.\n[completed]\n"
    lines = cli("turns", "attach", seen[0][1]["turnId"], "--jsonl").stdout.splitlines()
    stored = [(event["seq"], event["type"]) for event in map(json.loads, lines)]
    assert [(id, event["type"]) for id, event in seen] == [e for e in stored if e[1] != "native"]
    resumed_after = list(map(int, re.findall(rb"(?i)last-event-id: (\d+)", relay.sent)))
    assert len(set(resumed_after)) == 3
    assert resumed_after[-1] == seen[-1][0]
    assert b"authorization" not in relay.sent.lower()
