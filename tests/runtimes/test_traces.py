"""The spans of real runtimes, whose model calls the scripted model counts."""

import signal
import sys
import time
from itertools import pairwise

import anyio
import pytest

import processes
import programs
from harness_host import Host, errors, events, tool
from harness_host.testing import (
    Gate,
    ScriptedModel,
    call,
    cut,
    fail,
    partial,
    say,
    shell,
    usage,
    wait,
)
from puppet import plugin
from runtimes import support
from traces import recording

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

REASONS = "gen_ai.response.finish_reasons"
CONFIGS = {
    **support.CONFIGS,
    "codex-scripts": lambda model: model.config("codex", programs.codex(), model="gpt-6-sol"),
    "codex-newest": lambda model: model.config("codex", programs.codex("newest")),
    "codex-oldest": lambda model: model.config("codex", programs.codex("0.125.0")),
}
REPORTING = [
    *map(support.case, ["embedded", "codex", "codex-scripts", "claude-cli"]),
    pytest.param("codex-newest", marks=pytest.mark.natives),
]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def spans():
    with recording() as recorded:
        yield recorded


@tool
async def lookup() -> str:
    """Look it up."""
    return "found"


async def at_first_text(host, act):
    async with host.stream("hi") as turn:
        while not isinstance(await anext(turn), events.TextDelta):
            pass
        await act(turn)
        await turn.wait()


async def kill(program):
    processes.send_to_all(processes.descendants(lambda argv: argv[:1] == [program]), signal.SIGKILL)


@pytest.mark.parametrize("runtime", REPORTING)
async def test_each_model_call_is_a_span_with_its_own_usage(runtime, spans, workspace):
    with ScriptedModel(say("Hello.")) as model:
        async with Host(CONFIGS[runtime](model), tools=[lookup], access="full") as host:
            session = host.session("s", workspace=workspace)
            await session.run("An earlier turn")
            spans.clear()
            model.script(
                *(usage(100, 11), call("lookup")),
                *(usage(200, 12, cached=50), shell("true")),
                *(usage(300, 13), say("Done.")),
            )
            await session.run("hi")
    assert spans.values("chat", REASONS) == [("tool_call",), ("tool_call",), ("stop",)]
    assert spans.values("chat", "gen_ai.usage.input_tokens") == [100, 200, 300]
    assert spans.values("chat", "gen_ai.usage.output_tokens") == [11, 12, 13]
    assert spans.values("chat", "gen_ai.usage.cache_read.input_tokens")[1] == 50
    assert spans.values("chat", "server.address") == ["127.0.0.1"] * 3
    turn, *inside = spans.named()
    assert turn.attributes["gen_ai.usage.input_tokens"] == 600
    assert [span.parent.span_id for span in inside] == [turn.context.span_id] * 5
    assert [span.name.split()[0] for span in inside] == ["chat", "execute_tool"] * 2 + ["chat"]
    assert all(a.end_time <= b.start_time for a, b in pairwise(spans.named("chat")))


@pytest.mark.parametrize("runtime", REPORTING)
async def test_a_model_call_does_not_last_while_its_tool_runs(runtime, spans, workspace):
    @tool
    async def clock() -> str:
        """Note the time."""
        # The Claude CLI starts a tool while the reply still streams. Codex reports the call later.
        while runtime == "claude-cli" and not spans.named("chat"):
            await anyio.sleep(0.01)
        ran_at.append(time.time_ns())
        return "noted"

    ran_at = []
    with ScriptedModel(call("clock"), say("Done.")) as model:
        async with Host(CONFIGS[runtime](model), tools=[clock], workspace=workspace) as host:
            await host.run("hi")
    first, second = spans.named("chat")
    assert first.end_time < ran_at[0] < second.start_time


@pytest.mark.parametrize("api", ["openai-completions", "openai-responses", "anthropic-messages"])
async def test_a_call_of_embedded_names_its_response(api, spans):
    with ScriptedModel(say("Hello.")) as model:
        async with Host(model.config("embedded", api=api)) as host:
            await host.run("hi")
    chat = spans.one("chat")
    assert chat.attributes["gen_ai.response.model"] == chat.attributes["gen_ai.request.model"]
    assert chat.attributes["gen_ai.response.id"]
    assert chat.attributes["gen_ai.request.stream"] is True
    seconds = (chat.end_time - chat.start_time) / 1e9
    assert 0 < chat.attributes["gen_ai.response.time_to_first_chunk"] <= seconds


