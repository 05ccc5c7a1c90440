"""What the pages show as output or as messages, beside what the real programs print and send."""

import json
import re
import shlex
import sys
from pathlib import Path

import json5
import pytest
from opentelemetry import trace

import programs
from cli.support import cli, configure, worker
from codex.support import events_of
from doubles import support as codex
from doubles.fake_command import FAKE_CODEX, read_log
from harness_host import Host, tool
from harness_host.testing import say, shell
from manual.pages import Example, runs
from manual.support import EXAMPLES, SCENARIOS, git_repository, vendors_at
from traces import recording
from wire.client import Client
from wire.kit_support import broken
from wire.puppet import EVERYTHING
from wire.support import Strings

pytestmark = pytest.mark.slow

# A line is in the file before it goes on, so none is missing when the turn has ended.
TAP = r"""tap() { while read -r l; do printf '%s\n' "$l" >> $1; printf '%s\n' "$l"; done; };"""


def exchange(text):
    """The messages of a block, each with its `>` or `<`."""
    return [(line[0], json.loads(line[2:])) for line in text.splitlines()]


def fits(shown, real, *, varying=()):
    """Whether the real value has all that is shown. Under a `varying` key only the type counts."""
    if not (isinstance(shown, dict) and isinstance(real, dict)):
        return shown == real
    return shown.keys() <= real.keys() and all(
        type(value) is type(real[key])
        if key in varying
        else fits(value, real[key], varying=varying)
        for key, value in shown.items()
    )


def tapped_echo():
    """The first harness, whose input is copied to the file `heard`, and its output to `said`."""
    echo = shlex.join([sys.executable, str(EXAMPLES / "echo_harness.py")])
    return ["sh", "-c", f"cd {Path.cwd()}; {TAP} tap heard | {echo} | tap said"]


def tapped(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines() if line]


@pytest.fixture
def client(model):
    client = Client(configure(vendors_at(model)))
    yield client
    client.close()


@runs(shown=Example("text", "Changed 2 files"))
def test_run_lists_the_changed_files(shown, model, workspace):
    git_repository(workspace, {"src/shop.py": "old\n"})
    edit = "seq 3 > src/shop.py; mkdir tests; seq 12 > tests/test_shop.py"
    model.script(shell(edit), say("Done."))
    assert shown in cli("run", "--access", "workspace-write", "Fix it").stderr


@runs(shown=Example("text", "rule approval-obeyed"))
def test_the_kit_reports_a_failure_and_an_untested_check(shown):
    def plain(text):
        return re.sub(r"attempt-\w+", "", text)

    Path("scenarios.json").write_text('{"approval": "approval", "requestTimeoutSeconds": 30}')
    flags = ["--scenarios", "scenarios.json", "--only", "approvals", "--only", "images"]
    report = cli("conformance", *flags, "--", *broken("approval-obeyed")).stdout
    assert plain(shown) in plain(report), report


@runs(scenarios=SCENARIOS)
def test_the_kit_gives_a_harness_the_prompt_and_the_route_of_the_scenarios(scenarios):
    # The page's short limit is the default, which a busy machine can exceed.
    Path("scenarios.json5").write_text(re.sub(r"(requestTimeoutSeconds:) \d+", r"\1 30", scenarios))
    flags = ["--scenarios", "scenarios.json5", "--only", "turn"]
    assert cli("conformance", *flags, "--", *tapped_echo()).returncode == 0
    written = json5.loads(scenarios)
    turn = {"method": "turn/run", "params": {key: written[key] for key in ("prompt", "route")}}
    assert any(fits(turn, message) for message in tapped("heard"))


@runs(shown=Example("text", '"method":"turn/run"', "echo: hello"))
def test_the_host_and_the_first_harness_talk_as_shown(shown):
    echo = {"kind": "stdio", "command": tapped_echo(), "providers": ["acme"]}
    config = configure({"harnesses": {"echo": echo}})
    assert cli("run", "--config", config, "--model", "acme/m1", "hello").stdout == "echo: hello\n"
    real = {">": tapped("heard"), "<": tapped("said")}
    varying = ["stateDir", "attemptId", "workspace", "version"]
    for direction, message in exchange(shown):
        assert fits(message, sent := real[direction].pop(0), varying=varying), sent


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@runs(shown=Example("text", "< tool/check", "< approval/request"))
async def test_the_host_takes_a_native_call_in_the_order_shown(shown, home):
    async def approve(request):
        return True

    steps = {
        "tool_started": 'emit("tool_started", itemId="c1", name="exec")',
        "tool/check": 'reply = ask("tool/check", call={"id": "c1", "name": "exec"})',
        "allowed": 'assert reply["result"]["allowed"]',
        "approval/request": 'reply = ask("approval/request", approval=approval)',
        "approved": 'assert reply["result"]["approved"]',
        "tool_output": 'emit("tool_output", itemId="c1", text="hi")',
        "tool_finished": 'emit("tool_finished", itemId="c1", status="completed")',
    }
    order = re.findall("|".join(steps), shown)
    assert sorted(order) == sorted(steps)
    code = ['approval = {"tool": "exec", "itemId": "c1"}', *map(steps.get, order), 'answer("Ran.")']
    async with Host(Strings(home).config(EVERYTHING), approve=approve) as host:
        seen = await events_of(host, "\n".join(code))
    assert [event.type for event in seen if event.type.startswith(("tool", "app", "notice"))] == [
        *("tool_started", "approval_requested", "approval_decided", "tool_output", "tool_finished")
    ]
    assert seen[-1].result.text == "Ran."


