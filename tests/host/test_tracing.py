import json
import subprocess
import sys
import time

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, Decision, Sampler, SamplingResult
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as conventions

import programs
from harness_host import errors, events, tool
from harness_protocol import TokenUsage, ToolCall
from puppet import Hold, Puppet, emitting, events_of, host_of, of_type
from traces import recording

pytestmark = pytest.mark.anyio

CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
REASONS = "gen_ai.response.finish_reasons"


@pytest.fixture
def spans():
    with recording() as recorded:
        yield recorded


def model_call(**facts):
    now = time.time()
    return events.ModelCall(**{"started_at": now, "ended_at": now, **facts})


async def one_call(attempt, host):
    host.emit(model_call(finish_reason="stop"))
    host.emit(events.Message("m", "{}"))


@tool
async def lookup(what: str) -> str:
    """Look it up."""
    with trace.get_tracer("mine").start_as_current_span("query"):
        return "private result"


async def uses_a_tool(attempt, host):
    host.emit(model_call(finish_reason="tool_call", usage=TokenUsage(5, 2)))
    await host.call_tool(ToolCall("c", "lookup", {"what": "private argument"}))
    host.emit(model_call(finish_reason="stop", usage=TokenUsage(9, 3, 4, 1), model="m1-2026"))
    host.emit(events.Usage(14, 5, 4, 1))
    host.emit(events.Message("m", "private answer"))


def with_provider(name="puppet", **settings):
    pinned = {**settings, "agentRuntime": {"id": "puppet"}}
    return {
        "config": {"models": {"providers": {name: pinned}}},
        "defaults": {"model": f"{name}/m1"},
    }


async def test_model_calls_and_tools_lie_side_by_side_in_the_turn(spans):
    async with host_of(Puppet(uses_a_tool), tools=[lookup]) as host:
        with trace.get_tracer("mine").start_as_current_span("request"):
            await host.session("s").run("private prompt", instructions="private rules")
    names = {span.context.span_id: span.name for span in spans.named()}
    assert [(s.name, s.kind.name, s.parent and names[s.parent.span_id]) for s in spans.named()] == [
        ("request", "INTERNAL", None),
        ("invoke_agent", "INTERNAL", "request"),
        ("chat m1", "CLIENT", "invoke_agent"),
        ("execute_tool lookup", "INTERNAL", "invoke_agent"),
        ("query", "INTERNAL", "execute_tool lookup"),
        ("chat m1", "CLIENT", "invoke_agent"),
    ]
    assert not any("private" in span.to_json() for span in spans.named())


async def test_each_span_has_the_attributes_of_its_operation(spans):
    agents = {"defaults": {"model": "puppet/m1"}, "list": [{"id": "support"}]}
    async with host_of(Puppet(uses_a_tool), config={"agents": agents}, tools=[lookup]) as host:
        seen = await events_of(host.session("s").stream("hi", agent="Support"))
    common = {"gen_ai.agent.name": "support", "gen_ai.conversation.id": "s"}
    of_model = {
        "gen_ai.provider.name": "puppet",
        "gen_ai.request.model": "m1",
        "gen_ai.usage.cache_read.input_tokens": 4,
        "gen_ai.usage.reasoning.output_tokens": 1,
        "harness_host.runtime": "puppet",
        REASONS: ("stop",),
    }
    assert dict(spans.one("invoke_agent support").attributes) == common | of_model | {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.usage.input_tokens": 14,
        "gen_ai.usage.output_tokens": 5,
        "harness_host.turn.id": seen[0].turn_id,
    }
    assert dict(spans.named("chat")[1].attributes) == common | of_model | {
        "gen_ai.operation.name": "chat",
        "gen_ai.response.model": "m1-2026",
        "gen_ai.usage.input_tokens": 9,
        "gen_ai.usage.output_tokens": 3,
    }
    assert dict(spans.one("execute_tool").attributes) == common | {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "lookup",
        "gen_ai.tool.call.id": "c",
        "gen_ai.tool.type": "function",
        "gen_ai.tool.description": "Look it up.",
    }
    assert of_type(seen, events.ModelCall) == []