@pytest.mark.parametrize("runtime", REPORTING)
@pytest.mark.parametrize("mishap", [[fail(500)], [partial("Hel"), cut()]], ids=["refused", "cut"])
async def test_a_retry_is_another_call(runtime, mishap, spans, workspace):
    with ScriptedModel(*mishap, say("Hello.")) as model:
        async with Host(CONFIGS[runtime](model), workspace=workspace) as host:
            await host.run("hi")
    assert len(model.requests) == 2
    assert spans.values("chat", "error.type") == ["overloaded", None]
    assert spans.values("chat", REASONS) == [("error",), ("stop",)]
    assert spans.one("invoke_agent").status.is_ok


@pytest.mark.parametrize("runtime", REPORTING)
async def test_a_call_that_fails_the_turn_has_the_turns_error(runtime, spans, workspace):
    with ScriptedModel(default=fail(400, message="no such setting")) as model:
        async with Host(CONFIGS[runtime](model), workspace=workspace) as host:
            with pytest.raises(errors.ModelError):
                await host.run("hi")
    assert spans.values("", "error.type") == ["model", "model"]


@pytest.mark.parametrize("runtime", REPORTING)
async def test_a_call_that_is_interrupted_says_so(runtime, spans, workspace):
    with ScriptedModel(partial("Once upon a time"), wait(Gate())) as model:
        async with Host(CONFIGS[runtime](model), workspace=workspace) as host:
            await at_first_text(host, lambda turn: turn.interrupt())
    assert spans.values("", REASONS) == [("interrupted",), ("interrupted",)]
    assert spans.values("", "error.type") == [None, None]


async def test_a_call_of_codex_does_not_last_while_a_hook_checks_its_tool(spans, workspace):
    async def check(event):
        checked_at.append(time.time_ns())

    checked_at, guard = [], plugin(lambda api: api.register_hook("before_tool_call", check))
    with ScriptedModel(shell("true"), say("Done.")) as model:
        async with Host(CONFIGS["codex"](model), plugins=[guard]) as host:
            await host.run("hi", access="full", workspace=workspace)
    assert spans.named("chat")[0].end_time <= checked_at[0]


@pytest.mark.natives
async def test_a_reply_that_the_claude_cli_fetches_whole_is_a_call_too(spans, workspace):
    with ScriptedModel(fail(404), usage(70, 7), say("Hello.")) as model:
        async with Host(CONFIGS["claude-cli"](model), workspace=workspace) as host:
            await host.run("hi")
    assert not model.requests[-1].body.get("stream")
    attributes = spans.named("chat")[-1].attributes
    assert (attributes[REASONS], attributes["gen_ai.usage.output_tokens"]) == (("stop",), 7)
    assert "gen_ai.request.stream" not in attributes


@pytest.mark.parametrize("runtime", [support.case("codex"), support.case("claude-cli")])
async def test_a_call_whose_program_dies_is_a_crash(runtime, spans, workspace):
    program = (programs.codex() if runtime == "codex" else programs.claude())[0]
    with ScriptedModel(partial("Once upon a time"), wait(Gate())) as model:
        async with Host(CONFIGS[runtime](model), workspace=workspace) as host:
            with pytest.raises(errors.CrashedError):
                await at_first_text(host, lambda _: kill(program))
    assert spans.values("", "error.type") == ["crashed", "crashed"]


async def test_model_calls_cross_the_stdio_protocol(spans, workspace):
    command = [sys.executable, "-m", "harness_codex", *programs.codex()]
    with ScriptedModel(call("lookup"), say("Done.")) as model:
        config = model.config("served", command, harness={"kind": "stdio"})
        async with Host(config, tools=[lookup], workspace=workspace) as host:
            await host.run("hi")
    assert spans.values("chat", REASONS) == [("tool_call",), ("stop",)]


@pytest.mark.natives
@pytest.mark.parametrize("runtime", ["opencode", "codex-oldest"])
async def test_a_runtime_that_hides_its_model_calls_shows_only_its_tools(runtime, spans, workspace):
    with ScriptedModel(call("lookup"), say("Done.")) as model:
        async with Host(CONFIGS[runtime](model), tools=[lookup], workspace=workspace) as host:
            await host.run("hi")
    assert [span.name for span in spans.named()] == ["invoke_agent", "execute_tool lookup"]
