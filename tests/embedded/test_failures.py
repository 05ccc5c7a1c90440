"""Failures of the provider and of the route."""

import socket

import pytest

from embedded.support import APIS, configured, only, run_once
from harness_host import Host, events
from harness_host.errors import AuthError, ConfigError, HostError, OverloadedError, StalledError
from harness_host.testing import Gate, ScriptedModel, cut, fail, partial, patch, say, wait

pytestmark = pytest.mark.anyio
each_api = pytest.mark.parametrize("api", APIS)


@each_api
@pytest.mark.parametrize(
    ("step", "kind", "requests"),
    [
        (fail(401), "auth", 1),
        (fail(404), "model", 1),
        (fail(429, "insufficient_quota"), "usage_limit", 1),
        (fail(429, "insufficient_quota", in_stream=True), "usage_limit", 1),
        (fail(429, retry_after=0), "rate_limit", 3),
        (fail(503, retry_after=0), "overloaded", 3),
        (fail(400, "context_length_exceeded"), "context_overflow", 1),
    ],
)
async def test_a_failure_is_classified_and_retried_only_if_it_may_pass(api, step, kind, requests):
    with ScriptedModel(default=step) as model, pytest.raises(HostError) as caught:
        await run_once(configured(model, api))
    assert (caught.value.kind, len(model.requests)) == (kind, requests)
    assert caught.value.result.replay_safe


async def test_a_long_retry_after_is_reported_and_not_waited_for():
    with ScriptedModel(fail(429, retry_after=60)) as model, pytest.raises(HostError) as caught:
        await run_once(configured(model))
    assert caught.value.result.error.retry_after_seconds == 60


@each_api
@pytest.mark.parametrize("ending", [cut(), fail(500)])
async def test_a_half_streamed_message_is_discarded_and_retried(api, ending):
    with ScriptedModel(partial("Half"), ending, say("Whole.")) as model:
        seen, result = await run_once(configured(model, api))
    assert result.text == "Whole."
    [discarded] = only(events.MessageDiscarded, seen)
    assert discarded.item_id == only(events.TextDelta, seen)[0].item_id
    assert [notice.kind for notice in only(events.Notice, seen)] == ["retry"]


@each_api
async def test_a_stalled_stream_ends_the_turn(api):
    with (
        ScriptedModel(partial("Hel"), wait(Gate()), say("lo")) as model,
        pytest.raises(StalledError, match="stallSeconds") as caught,
    ):
        await run_once(configured(model, api, limits={"stallSeconds": 0.5}))
    assert caught.value.result.text == "Hel"


async def test_a_server_that_is_down_is_named():
    with ScriptedModel() as model, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        provider = {"baseUrl": f"http://{address}/v1"}
        with pytest.raises(OverloadedError, match=address):
            await run_once(configured(model, provider=provider, limits={"maxRetries": 0}))


async def test_a_failure_after_a_write_is_not_replay_safe(workspace):
    with ScriptedModel(patch("a.txt", "x"), fail(401)) as model, pytest.raises(AuthError) as caught:
        async with Host(configured(model), access="workspace-write") as host:
            await host.run("Go", workspace=workspace)
    assert not caught.value.result.replay_safe


@each_api
async def test_another_provider_gets_nothing_of_the_vendors_environment(api, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "AUTH_TOKEN", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "vendor-only")
        monkeypatch.setenv(f"ANTHROPIC_{name}", "vendor-only")
    for vendor in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{vendor}_CUSTOM_HEADERS", "x-GATEWAY: vendor-only")
    with ScriptedModel(say("ok")) as model:
        config = configured(model, api)
        del config["models"]["providers"]["local"]["apiKey"]
        await run_once(config)
    headers = model.requests[0].headers
    assert "vendor-only" not in str(headers)
    assert not {"authorization", "x-api-key"} & headers.keys()


@pytest.mark.parametrize(
    ("ref", "path"),
    [("openai/gpt-5.5", "/v1/responses"), ("anthropic/claude-opus-4-8", "/v1/messages")],
)
async def test_a_vendor_needs_only_its_variables(ref, path, monkeypatch):
    vendor = ref.partition("/")[0].upper()
    with ScriptedModel(say("ok")) as model:
        monkeypatch.setenv(f"{vendor}_BASE_URL", f"{model.url}/v1")
        monkeypatch.setenv(f"{vendor}_API_KEY", "made-up-key")
        _, result = await run_once({}, model=ref)
    [request] = model.requests
    assert (result.runtime, request.path) == ("embedded", path)
    assert request.headers["authorization"] == "Bearer made-up-key"


@pytest.mark.parametrize("vendor", ["openai", "anthropic"])
@pytest.mark.parametrize("own_url", ["", "/own"])
async def test_a_vendors_variables_do_not_follow_its_provider_to_another_url(
    vendor, own_url, monkeypatch
):
    for name in ("API_KEY", "AUTH_TOKEN", "ORG_ID"):
        monkeypatch.setenv(f"{vendor.upper()}_{name}", "vendor-only")
    monkeypatch.setenv(f"{vendor.upper()}_CUSTOM_HEADERS", "x-gateway: vendor-only")
    with ScriptedModel(fail(401)) as model:
        if own_url:
            monkeypatch.setenv(f"{vendor.upper()}_BASE_URL", model.url + own_url)
        config = {"models": {"providers": {vendor: {"baseUrl": f"{model.url}/v1"}}}}
        with pytest.raises(AuthError, match=r"apiKey \(none is set for 127"):
            await run_once(config, model=f"{vendor}/m1")
    assert "vendor-only" not in str(model.requests[0].headers)


async def test_a_vendors_own_url_may_be_repeated_in_the_config(monkeypatch):
    with ScriptedModel(say("ok")) as model:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{model.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "made-up-key")
        await run_once({"models": {"providers": {"openai": {"baseUrl": f"{model.url}/v1/"}}}})
    assert model.requests[0].headers["authorization"] == "Bearer made-up-key"


async def test_a_missing_key_says_which_to_set():
    with pytest.raises(AuthError, match="ANTHROPIC_API_KEY"):
        await run_once({}, model="anthropic/claude-opus-4-8")


@pytest.mark.parametrize(
    ("provider", "remedy"),
    [
        ({"apiKey": "made-up-key"}, r"set models\.providers\.acme\.baseUrl"),
        ({"baseUrl": "http://127.0.0.1:port"}, "baseUrl"),
        ({"baseUrl": "URL", "apiKey": "made-up\nkey"}, "one line of ASCII"),
        ({"baseUrl": "URL", "headers": {"x-a": "made-up\r\nx-b: c"}}, "x-a"),
        ({"baseUrl": "URL", "headers": {"x a": "made-up"}}, "(?i)x a"),
    ],
)
async def test_a_route_that_cannot_work_is_a_config_error(provider, remedy):
    with ScriptedModel() as model:
        provider = {k: model.url if v == "URL" else v for k, v in provider.items()}
        with pytest.raises(ConfigError, match=remedy) as caught:
            await run_once({"models": {"providers": {"acme": provider}}}, model="acme/m1")
    assert "made-up" not in str(caught.value)
    assert not model.requests


def test_a_misspelt_limit_is_refused():
    with pytest.raises(ConfigError, match=r"maxStep.*maxSteps"):
        Host({"plugins": {"entries": {"embedded": {"config": {"maxStep": 3}}}}})
