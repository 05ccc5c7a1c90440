"""`credentials`: each turn runs on its own key, however many tenants a host has."""

import anyio
import pytest

from codex.own_home import own_home  # noqa: F401
from codex.support import ON_EACH_RELEASE, guardians
from disk import files_with
from harness_host.testing import fail, say
from harness_protocol.errors import AuthError

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


def key_of(request):
    return request.headers["authorization"].removeprefix("Bearer ")


@ON_EACH_RELEASE
async def test_more_tenants_than_children_each_keep_their_key_and_thread(open_host, model, home):
    names, children = [f"tenant-{n}" for n in range(6)], []

    async def converse(name):
        for _ in range(2):
            await host.session(name).run(name)
            children.append(len(guardians()))

    options = {"harness": {"maxChildren": 2}, "credentials": lambda turn: f"sk-of-{turn.session}"}
    async with open_host(**options) as host, anyio.create_task_group() as group:
        for name in names:
            group.start_soon(converse, name)
    seen = sorted((key_of(request), request.texts) for request in model.requests)
    assert seen == [(f"sk-of-{n}", texts) for n in names for texts in ([n], [n, "ok", n])]
    assert max(children) <= 2
    assert files_with("sk-of-", home) == []


@ON_EACH_RELEASE
async def test_a_session_keeps_its_thread_when_its_key_changes(open_host, model):
    keys = ["sk-the-first", "sk-the-second", "sk-the-first", None]
    async with open_host() as host:
        for n, key in enumerate(keys):
            result = await host.session("s").run(f"{n}", credentials=lambda _, key=key: key)
            assert result.thread == ("resumed" if n else "new")
    assert [*map(key_of, model.requests)] == [*keys[:3], model.api_key]
    assert model.requests[-1].texts == ["0", "ok", "1", "ok", "2", "ok", "3"]


@ON_EACH_RELEASE
async def test_a_tenants_turn_has_nothing_of_the_hosts_account(own, model, monkeypatch):
    own.log_in()
    monkeypatch.setenv("OPENAI_ORGANIZATION", "org-of-the-host")
    monkeypatch.setenv("CODEX_API_KEY", "sk-of-the-host")
    harness = {"command": own.command, "env": {"CODEX_HOME": str(own.path)}}
    model.script(fail(401), say("never"))
    async with own.host(config={"harnesses": {"codex": harness}}) as host:
        with pytest.raises(AuthError):
            await host.run("go", credentials=lambda _: "sk-of-the-tenant")
    assert [*map(key_of, model.requests)] == ["sk-of-the-tenant"]
    assert "openai-organization" not in model.requests[0].headers
    assert files_with("sk-of-the-tenant", own.path) == []
