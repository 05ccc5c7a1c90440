"""A child is replaced once something that it was started from has changed."""

import shutil
import sys
from types import SimpleNamespace

import pytest

from harness_protocol.transport import Origin
from transport.test_connection import SERVER, open_pool

pytestmark = pytest.mark.anyio


@pytest.fixture
def desk(home, workspace, monkeypatch):
    """A program on PATH behind a link, as a package manager leaves it, and all that it reads."""
    for name in ("old", "new"):
        (home / name).touch(0o755)
    for name in ("first", "second"):
        (home / name).mkdir()
    (link := home / "second" / "program").symlink_to(home / "old")
    monkeypatch.setenv("PATH", f"{home / 'first'}:{link.parent}")
    (workspace / "main.py").write_text("pass")
    origin = Origin(["program", "-u", "main.py", "log.txt"], {}, str(workspace))
    origin.add_file(home / "login.json")
    return SimpleNamespace(home=home, workspace=workspace, link=link, origin=origin, os=monkeypatch)


CHANGES = {
    "an upgrade in place": lambda d: (d.home / "old").write_text("newer"),
    "a link to another release": lambda d: (d.link.unlink(), d.link.symlink_to(d.home / "new")),
    "an uninstall": lambda d: d.link.unlink(),
    "a program earlier on PATH": lambda d: (d.home / "first" / "program").touch(0o755),
    "an edited script": lambda d: (d.workspace / "main.py").write_text("print()"),
    "a new file": lambda d: (d.home / "login.json").touch(),
    "a new proxy": lambda d: d.os.setenv("HTTPS_PROXY", "http://proxy.invalid"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(desk, change):
    assert not desk.origin.has_changed()
    CHANGES[change](desk)
    assert desk.origin.has_changed()


def test_a_replaced_folder_is_noticed(home, workspace):
    origin = Origin([sys.executable], {}, str(workspace))
    workspace.rename(home / "gone")
    workspace.mkdir()
    assert origin.has_changed()


def test_what_a_child_writes_or_does_not_inherit_is_no_change(desk):
    (desk.workspace / "log.txt").write_text("a line")
    desk.os.setenv("UNRELATED", "1")
    desk.os.chdir(desk.home)
    assert not desk.origin.has_changed()


async def test_an_outdated_child_finishes_its_turn_while_a_new_one_takes_the_next(home):
    script = shutil.copy(SERVER[-1], home)
    options = {"command": [*SERVER[:-1], script], "turns": 2}
    async with open_pool() as (lease, _), lease(**options) as old:
        async with lease(**options) as same:
            assert same is old
        with open(script, "a") as file:
            file.write("# An upgrade.\n")
        async with lease(**options) as new:
            assert new is not old
        assert await old.request("echo", 7, int) == 7
