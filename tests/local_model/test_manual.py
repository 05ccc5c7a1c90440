"""The commands and configs of docs/local-models.md, as they are written."""

import json
import os
import re
import shlex
import subprocess

import json5
import pytest

import programs
from local_model.server import WITH_TOOLS, LlamaServer

pytestmark = pytest.mark.natives

PAGE = (programs.ROOT / "docs" / "local-models.md").read_text()
ON_EMBEDDED, ON_CODEX, WITH_FORMAT = re.findall(r"(?ms)^```json5\n(.*?)^```", PAGE)
SERVE, RUN = map(shlex.split, re.findall(r"(?m)^```sh\n(.*)\n```", PAGE))


def run_as_written(config, home, *, server_flags=(), run_flags=()):
    """The turn's result. Only the model's file and the port differ from the page."""
    ours = {"my-model.gguf": programs.local_model(), "8080": "0"}
    with LlamaServer(*(ours.get(word, word) for word in SERVE[1:]), *server_flags) as server:
        (home / "config.json5").write_text(config.replace("http://127.0.0.1:8080", server.url))
        ran = subprocess.run(
            [programs.HARNESS_HOST, *RUN[1:], "--json", *run_flags],
            env={**os.environ, "HARNESS_HOST_CONFIG": str(home / "config.json5")},
            cwd=home,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return json.loads(ran.stdout)


def test_the_first_config_runs_on_embedded(home):
    result = run_as_written(ON_EMBEDDED, home)
    assert (result["runtime"], "Paris" in result["text"]) == ("embedded", True)


def test_the_pinned_config_runs_on_codex(home):
    result = run_as_written(ON_CODEX, home, server_flags=WITH_TOOLS)
    assert (result["runtime"], "Paris" in result["text"]) == ("codex", True)


def test_a_forced_format_gives_structured_output(home):
    params = json5.loads(WITH_FORMAT)["models"]["providers"]["local"]["params"]
    (home / "schema.json").write_text(
        json.dumps(params["response_format"]["json_schema"]["schema"])
    )
    result = run_as_written(
        WITH_FORMAT,
        home,
        server_flags=["--predict", "200"],
        run_flags=["--output-schema", "schema.json"],
    )
    assert result["output"] in ({"answer": "yes"}, {"answer": "no"})
