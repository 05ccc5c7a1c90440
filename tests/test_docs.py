import json
import re
import subprocess
import sys

import pytest

import programs
from harness_host.testing import ScriptedModel, say

PAGES = [programs.ROOT / "README.md", *sorted((programs.ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text()), 1)
]


@pytest.mark.slow
@pytest.mark.parametrize("code", EXAMPLES)
def test_every_python_example_runs(code, home, workspace, monkeypatch):
    (workspace / "example.py").write_text(code)
    harness = workspace / "my-harness"  # The name that the pages give to the reader's own.
    harness.write_text(f"#!/bin/sh\nexec {sys.executable} {programs.ROOT}/examples/echo_harness.py")
    harness.chmod(0o755)
    runner = ["-m", "pytest", "-q", "-p", "no:hypothesispytest"] if "def test_" in code else []
    with ScriptedModel(default=say("ok")) as model:
        (home / "config.json").write_text(json.dumps(model.config("codex", programs.codex())))
        monkeypatch.setenv("HARNESS_HOST_CONFIG", str(home / "config.json"))
        ran = subprocess.run(
            [sys.executable, *runner, "example.py"],
            cwd=workspace,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
    assert ran.returncode == 0, ran.stdout + ran.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
