import pytest

from harness_host import HostError, errors, events
from harness_protocol import AttemptResult
from puppet import Puppet, echo, emitting, events_of, host_of, of_type

pytestmark = pytest.mark.anyio

CHAIN = {"model": {"primary": "a/m1", "fallbacks": ["a/m1", "b/m2"]}}
LIMITED = errors.RateLimitError("slow down").as_result(replay_safe=True)


@pytest.mark.parametrize(
    "result",
    [
        LIMITED,
        errors.AuthError("no").as_result(replay_safe=True),
        errors.UsageLimitError("no").as_result(replay_safe=True),
        errors.OverloadedError("no").as_result(replay_safe=True),
        AttemptResult(replay_safe=True),
    ],
    ids=lambda result: result.error.kind if result.error else "empty",
)
async def test_a_model_failure_goes_to_the_next_model_once(result):
    a = Puppet(emitting(events.Usage(3, 0), result=result), id="a")
    b = Puppet(emitting(events.Usage(4, 1), events.Message("m", "ok")), id="b")
    async with host_of(a, b, defaults=CHAIN) as host:
        seen = await events_of(host.session("s").stream("hi"))
        transcript = await host.session("s").transcript()
    end = seen[-1].result
    assert (end.text, end.model, end.runtime, end.usage.input_tokens) == ("ok", "b/m2", "b", 7)
    assert [(step.model, step.error) for step in end.attempts] == [
        ("a/m1", result.error),
        ("b/m2", None),
    ]
    assert [notice.kind for notice in of_type(seen, events.Notice)] == ["fallback"]
    assert [(entry.text, entry.runtime) for entry in transcript] == [("hi", "b"), ("ok", "b")]
    assert b.attempts[0].missed == ()


async def test_half_streamed_text_is_discarded_before_the_next_model():
    a = Puppet(emitting(events.TextDelta("x", "Half"), result=LIMITED), id="a")
    async with host_of(a, Puppet(id="b"), defaults=CHAIN) as host:
        seen = await events_of(host.stream("hi"))
    assert [event.type for event in seen[1:4]] == ["text_delta", "message_discarded", "notice"]
    assert seen[-1].result.text == "re: hi"


@pytest.mark.parametrize(
    ("emitted", "result", "options"),
    [
        ([events.ToolStarted("t", "exec")], LIMITED, {}),
        ([events.Message("m", "On it", "commentary")], LIMITED, {}),
        ([], errors.RateLimitError("may have acted"), {}),
        ([], errors.CrashedError("gone").as_result(replay_safe=True), {}),
        ([], errors.HandshakeError("too old"), {}),
        ([], LIMITED, {"model": "a/m1"}),
        ([], LIMITED, {"runtime": "a"}),
    ],
    ids=["tool", "message", "doubt", "crash", "handshake", "own model", "own runtime"],
)
async def test_what_ends_the_chain(emitted, result, options):
    a, b = Puppet(emitting(*emitted, result=result), id="a"), Puppet(id="b")
    async with host_of(a, b, defaults=CHAIN) as host:
        seen = await events_of(host.stream("hi", **options))
    assert (seen[-1].result.status, len(seen[-1].result.attempts)) == ("failed", 1)
    assert b.attempts == []


async def test_a_pin_that_cannot_be_honoured_is_not_papered_over():
    b = Puppet(id="b")
    config = {"models": {"providers": {"a": {"agentRuntime": {"id": "ghost"}}}}}
    async with host_of(b, defaults=CHAIN, config=config) as host:
        with pytest.raises(HostError) as caught:
            await host.run("hi")
    assert (caught.value.kind, b.attempts) == ("selection", [])


async def test_the_next_model_on_the_same_runtime_sees_the_message_once():
    async def play(attempt, host):
        if (attempt.prompt, attempt.route.model) == ("two", "m1"):
            return LIMITED
        return await echo(attempt, host)

    a = Puppet(play, id="a")
    chain = {"model": {"primary": "a/m1", "fallbacks": ["a/m2"]}}
    async with host_of(a, defaults=chain) as host:
        await host.session("s").run("one")
        assert (await host.session("s").run("two")).thread == "rebuilt"
        assert (await host.session("s").run("three")).model == "a/m1"
    assert a.attempts[2].binding is None
    assert [entry.text for entry in a.attempts[2].missed] == ["one", "re: one"]
    assert a.attempts[3].binding.revision == a.attempts[2].id


async def test_a_whole_answer_of_a_model_that_then_fails_is_taken_back():
    a = Puppet(emitting(events.Message("x", "First"), result=LIMITED), id="a")
    async with host_of(a, Puppet(id="b"), defaults=CHAIN) as host:
        seen = await events_of(host.session("s").stream("hi"))
        entries = await host.session("s").transcript()
    assert of_type(seen, events.MessageDiscarded) == [events.MessageDiscarded("x")]
    assert [entry.text for entry in entries if entry.phase == "final"] == ["re: hi"]
