"""A user's own Codex home, in which the scripted model stands for OpenAI."""

import json

import pytest

from codex.support import events_of, only
from harness_host import Host, events
from harness_host.testing import say, shell

LOGIN = "sk-from-the-login"
_QUIET = "features.plugins = false\nfeatures.apps = false\n"


@pytest.fixture(name="own")
def own_home(home, model, codex_command, workspace, monkeypatch):
    return OwnHome(home, model, codex_command, workspace, monkeypatch)


@pytest.fixture(
    name="variant",
    params=[
        ("extra", "asyncio"),
        pytest.param(("0.125.0", "trio"), marks=pytest.mark.natives),
        pytest.param(("newest", "asyncio"), marks=pytest.mark.natives),
    ],
    ids="-".join,
)
def each_release(request):
    """Each release once, for a module whose subject does not depend on the kind of model."""
    return *request.param, "gpt-5.5"


class OwnHome:
    def __init__(self, home, model, command, workspace, monkeypatch):
        self.path = home / "their-codex"
        self._model, self.command, self._workspace = model, command, workspace
        self.url = f"{model.url}/v1"
        self.path.mkdir()
        self.configure("")
        monkeypatch.setenv("CODEX_HOME", str(self.path))
        monkeypatch.setenv("HTTPS_PROXY", model.url)  # So that no side request leaves this machine.

    def configure(self, text, *, redirected=True):
        url = f'openai_base_url = "{self.url}"\n' if redirected else ""
        self.text = f"{url}{_QUIET}features.enable_request_compression = false\n{text}\n"
        (self.path / "config.toml").write_text(self.text)

    @property
    def is_unchanged(self):
        return (self.path / "config.toml").read_text() == self.text

    def log_in(self, key=LOGIN):
        (self.path / "auth.json").write_text(json.dumps({"OPENAI_API_KEY": key}))

    def host(self, *, config=None, provider=None, command=None, **options):
        base = {
            "harnesses": {"codex": {"command": command or self.command}},
            "models": {"providers": {"openai": provider or {}}},
        }
        options = {"model": "openai/gpt-5.5", "workspace": self._workspace} | options
        return Host(base | (config or {}), **options)

    @property
    def key_used(self):
        return self._model.requests[-1].headers["authorization"].removeprefix("Bearer ")

    async def output(self, runner, command, **options):
        """What the command prints in a turn, and the turn's notices as one text."""
        self._model.script(shell(f"({command}) 2>/dev/null; true"), say("done"))
        notices = await notices_of(runner, **options)
        return self._model.requests[-1].tool_results[-1], notices


async def notices_of(runner, **options):
    seen = await events_of(runner, **options)
    assert (seen[-1].result.status, seen[-1].result.error) == ("completed", None)
    return "\n".join(notice.message for notice in only(events.Notice, seen))
