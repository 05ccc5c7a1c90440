"""Finding Codex, and refusing one that will not do."""

import pytest

import programs
from harness_codex.testing import FakeCodex
from harness_host import Host, errors

pytestmark = pytest.mark.anyio


@pytest.fixture(params=programs.LOOPS)
def anyio_backend(request):
    return request.param


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.mark.natives
async def test_real_codex_0_124_is_refused(model):
    command = programs.codex("0.124.0")
    async with Host(model.config("codex", command)) as host:
        with pytest.raises(errors.HandshakeError) as raised:
            await host.run("go")
    assert all(part in raised.value.message for part in ("0.124.0", "0.125.0", command[0]))
    assert model.requests == []


@pytest.mark.parametrize(
    ("version", "floor"), [("0.125.0-alpha.1", {}), ("0.167.0", {"minVersion": "0.170"})]
)
async def test_a_version_below_either_floor_starts_no_thread(version, floor):
    with FakeCodex(version=version) as fake:
        async with Host(fake.config(harness=floor)) as host:
            with pytest.raises(errors.HandshakeError, match=version):
                await host.run("go")
        assert fake.params("thread/start") == []


async def test_the_program_on_path_comes_before_the_extra(model, home, monkeypatch):
    monkeypatch.setenv("PATH", str(home))
    async with Host(model.config()) as host:
        assert (await host.run("go")).text == "ok"
    script(home / "codex", 'echo "the one on PATH, for $1" >&2; exit 1')
    async with Host(model.config()) as host:
        with pytest.raises(errors.HandshakeError, match="the one on PATH, for app-server"):
            await host.run("go")


async def test_a_missing_command_is_never_replaced_by_another(model):
    async with Host(model.config("codex", ["/nowhere/codex", "app-server"])) as host:
        with pytest.raises(errors.SelectionError, match="/nowhere/codex"):
            await host.run("go")


@pytest.mark.parametrize(
    ("provider", "error", "words"),
    [
        ({"api": "openai-completions"}, errors.SelectionError, "openai-responses"),
        ({"params": {"temperature": 0}}, errors.SelectionError, "temperature"),
        ({"baseUrl": "http://me:secret@127.0.0.1/v1"}, errors.ConfigError, "apiKey or headers"),
    ],
)
async def test_a_route_that_codex_cannot_honour_is_refused(provider, error, words):
    with FakeCodex() as fake:
        local = {"baseUrl": "http://127.0.0.1/v1", "agentRuntime": {"id": "codex"}, **provider}
        async with Host({**fake.config(), "models": {"providers": {"local": local}}}) as host:
            with pytest.raises(error, match=words):
                await host.run("go", model="local/m1")
        assert fake.launches == []
