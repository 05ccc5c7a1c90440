"""A next turn converts only what is new, and sends just what a new process would."""

import gc
import re

import pytest

from embedded.support import (
    ANSWERS,
    APIS,
    COMPLETED,
    PNG,
    blocks,
    canned,
    chunk,
    double,
    doubling,
    item,
    refusal,
    said,
)
from harness_embedded import _past
from harness_embedded._apis import Encoded, _api
from harness_embedded._history import HistoryReader
from harness_host import Host
from harness_host.turns import _histories
from harness_protocol import Assembled, ContextEngine, Media
from puppet import plugin

pytestmark = pytest.mark.anyio

PDF = Media(b"%PDF-1.7", "application/pdf", "terms.pdf")
MODEL = "claude-sonnet-4-5"  # Its thinking goes back to it in later turns.


@pytest.fixture
def converted(monkeypatch):
    """The number of entries that each turn made into messages."""
    counts, read = [], HistoryReader.read

    def counting(self, entries):
        counts.append(len(entries))
        return read(self, entries)

    monkeypatch.setattr(HistoryReader, "read", counting)
    return counts


def thought_and_call(api, id):
    return {
        "openai-completions": [
            chunk("stop", reasoning_content="hm", tool_calls=[doubling('{"n":1}', id=id)])
        ],
        "openai-responses": [
            item(type="reasoning", id="rs_1", encrypted_content="sealed"),
            item(type="function_call", call_id=id, name="double", arguments='{"n":1}'),
            COMPLETED,
        ],
        "anthropic-messages": blocks(
            {"type": "thinking", "thinking": "hm", "signature": "sealed"},
            {"type": "tool_use", "id": id, "name": "double", "input": {"n": 1}},
        ),
    }[api]


@pytest.mark.parametrize("api", APIS)
async def test_a_next_turn_converts_only_the_last_turn(api, converted):
    with canned(*[ANSWERS[api]] * 5, api=api) as (config, bodies):
        async with Host(config) as host:
            for number in range(5):
                await host.session("s").run(f"prompt {number}")
    assert converted == [0, 2, 2, 2, 2]
    assert str(bodies[-1]).count("prompt ") == 5


@pytest.mark.parametrize("api", APIS)
async def test_a_next_turn_encodes_only_the_last_turn_even_after_an_image(api, monkeypatch):
    counts, add = [], Encoded.add
    monkeypatch.setattr(Encoded, "add", lambda *args: counts.append(len(args[1])) or add(*args))
    with canned(*[ANSWERS[api]] * 5, api=api) as (config, _):
        async with Host(config) as host:
            await host.session("s").run("look", images=[Media(PNG, "image/png")])
            for prompt in "abcd":
                await host.session("s").run(prompt)
    assert counts == [2, 2, 2, 2]


async def test_the_earlier_replies_are_padded_once_a_later_one_has_reasoning():
    api = "openai-completions"
    ok = ANSWERS[api]
    with canned(ok, ok, thought_and_call(api, "a"), ok, ok, ok, model=MODEL) as (config, bodies):
        async with Host(config, tools=[double]) as host:
            for prompt in "abcde":
                await host.session("s").run(prompt)
    replies = [[m for m in body["messages"] if m["role"] == "assistant"] for body in bodies]
    padded = [{"reasoning_content" in reply for reply in each} for each in replies]
    assert padded == [set(), {False}, {False}, {True}, {True}, {True}]


async def test_what_a_context_engine_changes_in_its_own_entries_is_sent():
    class Pruning(ContextEngine):
        history = ()

        async def assemble(self, turn, history, tokens):
            for call in (entry.call for entry in self.history if entry.call):
                call.arguments["n"] = "pruned"
            self.history += history[len(self.history) :]
            return Assembled(self.history)

    api, mine = "openai-responses", plugin(lambda api: api.register_context_engine(Pruning()))
    with canned(thought_and_call(api, "a"), *[ANSWERS[api]] * 3, api=api) as (config, bodies):
        async with Host(config, tools=[double], plugins=[mine]) as host:
            for prompt in "abc":
                await host.session("s").run(prompt)
    assert ["pruned" in str(body) for body in bodies] == [False, False, False, True]


