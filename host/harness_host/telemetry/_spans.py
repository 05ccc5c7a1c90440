"""A turn's OpenTelemetry spans, in the GenAI conventions.

The turn is an `invoke_agent` span. Its children are a `chat` span for each model call that the
runtime reports, and an `execute_tool` span for each tool call. A submitted turn's parent is the
`submit` span of the process that stored it.
"""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import msgspec
from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import AttributeValue

from harness_host.telemetry import _attributes
from harness_host.telemetry._attributes import Attributes
from harness_protocol import (
    Attempt,
    Entry,
    HostError,
    Route,
    Secrets,
    TurnResult,
    __version__,
    events,
    plain_json,
)

CAPTURE_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
# Not the program's own propagators, which would also put its baggage in the store.
_HEADERS = TraceContextTextMapPropagator()


@contextmanager
def submit_span(session: str) -> Iterator[dict[str, str]]:
    attributes = {"gen_ai.conversation.id": session}
    tracer = trace.get_tracer("harness_host", __version__)
    span = tracer.start_span("submit", kind=trace.SpanKind.PRODUCER, attributes=attributes)
    headers: dict[str, str] = {}
    _HEADERS.inject(headers, trace.set_span_in_context(span))
    kind = None
    try:
        yield headers
    except HostError as error:
        kind = error.info.kind
        raise
    finally:
        _end(span, kind)


class TurnTrace:
    """Makes the spans of one turn. Making it starts `span`, the turn's own, and `end` ends that.

    The spans hold nothing of the conversation, unless the standard variable asks for it.
    """

    def __init__(
        self,
        turn_id: str,
        session: str | None,
        agent: str | None,
        secrets: Secrets,
        parent: Mapping[str, str] | None,
    ) -> None:
        self._parent = _HEADERS.extract(parent) if parent else None
        self._secrets = secrets
        self._tracer = trace.get_tracer("harness_host", __version__)
        self._common: Attributes = {"gen_ai.agent.name": agent, "gen_ai.conversation.id": session}
        self._model = ""
        self._request: Attributes = {}
        self._descriptions: dict[str, str] = {}
        self._last_reason: events.FinishReason | None = None
        self._started_at = time.time_ns()
        own: Attributes = {"harness_host.turn.id": turn_id}
        self.span = self._start("invoke_agent", agent, own, self._started_at)

    def use_route(self, route: Route, runtime: str) -> None:
        """Note the model of the next attempt. The turn's span names the last one tried."""
        chosen = {**_attributes.of_model(route), "harness_host.runtime": runtime}
        self._model, self._last_reason = route.model, None
        self._request = {**chosen, **_attributes.of_request(route)}
        self.span.set_attributes(_known(chosen))

    def begin_attempt(self, attempt: Attempt, *, wants_json: bool) -> None:
        self._descriptions = {tool.name: tool.description for tool in attempt.tools}
        if wants_json:
            self._request["gen_ai.output.type"] = "json"
            self.span.set_attribute("gen_ai.output.type", "json")
        if attempt.instructions:
            self._capture(self.span, "gen_ai.system_instructions", _parts(attempt.instructions))

    def fail_attempt(self, kind: str) -> None:
        """Leave a mark on the turn's span, since a fallback model may still complete the turn."""
        names = ("gen_ai.provider.name", "gen_ai.request.model", "harness_host.runtime")
        tried = {name: self._request.get(name) for name in names}
        self.span.add_event("harness_host.attempt.failed", _known({**tried, "error.type": kind}))

    def add_model_call(self, call: events.ModelCall) -> None:
        # A harness on another machine has another clock, so we keep its times within the turn.
        now = time.time_ns()
        start = int(min(max(call.started_at * 1e9, self._started_at), now))
        end = int(min(max(call.ended_at * 1e9, start), now))
        attributes = {**self._request, **_attributes.of_response(call)}
        self._last_reason = call.finish_reason
        _end(self._start("chat", self._model, attributes, start), call.error, end)

    def start_tool(self, tool: events.ToolStarted) -> trace.Span:
        attributes: Attributes = {
            "gen_ai.tool.name": tool.name,
            "gen_ai.tool.call.id": tool.item_id,
            "gen_ai.tool.type": "extension" if tool.native else "function",
        }
        if not tool.native:
            attributes["gen_ai.tool.description"] = self._descriptions.get(tool.name) or None
        return self._start("execute_tool", tool.name, attributes)

    def end_tool(
        self, span: trace.Span, started: events.ToolStarted, end: events.ToolFinished
    ) -> None:
        self._capture(span, "gen_ai.tool.call.arguments", started.arguments)
        if end.status == "completed":
            self._capture(span, "gen_ai.tool.call.result", end.output)
        _end(span, None if end.status == "completed" else end.status)

    def add_messages(self, entries: Sequence[Entry], result: TurnResult) -> None:
        """Attach the user's messages among the turn's entries, and the answer."""
        asked = [{"role": "user", "parts": _parts(e.text)} for e in entries if e.role == "user"]
        self._capture(self.span, "gen_ai.input.messages", asked)
        if reason := self._finish_reason(result):
            answer = {"role": "assistant", "parts": _parts(result.text), "finish_reason": reason}
            self._capture(self.span, "gen_ai.output.messages", [answer])

    def end(self, result: TurnResult) -> None:
        attributes = _attributes.of_usage(result.usage)
        if reason := self._finish_reason(result):
            attributes["gen_ai.response.finish_reasons"] = [reason]
        self.span.set_attributes(_known(attributes))
        _end(self.span, result.error.kind if result.error else None)

    def _finish_reason(self, result: TurnResult) -> events.FinishReason | None:
        if result.steered:
            return None  # The turn that it joined has the answer.
        if result.status != "completed":
            return "error" if result.error else "interrupted"
        return self._last_reason if self._last_reason in ("length", "content_filter") else "stop"

    def _start(
        self, operation: str, subject: str | None, more: Attributes, at: int | None = None
    ) -> trace.Span:
        is_turn = operation == "invoke_agent"
        return self._tracer.start_span(
            f"{operation} {subject}" if subject else operation,
            context=self._parent if is_turn else trace.set_span_in_context(self.span),
            kind=trace.SpanKind.CLIENT if operation == "chat" else trace.SpanKind.INTERNAL,
            attributes=_known({"gen_ai.operation.name": operation, **self._common, **more}),
            start_time=at,
        )

    def _capture(self, span: trace.Span, name: str, content: object) -> None:
        if os.environ.get(CAPTURE_CONTENT, "").lower() == "true":
            masked = self._secrets.redact_json(plain_json(content))
            span.set_attribute(name, msgspec.json.encode(masked).decode())


def _end(span: trace.Span, error_type: str | None, at: int | None = None) -> None:
    if error_type:
        span.set_attribute("error.type", error_type)
        span.set_status(trace.StatusCode.ERROR)
    span.end(at)


def _known(attributes: Attributes) -> dict[str, AttributeValue]:
    return {name: value for name, value in attributes.items() if value is not None}


def _parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "content": text}] if text else []
