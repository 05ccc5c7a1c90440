"""OpenTelemetry's metrics, and the trace of a submitted turn."""

from types import SimpleNamespace

import pytest
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ParentBased

import traces
from durable.support import client, refund_tool, until, worker
from harness_host import DEFER, Host, HostError, events
from harness_protocol.errors import BusyError, RateLimitError
from processes import wait_until
from puppet import Puppet, echo, host_of

pytestmark = pytest.mark.anyio


@pytest.fixture
def points(monkeypatch):
    """Turns metrics on, and gives a function that collects one metric's data points."""
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    monkeypatch.setattr(metrics, "get_meter_provider", lambda: provider)
    monkeypatch.setattr("harness_host.telemetry._metrics._COUNT_SECONDS", 0.01)

    def collect(name):
        data = reader.get_metrics_data()
        return [
            point
            for resource in (data.resource_metrics if data else ())
            for scope in resource.scope_metrics
            for metric in scope.metrics
            if metric.name == f"harness_host.{name}"
            for point in metric.data.data_points
        ]

    return collect


def turns(points):
    names = ("harness_host.turn.status", "error.type")
    return {tuple(map(point.attributes.get, names)): point.value for point in points("turns")}


async def test_each_turn_is_counted_once_by_its_result(points):
    async def play(attempt, host):
        if attempt.prompt == "fail":
            raise RateLimitError("slow down")
        await echo(attempt, host)

    async with host_of(Puppet(play)) as host:
        await host.run("one-off")
        for _ in range(2):
            await host.session("a").run("repeated", idempotency_key="k")
        with pytest.raises(HostError):
            await host.session("a").run("fail")
        await (await host.session("b").submit("no worker takes this")).interrupt()
    assert turns(points) == {
        ("completed", None): 2,
        ("failed", "rate_limit"): 1,
        ("interrupted", None): 1,
    }


async def test_a_parked_turn_is_an_open_request_and_is_counted_only_at_its_end(points):
    options = {"tools": [refund_tool([])], "approve": DEFER, "park": 0}
    async with client() as web:
        turn = await web.session("a").submit("Refund 7")
        async with worker(**options):
            request = await until(turn, events.ApprovalRequested)
        assert points("requests.open") == []
        async with worker(**options):
            await wait_until(lambda: [point.value for point in points("requests.open")] == [1])
            assert turns(points) == {}
            await web.answer(request.id, True)
            await turn.wait()
            await wait_until(lambda: [point.value for point in points("requests.open")] == [0])
    assert turns(points) == {("completed", None): 1}
    assert [point.count for point in points("turn.queue_wait")] == [1]


@pytest.mark.parametrize(("submitted_at", "waited"), [(940, 60), (1005, 0)])
async def test_a_submitted_turn_waits_from_its_submit(points, monkeypatch, submitted_at, waited):
    for module, now in (("_submit", submitted_at), ("_submitted", 1000)):
        clock = SimpleNamespace(time=lambda now=now: now)
        monkeypatch.setattr(f"harness_host.turns.{module}.time", clock)
    async with worker(echo) as host:
        await (await host.session("a").submit("hi")).wait()
    [point] = points("turn.queue_wait")
    assert (point.sum, point.attributes) == (waited, {"harness_host.turn.submitted": True})


async def test_children_are_counted_while_they_run(points, fake_codex):
    def children():
        return sum(point.value for point in points("children"))

    async with Host() as host:
        await host.run("hi")
        assert children() == 1
    assert [point.value for point in points("children")] == [0]


async def test_one_trace_follows_a_turn_from_its_submit_through_parking():
    options = {"tools": [refund_tool([])], "approve": DEFER, "park": 0}
    with traces.recording() as spans:
        async with client() as web:
            with trace.get_tracer("web").start_as_current_span("webhook"):
                turn = await web.session("a").submit("Refund 7")
            async with worker(**options):
                request = await until(turn, events.ApprovalRequested)
            await web.answer(request.id, True)
            with trace.get_tracer("worker").start_as_current_span("another trace"):
                async with worker(**options):
                    await turn.wait()
    webhook, submit = spans.one("webhook"), spans.one("submit")
    assert submit.parent.span_id == webhook.context.span_id
    assert [run.parent.span_id for run in spans.named("invoke_agent")] == [
        submit.context.span_id
    ] * 2
    assert {span.context.trace_id for span in spans.named("execute_tool")} == {
        webhook.context.trace_id
    }


async def test_a_turn_that_no_worker_ends_has_its_end_in_the_trace():
    with traces.recording() as spans:
        async with client() as web:
            turn = await web.session("a").submit("hi")
            with pytest.raises(BusyError):
                await web.session("a").submit("again", if_busy="reject")
            await turn.interrupt()
    assert spans.values("submit", "error.type") == [None, "busy"]
    assert spans.one("invoke_agent").parent.span_id == spans.named("submit")[0].context.span_id
    assert spans.values("invoke_agent", "gen_ai.response.finish_reasons") == [("interrupted",)]


async def test_a_worker_follows_the_submitters_choice_not_to_sample():
    async with client() as web:
        with traces.recording(sampler=ParentBased(ALWAYS_OFF)):
            unsampled = await web.session("a").submit("hi")
        untraced = await web.session("b").submit("hi")
        with traces.recording() as spans:
            async with worker(echo):
                await unsampled.wait()
                await untraced.wait()
    assert spans.values("invoke_agent", "harness_host.turn.id") == [untraced.id]
