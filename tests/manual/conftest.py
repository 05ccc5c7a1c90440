import pytest

import programs
from cli.support import configure
from codex.own_home import OwnHome
from harness_host.testing import ScriptedModel, call, say
from manual.shell import Shell, search_path


@pytest.fixture(autouse=True)
def reader(workspace, monkeypatch):
    """The reader has installed the project, and is in a folder of their own."""
    monkeypatch.setenv("PATH", search_path())
    monkeypatch.chdir(workspace)


@pytest.fixture
def model(home, workspace, monkeypatch):
    """The model of real Codex, for a bare `Host()`. It makes the refund that it is asked for.

    It also stands for the vendors, so an example that names one of them stays on this machine.
    """

    def reply(request):
        is_refund = request.prompt == "Refund order 7" and "refund" in request.tools
        return [call("refund", order=7), say("Done.")] if is_refund else say("ok")

    with ScriptedModel(default=reply) as model:
        # With OPENAI_BASE_URL instead, `openai/*` would not go to Codex, as it does for a reader.
        OwnHome(home, model, programs.codex(), workspace, monkeypatch)
        variables = {
            "HARNESS_HOST_CONFIG": configure(model.config("codex", programs.codex())),
            "OPENAI_API_KEY": model.api_key,
            "ANTHROPIC_API_KEY": model.api_key,
            "ANTHROPIC_BASE_URL": model.url,
            "NO_PROXY": "127.0.0.1,localhost",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield model


@pytest.fixture
def bash(model, workspace):
    with Shell(workspace) as shell:
        yield shell