@pytest.mark.parametrize("api", APIS)
async def test_a_kept_conversation_is_sent_as_one_that_is_converted_anew(api, monkeypatch):
    ok, image = ANSWERS[api], Media(PNG, "image/png")
    steps = [
        ({}, [ok]),
        ({}, [thought_and_call(api, "call_a"), ok]),
        ({"images": [image]}, [ok]),
        ({}, [thought_and_call(api, "call.b"), ok]),
        ({"model": "local/other"}, [ok]),
        ({}, [ok]),
        ("rewind", []),
        ({}, [ok]),
        ({}, [refusal("Invalid signature in thinking block"), ok]),
        ({}, [ok]),
        ({}, [thought_and_call(api, "call_c"), ok]),
        ({"files": [PDF]}, [ok]),
        ({}, [refusal("This model does not support PDF documents"), ok]),
        ({}, [ok]),
        ({}, [ok]),
        ("compact", [ok]),
        ({}, [ok]),
        ("reset", []),
        ({}, [ok]),
        ({}, [ok]),
    ]

    async def converse(key):
        replies = [reply for _, replies in steps for reply in replies]
        with canned(*replies, api=api, model=MODEL) as (config, bodies):
            async with Host(config, tools=[double]) as host:
                session, turn = host.session(key), None
                for number, (step, _) in enumerate(steps):
                    if step == "rewind":
                        await session.rewind(turn.id)
                    elif isinstance(step, str):
                        await getattr(session, step)()
                    else:
                        turn = await session.start(f"prompt {number}", **step)
                        await turn.wait()
        assert len(bodies) == len(replies)
        # An attached file's folder has a random name.
        return [re.sub(r"/[^ ]*terms\.pdf", "PATH", str(body)) for body in bodies]

    monkeypatch.setattr(_histories, "FEWEST_TURNS", 1)
    kept = await converse("kept")
    monkeypatch.setattr(_histories, "MOST_BYTES", 0)
    monkeypatch.setattr(_api, "_ends", lambda message: False)
    monkeypatch.setattr(_past, "MOST_BYTES", 0)
    assert kept == await converse("anew")


async def test_a_turn_of_another_host_is_sent_in_its_place():
    answers = [[said(f"answer {n}"), COMPLETED] for n in range(4)]
    with canned(*answers, api="openai-responses") as (config, bodies):
        async with Host(config) as ours, Host(config) as theirs:
            first = await ours.session("s").start("first")
            await ours.session("s").run("second")
            await theirs.session("s").rewind(first.id)
            await theirs.session("s").run("third")
            await ours.session("s").run("fourth")
    texts = [each["content"][0]["text"] for each in bodies[-1]["input"]]
    assert texts == ["third", "answer 2", "fourth"]


@pytest.mark.parametrize("is_rewound", [False, True])
async def test_refused_reasoning_stays_out_for_as_long_as_the_turn_that_dropped_it(is_rewound):
    api = "openai-responses"
    ok, refused = ANSWERS[api], refusal("Invalid signature in thinking block")
    with canned(thought_and_call(api, "a"), ok, ok, refused, ok, ok, api=api) as (config, bodies):
        async with Host(config, tools=[double]) as ours, Host(config) as theirs:
            for prompt in ("one", "two"):
                await ours.session("s").run(prompt)
            dropping = await (ours if is_rewound else theirs).session("s").start("three")
            await dropping.wait()
            if is_rewound:
                await ours.session("s").rewind(dropping.id)
            await ours.session("s").run("four")
    assert ["sealed" in str(body) for body in bodies[-3:]] == [True, False, is_rewound]


async def test_the_session_that_was_idle_longest_is_forgotten_first(converted, monkeypatch):
    monkeypatch.setattr(_past, "MOST_BYTES", 100_000)
    with canned(*[ANSWERS["openai-completions"]] * 8) as (config, _):
        async with Host(config) as host:
            for key in "abc":
                await host.session(key).run("x" * 10_000)
                await host.session(key).run("two")
            converted.clear()
            for key in "ca":
                await host.session(key).run("three")
    assert converted == [2, 4]


async def test_a_deleted_session_is_not_kept_in_memory():
    with canned(*[ANSWERS["openai-completions"]] * 2) as (config, _):
        async with Host(config) as host:
            for prompt in ("a rare word: quokka", "two"):
                await host.session("s").run(prompt)
            assert is_in_memory("a rare word: quokka")
            await host.session("s").delete()
            assert not is_in_memory("a rare word: quokka")


def is_in_memory(text):
    gc.collect()
    pasts = (each for each in gc.get_objects() if type(each) is _past.Past)
    return any(entry.text == text for past in pasts for entry in past.entries)
