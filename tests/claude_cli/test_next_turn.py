"""What the adapter does for a turn whose child is already running."""

import io

import pytest

from claude_cli.support import StandIn
from harness_claude import _driver, _launcher, _receipt
from harness_claude._receipt import Receipt, binding_of, read_receipt, write_receipt
from harness_host.turns._binding import ThreadBinding
from harness_protocol import Binding

pytestmark = pytest.mark.anyio


async def test_a_next_turn_makes_one_thread_hop_and_no_connection(monkeypatch):
    calls = []

    def count(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, **k: calls.append(name) or real(*a, **k))

    async with StandIn("login=1").host() as host:
        await host.session("s").run("one")
        for name in ("run_in_thread", "ClaudeConnection", "ThreadFolder", "find_command"):
            count(_driver, name)
        count(_launcher, "run_in_thread")
        assert (await host.session("s").run("two")).thread == "resumed"
    assert calls == ["run_in_thread"]


async def test_a_next_turn_begins_with_the_binding_that_is_stored(monkeypatch):
    bound, bind = [], ThreadBinding.bind

    async def noting(self, binding):
        bound.append((binding.data, self.binding.data))
        await bind(self, binding)

    async with StandIn("login=1").host() as host:
        await host.session("s").run("one")
        monkeypatch.setattr(ThreadBinding, "bind", noting)
        await host.session("s").run("two")
    [(given, stored)] = bound
    assert "point" in stored
    assert given == stored


def test_a_receipt_replaces_a_longer_one_whole(tmp_path):
    path, short = tmp_path / "receipt.json", Receipt(revision="2")
    write_receipt(path, Receipt(revision="1", messages=("m",) * 100))
    write_receipt(path, short)
    assert read_receipt(path, Binding("t", binding_of("t").data, revision="2")) == short


def test_a_long_receipt_that_is_cut_short_is_not_completed_by_the_one_before(tmp_path, monkeypatch):
    class Failing(io.FileIO):
        def write(self, data):
            super().write(data[:512])
            raise OSError

    path, messages = tmp_path / "receipt.json", ("m",) * 200
    write_receipt(path, Receipt(revision="1", messages=messages, tip="old"))
    monkeypatch.setattr(_receipt, "open", Failing, raising=False)
    write_receipt(path, Receipt(revision="2", messages=messages, tip="new"))
    assert read_receipt(path, Binding("t", binding_of("t").data, revision="2")) is None
