"""The short way for text deltas gives what the long way would."""

import json
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness_codex._deltas import take_deltas, text_emitter
from harness_host import Host, events
from harness_host.turns._projection import Projection
from programs import ROOT
from puppet import events_of, of_type

METHOD = "item/agentMessage/delta"
RUNNING = {"a": "turn", "b": "turn"}


def line(thread="a", turn="turn", item="m", text="hi", method=METHOD, **more):
    params = {"threadId": thread, "turnId": turn, "itemId": item, "delta": text}
    return json.dumps({"method": method, "params": params, **more}).encode()


def sifted(lines):
    """What each listener was given and what was yielded, in order."""

    def listener(thread, turn):
        link = SimpleNamespace(emit=lambda delta: seen.append((thread, delta.item_id, delta.text)))
        return SimpleNamespace(turn_id=turn, emit=link.emit, emit_text=text_emitter(link))

    seen = []
    for other in take_deltas(lines, {id: listener(id, turn) for id, turn in RUNNING.items()}, 0):
        seen.append(other)
    return seen


DELTAS = st.tuples(
    st.sampled_from("aab?"), st.sampled_from(["turn", "turn", "earlier"]), st.sampled_from("mmn")
)


@given(st.lists(DELTAS | st.none()))
def test_each_delta_reaches_its_own_turn_in_order_with_the_other_lines(messages):
    lines, expected = [], []
    for number, address in enumerate(messages):
        text = f"{number} é"
        lines.append(line(*address, text) if address else line(method="other", text=text))
        is_taken = address and RUNNING.get(address[0]) == address[1]
        expected.append((address[0], address[2], text) if is_taken else lines[-1])
    assert sifted(lines) == expected


@pytest.mark.parametrize(
    "other",
    [
        line(id=1),
        line(text=7),
        line(text="\ud83d"),
        line()[:-1],
        line().replace(b"hi", b"\xff"),
        line().replace(b'"method"', b'"level"'),
        b'{"deep":' + b"[" * 100_000,
        b"",
    ],
    ids=["request", "number", "surrogate", "cut", "not UTF-8", "no method", "deep", "blank"],
)
def test_a_line_that_only_resembles_a_delta_is_left_to_the_long_way(other):
    taken = ("a", "m", "hi")
    assert sifted([line(), line(), other, line()]) == [taken, taken, other, taken]


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_deltas_that_are_read_together_cross_the_host_together_and_arrive_apart(
    anyio_backend, monkeypatch
):
    def counted(projection, event):
        emitted.append(event)
        emit(projection, event)

    emitted, emit = [], Projection.emit
    monkeypatch.setattr(Projection, "emit", counted)
    provider = {"baseUrl": "http://127.0.0.1/v1", "apiKey": "none", "agentRuntime": {"id": "codex"}}
    command = [sys.executable, "-IS", str(ROOT / "benchmarks" / "stand_in.py")]
    config = {
        "models": {"providers": {"p": provider}},
        "harnesses": {"codex": {"command": command}},
    }
    async with Host(config, model="p/gpt-5.5") as host:
        seen = await events_of(host.stream("deltas 2000"))
    assert [delta.text for delta in of_type(seen, events.TextDelta)] == ["token "] * 2000
    assert len(emitted) < 500