async def test_a_runtime_that_reports_no_model_call_has_no_chat_span(spans):
    async with host_of(Puppet(emitting(events.Usage(5, 2), events.Message("m", "hi")))) as host:
        await host.run("hi")
    assert spans.values("", "gen_ai.usage.input_tokens") == [5]


async def test_a_call_names_its_server_and_its_settings(spans):
    params = {"maxTokens": 9, "temperature": 0, "topP": 0.5, "stop": "END", "seed": "lucky"}
    options = with_provider(baseUrl="https://me:private@llm.example/v1?key=private", params=params)
    async with host_of(Puppet(one_call), **options) as host:
        await host.run("hi", output={"type": "object"})
    attributes = spans.one("chat").attributes
    assert {k: v for k, v in attributes.items() if k.startswith(("server", "gen_ai.request"))} == {
        "server.address": "llm.example",
        "server.port": 443,
        "gen_ai.request.model": "m1",
        "gen_ai.request.max_tokens": 9,
        "gen_ai.request.temperature": 0,
        "gen_ai.request.top_p": 0.5,
        "gen_ai.request.stop_sequences": ("END",),
    }
    assert type(attributes["gen_ai.request.temperature"]) is float
    assert spans.values("", "gen_ai.output.type") == ["json", "json"]
    assert set(attributes) - set(map(str, vars(conventions).values())) == {
        "server.address",
        "server.port",
        "harness_host.runtime",
    }


@pytest.mark.parametrize(
    ("provider", "url", "name"),
    [
        ("openai-codex", None, "openai"),
        ("claude-cli", None, "anthropic"),
        ("xai", None, "x_ai"),
        ("amazon-bedrock", None, "aws.bedrock"),
        ("mistral", "http://127.0.0.1:4000/v1", "mistral_ai"),
        ("openai", "https://acme.openai.azure.com/openai/v1", "azure.ai.openai"),
        ("google", "https://generativelanguage.googleapis.com/v1beta/openai", "gcp.gemini"),
        ("work", "https://us-east5-aiplatform.googleapis.com/v1", "gcp.vertex_ai"),
        ("work", "https://api.groq.com.example/v1", "work"),
    ],
)
async def test_a_known_provider_has_the_conventions_name(spans, provider, url, name):
    options = with_provider(provider, **({"baseUrl": url} if url else {}))
    async with host_of(Puppet(one_call), **options) as host:
        await host.run("hi")
    assert spans.values("", "gen_ai.provider.name") == [name, name]


@pytest.mark.parametrize("clock", [0.0, -5.0, 1e300])
async def test_a_harness_with_a_wrong_clock_has_its_calls_within_the_turn(spans, clock):
    async with host_of(Puppet(emitting(model_call(started_at=clock, ended_at=clock)))) as host:
        await host.run("hi")
    turn, call = spans.one("invoke_agent"), spans.one("chat")
    assert turn.start_time <= call.start_time <= call.end_time <= turn.end_time


async def test_a_failure_is_named_by_its_kind(spans):
    play = emitting(model_call(error="auth"), result=errors.AuthError("private"))
    async with host_of(Puppet(play)) as host:
        with pytest.raises(errors.AuthError):
            await host.run("hi")
    assert spans.values("", "error.type") == ["auth", "auth"]
    assert spans.values("", REASONS) == [("error",), ("error",)]
    assert [span.status.status_code.name for span in spans.named()] == ["ERROR", "ERROR"]
    assert not any("private" in span.to_json() for span in spans.named())


