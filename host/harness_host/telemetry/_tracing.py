"""OpenTelemetry spans for turns, attempts and tools, in the GenAI conventions."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import msgspec

from harness_protocol import Route, Secrets, TokenUsage, __version__
from harness_protocol.events import ToolStarted

if TYPE_CHECKING:
    from opentelemetry import trace

CAPTURE_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"

Attributes = dict[str, str | int | None]


class Span:
    """Wraps an OpenTelemetry span. When tracing is off, its methods do nothing."""

    def __init__(self, inner: "trace.Span | None") -> None:
        self._inner = inner

    @classmethod
    def of_turn(cls, turn_id: str, session: str | None) -> "Span":
        # Importing OpenTelemetry is slow. Tracing can be on only if the program has already
        # imported it, or the environment names a provider.
        if "opentelemetry.trace" in sys.modules or "OTEL_PYTHON_TRACER_PROVIDER" in os.environ:
            attributes: Attributes = {"harness_host.turn.id": turn_id}
            attributes["gen_ai.conversation.id"] = session
            return _start(None, "invoke_agent", "", attributes)
        return UNTRACED

    def of_attempt(self, route: Route, runtime: str) -> "Span":
        if self._inner is None:
            return self
        attributes: Attributes = {
            "gen_ai.provider.name": route.provider,
            "gen_ai.request.model": route.model,
            "harness_host.runtime": runtime,
        }
        self.set(attributes)
        return _start(self._inner, "chat", route.model, attributes)

    def of_tool(self, tool: ToolStarted) -> "Span":
        if self._inner is None:
            return self
        attributes: Attributes = {
            "gen_ai.tool.name": tool.name,
            "gen_ai.tool.call.id": tool.item_id,
            "gen_ai.tool.type": "extension" if tool.native else "function",
        }
        return _start(self._inner, "execute_tool", tool.name, attributes)

    def set(self, attributes: Attributes) -> None:
        if self._inner is not None:
            self._inner.set_attributes({k: v for k, v in attributes.items() if v is not None})

    def set_usage(self, usage: TokenUsage) -> None:
        self.set(
            {
                "gen_ai.usage.input_tokens": usage.input_tokens,
                "gen_ai.usage.output_tokens": usage.output_tokens,
                "gen_ai.usage.cache_read.input_tokens": usage.cached_input_tokens,
            }
        )

    def set_content(self, prompt: str, answer: str, secrets: Secrets) -> None:
        """Attach the conversation, only if the standard variable asks for it."""
        if self._inner is not None and os.environ.get(CAPTURE_CONTENT, "").lower() == "true":
            for side, role, text in (("input", "user", prompt), ("output", "assistant", answer)):
                messages = [
                    {"role": role, "parts": [{"type": "text", "content": secrets.redact(text)}]}
                ]
                self.set({f"gen_ai.{side}.messages": msgspec.json.encode(messages).decode()})

    def current(self) -> AbstractContextManager[object]:
        """Make this the parent of the spans that the user's code starts."""
        if self._inner is None:
            return nullcontext()
        from opentelemetry import trace

        # Exceptions are not recorded, because their text can quote the conversation.
        return trace.use_span(self._inner, record_exception=False, set_status_on_exception=False)

    def end(self, error_type: str | None = None) -> None:
        if self._inner is not None:
            if error_type:
                from opentelemetry import trace

                self._inner.set_attribute("error.type", error_type)
                self._inner.set_status(trace.StatusCode.ERROR)
            self._inner.end()


UNTRACED = Span(None)


def _start(parent: "trace.Span | None", operation: str, subject: str, more: Attributes) -> Span:
    from opentelemetry import trace

    inner = trace.get_tracer("harness_host", __version__).start_span(
        f"{operation} {subject}".strip(),
        context=trace.set_span_in_context(parent) if parent else None,
        kind=trace.SpanKind.CLIENT if operation == "chat" else trace.SpanKind.INTERNAL,
    )
    if not inner.is_recording() and not inner.get_span_context().is_valid:
        return UNTRACED
    span = Span(inner)
    span.set({"gen_ai.operation.name": operation, **more})
    return span
