import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from harness_host import errors, events, tool
from harness_protocol import ToolCall
from puppet import Puppet, emitting, host_of

pytestmark = pytest.mark.anyio


@pytest.fixture
def spans(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return lambda: {span.name: span for span in exporter.get_finished_spans()}


async def test_spans_nest_and_hold_no_content(spans):
    @tool
    async def lookup(what: str) -> str:
        """Look."""
        with trace.get_tracer("mine").start_as_current_span("query"):
            return "private result"

    async def play(attempt, host):
        await host.call_tool(ToolCall("c", "lookup", {"what": "private argument"}))
        host.emit(events.Usage(5, 2))
        host.emit(events.Message("m", "private answer"))

    async with host_of(Puppet(play), tools=[lookup]) as host:
        with trace.get_tracer("mine").start_as_current_span("request"):
            await host.session("s").run("private prompt")
    line = [
        spans()[n] for n in ("request", "invoke_agent", "chat m1", "execute_tool lookup", "query")
    ]
    assert [span.parent.span_id for span in line[1:]] == [s.context.span_id for s in line[:-1]]
    assert line[1].attributes["gen_ai.conversation.id"] == "s"
    assert line[2].attributes["gen_ai.usage.input_tokens"] == 5
    assert line[2].attributes["gen_ai.provider.name"] == "puppet"
    assert not any("private" in span.to_json() for span in line)


async def test_a_failure_is_named_by_its_kind(spans):
    async with host_of(Puppet(emitting(result=errors.AuthError("private")))) as host:
        with pytest.raises(errors.AuthError):
            await host.run("hi")
    assert [span.attributes["error.type"] for span in spans().values()] == ["auth", "auth"]
    assert not any("private" in span.to_json() for span in spans().values())


async def test_content_is_opt_in(spans, monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
    async with host_of(Puppet()) as host:
        await host.run("hi")
    assert "re: hi" in spans()["invoke_agent"].attributes["gen_ai.output.messages"]
