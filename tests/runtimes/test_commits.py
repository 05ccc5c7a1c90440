"""A harness names the binding that the host has stored ahead, and so costs its turn no commit."""

import pytest

from harness_host import Host
from harness_host.turns import _writer
from runtimes.support import CONFIGS, case

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize("runtime", [case("codex"), case("claude-cli")])
async def test_a_next_turn_waits_for_no_commit_between_its_first_and_its_last(
    runtime, model, workspace, monkeypatch
):
    async def note(writer, **changes):
        flushed.append(changes)
        await flush(writer, **changes)

    flushed, flush = [], _writer.TurnWriter.flush
    monkeypatch.setattr(_writer, "_BIND_SECONDS", 3600)
    monkeypatch.setattr(_writer.TurnWriter, "flush", note)
    async with Host(CONFIGS[runtime](model), workspace=workspace) as host:
        threads = [(await host.session("s").run(prompt)).thread for prompt in "abc"]
    assert threads == ["new", "resumed", "resumed"]
    assert [list(changes) for changes in flushed] == [["bindings"]]  # That of the new thread.
