import os
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from cli.support import cli
from programs import ROOT

WORK = ("I will look", "✓ Find the open orders", "✓ $ grep", "9,tray,backordered", "are scripted")


@pytest.mark.slow
def test_the_demo_runs_real_codex_and_ignores_the_users_config_and_state(home, monkeypatch):
    (home / "broken.json5").write_text("{")
    (home / ".profile").write_text("echo from-the-profile")
    (home / "tmp").mkdir()
    monkeypatch.setenv("HARNESS_HOST_CONFIG", str(home / "broken.json5"))
    monkeypatch.setenv("TMPDIR", str(home / "tmp"))
    done = cli("demo")
    assert (done.returncode, done.stdout[:19]) == (0, "Two orders are open")
    assert all(fact in done.stderr for fact in (*WORK, "· codex 0."))
    assert "\x1b" not in done.stderr
    assert "from-the-profile" not in done.stderr
    assert sorted(path.name for path in home.rglob("*")) == [".profile", "broken.json5", "tmp"]


@pytest.mark.slow
def test_with_no_codex_the_demo_runs_on_embedded_and_says_so(home):
    (home / "sitecustomize.py").write_text("import sys; sys.modules['codex_cli_bin'] = None")
    (home / "bin").mkdir()
    for name in ("sh", "bash", "ls", "grep"):
        (home / "bin" / name).symlink_to(shutil.which(name))
    done = cli("demo", env={**os.environ, "PYTHONPATH": str(home), "PATH": str(home / "bin")})
    assert done.returncode == 0
    assert all(fact in done.stderr for fact in (*WORK, "not installed", "· embedded"))


@pytest.mark.slow
def test_the_picture_shows_what_the_demo_leaves_on_a_terminal(home):
    def lines(path):
        texts = ElementTree.parse(path).iterfind(".//{*}text")
        return ["".join(text.itertext()) for text in texts]

    subprocess.run([sys.executable, ROOT / "docs/draw_demo.py", home / "demo.svg"], check=True)
    *drawn, _timing = lines(home / "demo.svg")
    assert drawn == lines(ROOT / "docs/demo.svg")[:-1], "run docs/draw_demo.py"
    assert sum("Two orders" in line for line in drawn) == 1
    assert not any("Working" in line or "/" in line for line in drawn)
