"""A child is replaced once anything that it was started from has changed."""

import base64
import json
import shutil
import tempfile
from pathlib import Path

import pytest

import disk
from codex.own_home import LOGIN, each_release, own_home  # noqa: F401
from codex.support import conversation, guardians, until
from harness_codex.testing import FakeCodex
from harness_host import Host, errors
from harness_host.testing import Gate, say, shell, wait

pytestmark = pytest.mark.anyio


@pytest.mark.slow
async def test_a_session_follows_each_login_logout_and_key(own, model, monkeypatch, home):
    async def key_used():
        prompts.append(f"turn {len(prompts)}")
        await host.session("s").run(prompts[-1])
        assert conversation(model.requests[-1], *prompts) == prompts
        await until(lambda: len(guardians()) == 1)
        return own.key_used

    prompts = []
    (own.path / "auth.json").write_text("")  # Only Codex can tell that this is no login.
    monkeypatch.setenv("OPENAI_API_KEY", "sk-first-variable")
    async with own.host() as host:
        assert await key_used() == "sk-first-variable"
        for login in (LOGIN, "sk-another-login"):
            own.log_in(login)
            assert await key_used() == login
        (own.path / "auth.json").unlink()
        monkeypatch.setenv("OPENAI_API_KEY", "sk-second-variable")
        assert await key_used() == "sk-second-variable"
        monkeypatch.delenv("OPENAI_API_KEY")
        with pytest.raises(errors.AuthError):
            await host.run("go")
        own.log_in()
        assert await key_used() == LOGIN
        (other := home / "other").mkdir()
        shutil.copy(own.path / "config.toml", other)
        own.path = other
        own.log_in("sk-of-another-home")
        monkeypatch.setenv("CODEX_HOME", str(other))
        assert await key_used() == "sk-of-another-home"


@pytest.mark.slow
async def test_a_running_turn_keeps_its_child(own, model):
    own.log_in()
    model.script(wait(gate := Gate()), say("undisturbed"))
    async with own.host() as host, host.stream("slow") as turn:
        await gate.reached()
        own.log_in("sk-another-login")
        await host.run("go")
        assert own.key_used == "sk-another-login"
        gate.open()
        assert (await turn.wait()).text == "undisturbed"


@pytest.mark.slow
async def test_a_deleted_private_home_or_hook_socket_is_made_again(
    open_host, model, home, monkeypatch
):
    with tempfile.TemporaryDirectory() as temporary:
        monkeypatch.setattr(tempfile, "tempdir", temporary)
        async with open_host(config={"tools": {"deny": ["web_search"]}}) as host:
            await host.session("s").run("first")
            for lost in (home / "state/harnesses/codex/home", temporary):
                disk.remove(lost)
                Path(temporary).mkdir(exist_ok=True)
                model.script(shell("echo allowed-$((1+1))"), say("done"))
                await host.session("s").run("go")
                assert "allowed-2" in model.requests[-1].tool_results[-1]
                assert "first" in model.requests[-1].texts


class TestOnTheFake:
    @pytest.fixture
    def variant(self):
        return None, "asyncio", None

    async def test_refreshed_tokens_keep_the_child_but_another_user_does_not(self, home):
        def log_in(user, token):
            claims = base64.urlsafe_b64encode(json.dumps({"sub": user, "jti": token}).encode())
            tokens = {"id_token": f"e30.{claims.decode()}.", "access_token": token}
            (home / ".codex").mkdir(exist_ok=True)
            (home / ".codex" / "auth.json").write_text(json.dumps({"tokens": tokens}))
            (home / ".codex" / "config.toml").write_text("")

        starts = []
        with FakeCodex() as fake:
            async with Host(fake.config()) as host:
                for user, token in (("ann", "a"), ("ann", "b"), ("bob", "c")):
                    log_in(user, token)
                    await host.run("go")
                    starts.append(len(fake.launches))
        assert starts == [1, 1, 2]

    async def test_a_new_binary_behind_the_npm_launcher_is_started(self, home):
        packages = home / "node_modules" / "@openai"
        launcher = packages / "codex" / "bin" / "codex.js"
        binary = packages / "codex-linux-x64" / "vendor" / "x86_64" / "bin" / "codex"
        for path in (launcher, binary):
            path.parent.mkdir(parents=True)
            path.write_text('#!/bin/sh\nexec "$@"\n')
            path.chmod(0o755)
        with FakeCodex() as fake:
            config = fake.config()
            config["harnesses"]["codex"]["command"] = [str(launcher), *fake.command]
            async with Host(config) as host:
                await host.run("go")
                binary.write_text("newer")
                await host.run("go")
            assert len(fake.launches) == 2
