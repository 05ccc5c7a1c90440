"""The commands and configs of docs/local-models.md, as they are written."""

import json
import os
import shlex
import subprocess

import json5
import pytest

import programs
from local_model.server import WITH_TOOLS, LlamaServer
from manual.pages import Example, runs

pytestmark = pytest.mark.natives

SERVE = Example("sh", "llama-server --model")
RUN = Example("sh", "capital of France")


def run_as_written(serve, config, run, home, *, server_flags=(), run_flags=()):
    """The turn's result. Only the model's file and the port differ from the page."""
    ours = {"my-model.gguf": programs.local_model(), "8080": "0"}
    with LlamaServer(
        *(ours.get(word, word) for word in shlex.split(serve)[1:]), *server_flags
    ) as server:
        (home / "config.json5").write_text(config.replace("http://127.0.0.1:8080", server.url))
        ran = subprocess.run(
            [programs.HARNESS_HOST, *shlex.split(run)[1:], "--json", *run_flags],
            env={**os.environ, "HARNESS_HOST_CONFIG": str(home / "config.json5")},
            cwd=home,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return json.loads(ran.stdout)


@runs(serve=SERVE, config=Example("json5", "my-model", "localModelLean"), run=RUN)
def test_the_first_config_runs_on_embedded(serve, config, run, home):
    result = run_as_written(serve, config, run, home)
    assert (result["runtime"], "Paris" in result["text"]) == ("embedded", True)


@runs(serve=SERVE, config=Example("json5", "my-model", '{ id: "codex" }'), run=RUN)
def test_the_pinned_config_runs_on_codex(serve, config, run, home):
    result = run_as_written(serve, config, run, home, server_flags=WITH_TOOLS)
    assert (result["runtime"], "Paris" in result["text"]) == ("codex", True)


@runs(serve=SERVE, config=Example("json5", "my-model", "response_format"), run=RUN)
def test_a_forced_format_gives_structured_output(serve, config, run, home):
    params = json5.loads(config)["models"]["providers"]["local"]["params"]
    (home / "schema.json").write_text(
        json.dumps(params["response_format"]["json_schema"]["schema"])
    )
    result = run_as_written(
        serve,
        config,
        run,
        home,
        server_flags=["--predict", "200"],
        run_flags=["--output-schema", "schema.json"],
    )
    assert result["output"] in ({"answer": "yes"}, {"answer": "no"})
