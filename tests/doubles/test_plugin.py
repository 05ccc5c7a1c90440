"""The pytest fixtures, as a user's own test run meets them."""

import os
import subprocess
import sys

import pytest


def run_pytest(folder, source, **env):
    (folder / "test_mine.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:hypothesispytest"]
    done = subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


UNRELATED = """
import sys

def test_unrelated():
    assert [name for name in sys.modules if name.startswith("harness_")] == ["harness_host_pytest"]
"""


def test_an_unrelated_run_imports_nothing_of_ours(tmp_path):
    run_pytest(tmp_path, UNRELATED)


USES_BOTH = """
import os

import anyio
from harness_codex.testing import say
from harness_host import Host

async def ask(*config):
    async with Host(*config) as host:
        return (await host.session("mine").run("hi")).text

def test_a_bare_host_finds_the_fake(fake_codex):
    fake_codex.script(say("from the fake"))
    assert anyio.run(ask) == "from the fake"
    assert "personal" not in str(fake_codex.launches[0].env)

def test_the_model_serves_a_runtime(scripted_model):
    scripted_model.script(say("from the model"))
    assert anyio.run(ask, scripted_model.config("embedded")) == "from the model"
    assert scripted_model.requests[0].texts == ["hi"]
    assert not [name for name, value in os.environ.items() if "personal" in value]

def test_the_environment_comes_back():
    assert os.environ["OPENAI_API_KEY"] == "sk-personal"
"""


@pytest.mark.slow
def test_the_fixtures_keep_away_from_the_users_state_and_login(tmp_path):
    personal = tmp_path / "personal"
    personal.mkdir()
    places = ["HOME", "HARNESS_HOST_HOME", "HARNESS_HOST_CONFIG", "CODEX_HOME", "XDG_STATE_HOME"]
    env = dict.fromkeys(places, str(personal))
    run_pytest(tmp_path, USES_BOTH, OPENAI_API_KEY="sk-personal", **env)
    assert not list(personal.iterdir())
