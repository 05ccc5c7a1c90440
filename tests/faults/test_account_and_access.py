"""A turn runs where, as whom and with what access it was asked to."""

import pytest

from faults.support import failure, open_host, streamed
from harness_codex.testing import FakeCodex, patch, shell
from harness_host import Host, events
from puppet import of_type

pytestmark = pytest.mark.anyio

KEY = "sk-from-the-environment"


async def test_a_missing_pinned_harness_spawns_nothing_despite_a_fallback():
    with FakeCodex() as fake:
        config = fake.config()
        defaults = config["agents"]["defaults"]
        defaults["model"] = {"primary": "openai/gpt-5.4", "fallbacks": [defaults["model"]]}
        defaults["models"]["openai/gpt-5.4"] = {"agentRuntime": {"id": "missing"}}
        async with Host(config) as host:
            assert (await failure(host.run("hi"))).kind == "selection"
    assert fake.launches == []


async def test_a_login_wins_over_a_key_in_the_environment(monkeypatch, home):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    (home / ".codex").mkdir()
    (home / ".codex" / "auth.json").write_text("{}")
    fake = FakeCodex()
    async with open_host(fake) as host:
        await host.run("hi")
    assert KEY not in str([fake.launches, fake.requests])


async def test_without_a_login_the_key_is_used_and_only_the_environment_carries_it(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    fake = FakeCodex(logged_in=False)
    async with open_host(fake) as host:
        await host.run("hi")
    launch = fake.launches[-1]
    assert KEY in launch.env.values()
    assert KEY not in str([launch.argv, fake.requests])


async def test_a_denied_native_tool_does_not_run_even_with_full_access(version):
    with FakeCodex(shell("ls"), patch("a.txt", "a"), version=version) as fake:
        async with Host(fake.config() | {"tools": {"deny": ["exec"]}}, access="full") as host:
            finished = of_type(await streamed(host), events.ToolFinished)
    assert [(e.name, e.status) for e in finished] == [
        ("exec", "denied"),
        ("apply_patch", "completed"),
    ]


async def test_each_turn_has_the_access_that_it_asked_for(version):
    with FakeCodex(version=version) as fake:
        for accesses in (["full", "read-only", "full"], ["read-only", "workspace-write"]):
            async with Host(fake.config()) as host:
                for access in accesses:
                    await host.session("s").run("hi", access=access)
    assert [turn["sandboxPolicy"]["type"] for turn in fake.params("turn/start")] == [
        "dangerFullAccess",
        "readOnly",
        "dangerFullAccess",
        "readOnly",
        "workspaceWrite",
    ]
