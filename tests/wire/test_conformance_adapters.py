"""A right harness never fails: the kit on our own adapters, each with its real program."""

import json
import re
import sys

import pytest

import programs
from harness_host.testing import Gate, ScriptedModel, call, partial, question, say, shell, wait
from harness_protocol import Route
from harness_protocol.conformance import Scenarios, assert_conforms
from runtimes.support import CONFIGS
from wire.kit_support import named
from wire.puppet import colour_of
from wire.support import HERE

PROMPTS = {
    name: f"[{name}]"
    for name in (
        "busy",
        "tool",
        "native_tool",
        "write",
        "approval",
        "question",
        "structured",
        "recall",
        "image",
    )
} | {"command": "[run] {command}\n"}


def reply(request):
    """Act on the last scenario named, since an adapter may put the history before the prompt."""
    scenario, rest = [("", ""), *re.findall(r"\[(\w+)\] ?(.*)", request.prompt)][-1]
    if scenario == "recall":
        words = re.findall(
            r"code word is now (word-\w+)", str([request.instructions, request.texts])
        )
        return say(str(words[-1:]))
    if request.images:
        return say(colour_of(request.images[0].rpartition(",")[2]))
    results = say(str(request.tool_results))
    return {
        "busy": [partial("so far"), wait(Gate()), say("never")],
        "tool": [call("conformance_lookup"), results],
        "question": [question("Which?", "red", "blue"), results],
        "native_tool": [shell("touch ran"), say("done")],
        "write": [shell("touch made"), say("done")],
        "approval": [shell("touch approved", approval="why"), say("done")],
        "structured": [say('{"answer": "hello"}')],
        "run": [shell(rest), say("done")],
    }.get(scenario, say("hello"))


def conform(runtime, only=()):
    with ScriptedModel(default=reply) as model:
        config = CONFIGS[runtime](model)
        provider = config["models"]["providers"]["local"]
        route = Route(
            provider="local",
            model=config["agents"]["defaults"]["model"].removeprefix("local/"),
            api=provider["api"],
            base_url=provider["baseUrl"],
            api_key=provider["apiKey"],
        )
        settings = json.dumps(config["harnesses"].get(runtime, {}))
        command = [sys.executable, HERE / "served.py", runtime, settings]
        if runtime == "codex":
            command = [sys.executable, "-m", "harness_codex", *programs.codex()]
        scenarios = Scenarios(
            **PROMPTS, route=route, timeout_seconds=60, request_timeout_seconds=60
        )
        return assert_conforms(command, scenarios, only=only)


@pytest.fixture(autouse=True)
def scratch_in_the_home(home, monkeypatch):
    (home / "scratch").mkdir()
    # Codex may always write in /tmp.
    monkeypatch.setattr("tempfile.tempdir", str(home / "scratch"))


@pytest.mark.repeat
@pytest.mark.timeout(600)
def test_codex_passes_every_check():
    assert [check for check in conform("codex").checks if check.status != "passed"] == []


# A whole run takes minutes on these, so they get only the checks that could mistake an effect.
@pytest.mark.repeat
@pytest.mark.parametrize(
    ("runtime", "only"),
    [
        ("embedded", ["approvals", "steering"]),
        pytest.param("claude-cli", ["native-tool-hooks", "steering"], marks=pytest.mark.natives),
    ],
)
def test_the_other_runtimes_pass_the_checks_of_effects(runtime, only):
    assert named(conform(runtime, only), "passed") == ["handshake", "turn", *only]