async def test_a_turn_that_a_fallback_completes_keeps_a_mark_of_the_failure(spans):
    failure = errors.OverloadedError("busy").as_result(replay_safe=True)
    puppets = Puppet(emitting(result=failure)), Puppet(one_call, id="spare")
    model = {"primary": "puppet/m1", "fallbacks": ["spare/m2"]}
    async with host_of(*puppets, defaults={"model": model}) as host:
        await host.run("hi")
    turn = spans.one("invoke_agent")
    assert turn.status.is_ok
    assert spans.values("", "gen_ai.request.model") == ["m2", "m2"]
    [mark] = turn.events
    assert mark.attributes["gen_ai.request.model"] == "m1"
    assert mark.attributes["error.type"] == "overloaded"


async def test_an_answer_that_was_cut_off_finishes_the_turn_with_length(spans):
    play = emitting(model_call(finish_reason="length"), events.Message("m", "Once upon"))
    async with host_of(Puppet(play)) as host:
        await host.run("hi")
    assert spans.one("invoke_agent").attributes[REASONS] == ("length",)


async def test_an_interrupt_is_no_error(spans):
    async with host_of(Puppet(hold := Hold())) as host, host.stream("hold") as turn:
        await hold.reached.wait()
        await turn.interrupt()
    assert spans.one("invoke_agent").attributes[REASONS] == ("interrupted",)
    assert spans.one("invoke_agent").status.is_ok


async def test_a_turn_for_an_unknown_agent_is_traced_as_a_config_error(spans):
    async with host_of(Puppet()) as host:
        with pytest.raises(errors.ConfigError):
            await host.run("hi", agent="nobody")
    assert [(s.name, s.attributes["error.type"]) for s in spans.named()] == [
        ("invoke_agent", "config")
    ]


async def test_content_is_opt_in_and_holds_no_secret(spans, monkeypatch):
    def text(content):
        return [{"type": "text", "content": content}]

    monkeypatch.setenv(CAPTURE, "true")
    key = "sk-0123456789abcdef"
    async with host_of(Puppet(uses_a_tool), tools=[lookup], **with_provider(apiKey=key)) as host:
        await host.run("hi", instructions=f"Never say {key}")
    turn, call = spans.one("invoke_agent").attributes, spans.one("execute_tool").attributes
    assert json.loads(turn["gen_ai.input.messages"]) == [{"role": "user", "parts": text("hi")}]
    assert json.loads(turn["gen_ai.output.messages"]) == [
        {"role": "assistant", "parts": text("private answer"), "finish_reason": "stop"}
    ]
    assert json.loads(turn["gen_ai.system_instructions"])[0]["content"].startswith("Never say")
    assert json.loads(call["gen_ai.tool.call.arguments"]) == {"what": "private argument"}
    assert json.loads(call["gen_ai.tool.call.result"]) == "private result"
    assert not any(key in span.to_json() for span in spans.named())


async def test_a_sampler_is_told_the_operation_and_the_model():
    class Watching(Sampler):
        def should_sample(self, context, trace_id, name, kind=None, attributes=None, *_, **__):
            told.append(
                (attributes["gen_ai.operation.name"], attributes.get("gen_ai.request.model"))
            )
            return SamplingResult(Decision.RECORD_AND_SAMPLE, attributes)

        def get_description(self):
            return "watching"

    told = []
    with recording(sampler=Watching()):
        async with host_of(Puppet(one_call)) as host:
            await host.run("hi")
    assert told == [("invoke_agent", None), ("chat", "m1")]


async def test_a_harness_is_told_whether_anyone_records_the_turn():
    async with host_of(puppet := Puppet(one_call)) as host:
        await host.run("no provider")
        with recording(sampler=ALWAYS_OFF):
            await host.run("sampled out")
        with recording():
            await host.run("recorded")
    assert [attempt.traced for attempt in puppet.attempts] == [False, False, True]


@pytest.mark.slow
def test_a_program_that_does_not_trace_never_imports_opentelemetry():
    program = """if True:
        import sys, anyio, puppet

        async def main():
            async with puppet.host_of(puppet.Puppet()) as host:
                await host.run("hi")

        anyio.run(main)
        assert "opentelemetry" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", program], cwd=programs.ROOT / "tests", check=True)