@runs(shown=Example("text", '"method":"turn/submit"'))
def test_serve_stores_a_turn_and_resumes_its_events(shown, client, model):
    submit, submitted, follow, event = (message for _, message in exchange(shown))
    model.script(say("Done.", deltas=1))
    client.initialize()
    client.send(**submit)
    reply = client.response(submit["id"])
    assert fits(submitted, reply, varying=["turnId"])
    with worker():
        log = cli("turns", "attach", turn := reply["result"]["turnId"], "--jsonl").stdout
    [seq] = [
        each["seq"] for each in map(json.loads, log.splitlines()) if each["type"] == "text_delta"
    ]
    client.send(**follow | {"params": follow["params"] | {"turnId": turn, "after": seq - 1}})
    assert fits(event, sent := client.request("turn/event"), varying=["seq", "itemId"]), sent


@runs(shown=Example("text", '"method":"credentials/request"'))
def test_serve_asks_for_a_turns_key(shown, client, model):
    request, answer = (message for _, message in exchange(shown))
    client.initialize(credentials=True)
    turn = client.post("turn/run", session="acme:42", prompt="Hello")
    sent = client.request("credentials/request")
    assert fits(request, sent, varying=["turnId", "workspace"]), sent
    client.send(**answer)
    assert client.response(turn)["result"]["text"] == "ok"
    assert model.requests[0].headers["authorization"] == f"Bearer {answer['result']['apiKey']}"


@runs(shown=Example("text", "`aprovals`"))
def test_serve_warns_of_an_unknown_field(shown, client):
    assert client.initialize(aprovals=True)["warnings"] == shown.splitlines()


@runs(script=Example("json", '"make deploy"'), log=Example("text", '{"type":"answer"'))
def test_the_fake_plays_its_script_and_logs_its_client(script, log, workspace, monkeypatch):
    Path("script.json").write_text(script)
    monkeypatch.setenv("FAKE_CODEX_SCRIPT", str(workspace / "script.json"))
    monkeypatch.setenv("FAKE_CODEX_LOG", str(workspace / "log"))
    with codex.Client([FAKE_CODEX, "app-server"], answer={"decision": "accept"}) as client:
        thread = client.thread(model="gpt-5.5")
        assert client.turn(thread)["items"][-1]["text"] == "Deployed."
        client.request("turn/start", threadId=thread, input=codex.text("And now?"))
        client.until(lambda message: message.get("params", {}).get("delta") == "me")
        Path("go").touch()
        client.until(lambda message: '"text": "Let me see."' in json.dumps(message))
    logged = read_log(workspace / "log")
    for line in map(json.loads, log.splitlines()):
        assert any(fits(line, each, varying=["pid"]) for each in logged), line


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@runs(shown=Example("text", "└─ invoke_agent"))
async def test_a_turns_spans_make_the_tree_shown(shown, model):
    @tool
    async def refund(order: int) -> str:
        """Refund an order."""
        with trace.get_tracer("shop").start_as_current_span("your tool's spans"):
            return "refunded"

    def tree(parent, depth):
        for span in spans.named():
            if (span.parent and span.parent.span_id) == parent:
                yield depth, span.name
                yield from tree(span.context.span_id, depth + 1)

    config = model.config("codex", programs.codex())
    config["agents"]["list"] = [{"id": "support"}]
    with recording() as spans, trace.get_tracer("shop").start_as_current_span("your own span"):
        async with Host(config, tools=[refund]) as host:
            await host.run("Refund order 7", agent="support")
    lines = re.findall(r"(?m)^([ │├└─]*)(.+?)(?:  .*)?$", shown)
    assert list(tree(None, 0)) == [(len(branch) // 3, name) for branch, name in lines]
