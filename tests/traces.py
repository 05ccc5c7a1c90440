"""Recording the spans that a test makes."""

from contextlib import contextmanager

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter


class Spans(InMemorySpanExporter):
    def named(self, prefix=""):
        """The finished spans whose name starts so, in the order of their starts."""
        found = (span for span in self.get_finished_spans() if span.name.startswith(prefix))
        return sorted(found, key=lambda span: span.start_time)

    def one(self, prefix):
        [span] = self.named(prefix)
        return span

    def values(self, prefix, attribute):
        return [span.attributes.get(attribute) for span in self.named(prefix)]


@contextmanager
def recording(**settings):
    """Turn tracing on. OpenTelemetry's own way to set a provider works once in a process."""
    spans, provider = Spans(), TracerProvider(shutdown_on_exit=False, **settings)
    provider.add_span_processor(SimpleSpanProcessor(spans))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trace, "get_tracer_provider", lambda: provider)
        yield spans
