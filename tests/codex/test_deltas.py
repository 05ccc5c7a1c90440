"""The short way for text deltas gives what the long way would."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness_codex._deltas import take_deltas, text_emitter
from harness_codex.testing import say
from harness_host import Host, events
from harness_host.turns._projection import Projection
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


def test_a_delta_counts_as_a_sign_of_life():
    listener = SimpleNamespace(turn_id="turn", heard_at=0, emit=lambda delta: None)
    assert (list(take_deltas([line()], {"a": listener}, 7)), listener.heard_at) == ([], 7)


@pytest.mark.parametrize("escapes", [True, False])
@given(text=st.text())
def test_a_delta_is_taken_whatever_its_escapes_and_the_order_and_number_of_its_fields(
    escapes, text
):
    params = {
        "delta": text,
        "itemId": "m",
        "new": [{"delta": 1}],
        "turnId": "turn",
        "threadId": "a",
    }
    odd = json.dumps({"params": params, "at": 7, "method": METHOD}, ensure_ascii=escapes).encode()
    assert sifted([odd, odd]) == [("a", "m", text)] * 2


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_deltas_that_are_read_together_cross_the_host_together_and_arrive_apart(
    anyio_backend, fake_codex, monkeypatch
):
    def with_more_deltas(lines, *others):
        repeated = (copy for each in lines for copy in [each] * (50 if is_delta(each) else 1))
        return take_deltas(repeated, *others)

    def is_delta(each):
        return json.loads(each or "{}").get("method") == METHOD

    def counted(projection, event):
        emitted.append(event)
        emit(projection, event)

    emitted, emit = [], Projection.emit
    monkeypatch.setattr(Projection, "emit", counted)
    monkeypatch.setattr("harness_codex._connection.take_deltas", with_more_deltas)
    fake_codex.script(say("token", deltas=1))
    async with Host(fake_codex.config()) as host:
        seen = await events_of(host.stream("hi"))
    assert [delta.text for delta in of_type(seen, events.TextDelta)] == ["token"] * 50
    assert len(of_type(emitted, events.TextDelta)) == 1
