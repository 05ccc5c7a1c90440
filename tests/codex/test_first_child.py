"""The first child is spawned early, but never for a turn that is refused, and it is never lost."""

import sys

import anyio
import pytest

from codex.support import guardians
from harness_codex.testing import say
from harness_host import Host, errors

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def test_none_for_skills_that_the_policy_keeps_it_from_reading(fake_codex, workspace):
    config = fake_codex.config() | {"tools": {"deny": ["exec"]}}
    async with Host(config, workspace=workspace) as host:
        with pytest.raises(errors.SelectionError, match="Codex reads skills"):
            await host.run("hi", skills=[workspace])
        assert guardians() == []


async def test_none_for_files_that_the_policy_keeps_it_from_reading(fake_codex, workspace):
    (file := workspace / "report.pdf").write_bytes(b"%PDF-1.4\n\xff\0")
    config = fake_codex.config() | {"tools": {"deny": ["exec"]}}
    async with Host(config, workspace=workspace) as host:
        with pytest.raises(errors.SelectionError, match="Codex reads files"):
            await host.run("hi", files=[file])
        assert guardians() == []


async def test_none_for_a_sandbox_that_gets_no_temp_directory(fake_codex, workspace, monkeypatch):
    monkeypatch.setattr("harness_codex._temp._PREFIX", "no such folder/")
    async with Host(fake_codex.config(), workspace=workspace) as host:
        with pytest.raises(errors.StorageError, match="cannot make a temp directory"):
            await host.run("hi", os_sandbox=True, access="workspace-write")
        assert guardians() == []


async def test_it_ends_with_the_host_if_the_rest_cannot_be_imported(fake_codex, monkeypatch):
    monkeypatch.setitem(sys.modules, "harness_codex._driver", None)
    async with Host(fake_codex.config()) as host:
        with pytest.raises(errors.HostError, match=r"harness_codex\._driver"):
            await host.run("hi")
        [guardian] = guardians()
    assert not guardian.is_running()


async def test_turns_whose_driver_cannot_be_imported_leave_one_child_for_the_next(
    fake_codex, monkeypatch
):
    fake_codex.script(say("done"))
    async with Host(fake_codex.config()) as host:
        with monkeypatch.context() as broken:
            broken.setitem(sys.modules, "harness_codex._driver", None)
            for _ in range(3):
                with pytest.raises(errors.HostError, match=r"harness_codex\._driver"):
                    await host.run("hi")
        [guardian] = guardians()
        assert (await host.run("hi")).text == "done"
        assert guardians() == [guardian]


async def test_first_turns_that_come_at_once_share_it(fake_codex):
    fake_codex.script(*[say("done")] * 4)
    async with Host(fake_codex.config()) as host:
        results = await anyio.gather(*(host.run("hi") for _ in range(4)))
        assert [result.text for result in results] == ["done"] * 4
        assert len(guardians()) == 1
