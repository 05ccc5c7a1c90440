"""With `credentials`, each request carries its own turn's key, and nothing of anyone else's."""

import anyio
import psutil
import pytest

from embedded.support import ANSWERS, APIS, canned, configured, run_once
from harness_host import Host
from harness_host.errors import AuthError, ConfigError
from harness_host.testing import ScriptedModel, fail

pytestmark = pytest.mark.anyio


async def key_of(turn):
    return f"key-of-{turn.session}"


@pytest.mark.parametrize("api", APIS[::2])
async def test_hundreds_of_tenants_share_a_few_sockets(api):
    slots = anyio.Semaphore(10)

    async def run(name):
        async with slots:
            await host.session(name).run(name)

    with ScriptedModel() as model:
        async with Host(configured(model, api), credentials=key_of) as host:
            async with anyio.create_task_group() as group:
                for number in range(200):
                    group.start_soon(run, f"t{number}")
            ours = [c for c in psutil.Process().net_connections() if c.raddr]
            assert len([c for c in ours if model.url.endswith(f":{c.raddr.port}")]) <= 10
    assert len(model.requests) == 200
    for request in model.requests:
        assert request.headers["authorization"] == f"Bearer key-of-{request.prompt}"
        assert model.api_key not in str(request.headers)


@pytest.mark.parametrize("vendor", ["openai", "anthropic"])
async def test_no_other_login_is_sent_or_fallen_back_on(vendor, monkeypatch):
    with ScriptedModel(default=fail(401)) as model:
        monkeypatch.setenv(f"{vendor.upper()}_BASE_URL", f"{model.url}/v1")
        monkeypatch.setenv(f"{vendor.upper()}_CUSTOM_HEADERS", "x-api-key: hosts\nx-team: a")
        for name in (
            "OPENAI_API_KEY",
            "OPENAI_ORG_ID",
            "ANTHROPIC_API_KEY",
            "ANTHROPIC_AUTH_TOKEN",
        ):
            monkeypatch.setenv(name, "hosts")
        headers = {"authorization": "Bearer hosts", "api-key": "hosts"}
        config = {"models": {"providers": {vendor: {"headers": headers}}}}
        with pytest.raises(AuthError, match="key that credentials gave"):
            await run_once(config, model=f"{vendor}/m1", runtime="embedded", credentials=key_of)
    [request] = model.requests
    assert ("hosts" in str(request.headers), request.headers["x-team"]) == (False, "a")
    assert request.headers["authorization"].startswith("Bearer key-of-")


async def test_a_login_in_the_url_does_not_replace_the_tenants_key():
    with ScriptedModel() as model:
        url = model.url.replace("//", "//me:hunter2@")
        with pytest.raises(ConfigError, match="has a login"):
            await run_once(configured(model, provider={"baseUrl": url}), credentials=key_of)
    assert not model.requests


@pytest.mark.parametrize(("credentials", "sent"), [(key_of, None), (None, "account=a")])
async def test_a_cookie_does_not_pass_between_tenants(credentials, sent):
    reply = 200, ANSWERS[APIS[1]], {"set-cookie": "account=a"}
    with canned(reply, reply) as (config, bodies):
        async with Host(config, credentials=credentials) as host:
            await host.session("a").run("Hello")
            await host.session("b").run("Hello")
    assert bodies[1]["cookie"] == sent


async def test_a_session_keeps_its_conversation_when_its_key_changes():
    keys = iter(["first-key", None, "third-key"])
    with ScriptedModel() as model:
        async with Host(configured(model), credentials=lambda _: next(keys)) as host:
            for prompt in ("One", "Two", "Three"):
                await host.session("s").run(prompt)
    sent = [request.headers["authorization"].split()[1] for request in model.requests]
    assert sent == ["first-key", model.api_key, "third-key"]
    assert model.requests[-1].texts[::2] == ["One", "Two", "Three"]
