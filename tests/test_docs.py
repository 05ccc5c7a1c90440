import json
import re
import subprocess
import sys

import pytest

import programs
from harness_host.testing import ScriptedModel, call, fail, say
from test_examples import service

PAGES = [programs.ROOT / "README.md", *sorted((programs.ROOT / "docs").glob("*.md"))]
RECIPES = programs.ROOT / "docs" / "recipes.md"


def python_of(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text())


EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    if page != RECIPES  # Each of those has a test of its own, which checks what it does.
    for number, code in enumerate(python_of(page), 1)
]
WEB_SERVICE, BATCH, SYNC_SCRIPT, MODULE_LEVEL = python_of(RECIPES)


@pytest.fixture
def model(home, monkeypatch):
    """The model of real Codex, for a bare `Host()`. It makes the refund that it is asked for."""

    def reply(request):
        is_refund = request.prompt == "Refund order 7" and "refund" in request.tools
        return [call("refund", order=7), say("Done.")] if is_refund else say("ok")

    with ScriptedModel(default=reply) as model:
        (home / "config.json").write_text(json.dumps(model.config("codex", programs.codex())))
        monkeypatch.setenv("HARNESS_HOST_CONFIG", str(home / "config.json"))
        yield model


def run(code, workspace, status=0):
    (workspace / "example.py").write_text(code)
    runner = ["-m", "pytest", "-q", "-p", "no:hypothesispytest"] if "def test_" in code else []
    ran = subprocess.run(
        [sys.executable, *runner, "example.py"],
        cwd=workspace,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == status, ran.stdout + ran.stderr
    return ran.stdout


@pytest.mark.slow
@pytest.mark.parametrize("code", EXAMPLES)
def test_every_python_example_runs(code, model, workspace):
    harness = workspace / "my-harness"  # The name that the pages give to the reader's own.
    harness.write_text(f"#!/bin/sh\nexec {sys.executable} {programs.ROOT}/examples/echo_harness.py")
    harness.chmod(0o755)
    run(code, workspace)


def test_the_web_service_recipe_is_the_example():
    assert (programs.ROOT / "examples" / "support_service.py").read_text().endswith(WEB_SERVICE)


@pytest.mark.slow
def test_the_web_service_recipe_refunds_once_approved(model, workspace):
    (workspace / "recipe.py").write_text(WEB_SERVICE)
    with service("recipe:app", workspace, workspace) as web:
        turn = web.post("Refund order 7", "webhook-1").json()["id"]
        web.approve(web.read(turn, until="approval_requested")[-1]["id"])
        assert web.read(turn)[-1]["result"]["text"] == "Done."
    assert (workspace / "refunds.txt").read_text() == "7\n"


@pytest.mark.slow
def test_the_batch_recipe_reports_on_each_repository(model, workspace):
    def review(request):
        if "repos/leaky" in (sent := json.dumps(request.body)):
            return say('{"problems": ["a key in .env"]}')
        return fail(401) if "repos/unlucky" in sent else say('{"problems": []}')

    model.script(default=review)
    for name in ("a", "b", "c", "leaky", "unlucky"):
        (workspace / "repos" / name).mkdir(parents=True)
    *reviewed, failed = run(BATCH, workspace, status=1).splitlines()
    assert reviewed == ["a: ok", "b: ok", "c: ok", "leaky: a key in .env"]
    assert failed.startswith("unlucky: not reviewed (auth)")


@pytest.mark.slow
def test_the_sync_recipe_refunds_and_streams(model, workspace):
    assert run(SYNC_SCRIPT, workspace) == "refunding 7\nDone."


@pytest.mark.slow
def test_the_module_level_recipe_answers_a_message_once(model, workspace):
    assert [run(MODULE_LEVEL, workspace) for _ in range(2)] == ["ok\n", "ok\n"]
    assert [request.prompt for request in model.requests] == ["Where is my order?"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
