import asyncio
import json

import anyio
import pytest
from msgspec.structs import replace

from harness_host import Host, HostError, Media, errors, events
from harness_protocol import AttemptResult, PlanStep
from puppet import ABLE, Hold, Puppet, emitting, events_of, host_of, of_type

pytestmark = pytest.mark.anyio

PNG = b"\x89PNG\r\n\x1a\n" + bytes(8)


async def test_a_turn_says_what_ran_and_stores_nothing(home):
    async with host_of(Puppet(), workspace=home) as host:
        result = await host.run("hi")
    assert result.to_dict() == {
        "status": "completed",
        "text": "re: hi",
        "media": [],
        "output": None,
        "silent": False,
        "outcome": None,
        "steered": False,
        "model": "puppet/m1",
        "runtime": "puppet",
        "runtimeVersion": "1.0",
        "thread": "new",
        "usage": dict.fromkeys(
            ["inputTokens", "outputTokens", "cachedInputTokens", "reasoningTokens", "totalTokens"]
        )
        | {"costUsd": None},
        "replaySafe": True,
        "attempts": [
            {
                "model": "puppet/m1",
                "runtime": "puppet",
                "status": "completed",
                "outcome": None,
                "error": None,
            }
        ],
        "error": None,
        "diff": None,
    }
    assert not (home / "state").exists()


async def test_a_stream_begins_and_ends_once_and_a_delivered_message_is_not_replayable():
    async with host_of(Puppet()) as host, host.stream("hi") as turn:
        seen = [event async for event in turn]
    assert [event.type for event in seen] == ["turn_started", "text_delta", "message", "turn_ended"]
    assert seen[0].turn_id == turn.id
    assert seen[-1].result == turn.result
    assert not turn.result.replay_safe


async def test_a_failed_stream_raises_after_its_end_event():
    puppet = Puppet(emitting(result=errors.RateLimitError("slow down", retry_after_seconds=3)))
    async with host_of(puppet) as host, host.stream("hi") as turn:
        assert (await anext(turn)).type == "turn_started"
        assert (await anext(turn)).type == "turn_ended"
        with pytest.raises(errors.RateLimitError) as caught:
            await anext(turn)
    assert caught.value.result.error.retry_after_seconds == 3
    assert caught.value.result.error.retryable


async def test_a_harness_that_raises_fails_its_own_turn_only():
    puppet = Puppet(emitting(result=ExceptionGroup("group", [KeyError("oops")])))
    async with host_of(puppet, Puppet(id="other")) as host:
        with pytest.raises(errors.CrashedError, match=r"puppet raised KeyError") as caught:
            await host.run("hi")
        assert (await host.run("hi", model="other/m")).text == "re: hi"
    assert isinstance(caught.value.__cause__, KeyError)
    assert not caught.value.result.replay_safe


async def test_an_exception_of_the_callers_own_leaves_the_host_unwrapped():
    with pytest.raises(KeyError):
        async with host_of(Puppet()):
            raise KeyError


async def test_an_interrupt_that_nobody_asked_for_is_a_failure():
    async with host_of(Puppet(emitting(result=AttemptResult(status="interrupted")))) as host:
        with pytest.raises(errors.AbortedError):
            await host.run("hi")


async def test_leaving_a_stream_interrupts_and_keeps_the_partial_text():
    async def play(attempt, host):
        host.emit(events.TextDelta("m", "Half an ans"))
        await anyio.sleep_forever()

    async with host_of(Puppet(play)) as host, host.stream("hi") as turn:
        async for event in turn:
            if isinstance(event, events.TextDelta):
                break
    assert (turn.result.status, turn.result.text) == ("interrupted", "Half an ans")


async def test_an_interrupt_before_the_turn_begins_is_remembered():
    puppet = Puppet()
    async with host_of(puppet) as host, host.stream("hi") as turn:
        await turn.interrupt()
    assert (turn.result.status, turn.result.replay_safe) == ("interrupted", True)
    assert puppet.attempts == []


async def test_cancelling_the_caller_stops_the_harness_before_it_returns():
    stopped = []

    async def play(attempt, host):
        scope.cancel()
        try:
            await anyio.sleep_forever()
        finally:
            stopped.append(True)

    async with host_of(Puppet(play)) as host:
        with anyio.CancelScope() as scope:
            await host.run("hi")
        assert scope.cancelled_caught
        assert stopped == [True]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_native_asyncio_cancel_closes_the_host(anyio_backend):
    hold, turns = Hold(), []

    async def main():
        async with host_of(Puppet(hold)) as host:
            turns.append(await host.session("s").start("hold"))
            await anyio.sleep_forever()

    task = asyncio.create_task(main())
    await hold.reached.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert turns[0].result.status == "interrupted"


async def test_a_turn_times_out():
    async with host_of(Puppet(Hold())) as host:
        with pytest.raises(errors.TurnTimeoutError, match=r"0\.05 s") as caught:
            await host.run("hold", timeout=0.05)
    assert caught.value.result.attempts[0].error.kind == "timeout"


async def test_closing_from_another_cancelled_task_ends_turns_and_can_be_repeated():
    hold = Hold()

    async def close():
        await hold.reached.wait()
        with anyio.CancelScope() as scope:
            scope.cancel()
            await host.aclose()
        await host.aclose()

    async with host_of(Puppet(hold)) as host, anyio.create_task_group() as group:
        group.start_soon(close)
        assert (await host.run("hold")).status == "interrupted"
        with pytest.raises(RuntimeError, match="closed"):
            await host.run("again")


async def test_the_narrowest_option_wins(workspace):
    puppet = Puppet()
    async with host_of(puppet, access="full", thinking="low", instructions="host") as host:
        session = host.session("s", thinking="high", instructions="session", workspace=workspace)
        await session.run("hi", instructions="turn", model="puppet/m2")
    (attempt,) = puppet.attempts
    assert (attempt.access, attempt.thinking, attempt.instructions) == ("full", "high", "turn")
    assert (attempt.workspace, attempt.route.model) == (str(workspace), "m2")


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        (" ", {}, "empty"),
        ("half \ud83d", {}, "lone surrogate"),
        (b"bytes", {}, "must be a string"),
        pytest.param("x" * (5 << 20), {}, "over the limit", id="huge"),
        ("hi", {"access": "root"}, "read-only, workspace-write, full"),
        ("hi", {"timeout": -1}, "timeout"),
        ("hi", {"workspace": "/no/such/place"}, "not a directory"),
        ("hi", {"images": ["/no/such.png"]}, "No such file"),
        ("hi", {"images": [__file__]}, "not a PNG"),
        ("hi", {"images": ["/dev/zero"]}, "not a regular file"),
        ("hi", {"images": [Media(bytes(17 << 20), "image/png")] * 2}, "32 MiB"),
        ("hi", {"model": "puppet/"}, "not a model"),
    ],
)
async def test_bad_input_is_refused_before_anything_runs(prompt, options, cause):
    puppet = Puppet()
    async with host_of(puppet) as host:
        with pytest.raises(errors.InputError, match=cause) as caught:
            await host.run(prompt, **options)
    assert caught.value.result.replay_safe
    assert puppet.attempts == []


async def test_an_image_is_known_by_its_bytes(workspace):
    (workspace / "photo.jpg").write_bytes(PNG)
    puppet = Puppet()
    async with host_of(puppet) as host:
        await host.run("", images=[workspace / "photo.jpg"])
    assert puppet.attempts[0].images == (Media(PNG, "image/png", "photo.jpg"),)


@pytest.mark.parametrize(
    ("lacking", "config", "options"),
    [
        ({"access": ("full",)}, {}, {}),
        ({"images": False}, {}, {"images": [Media(PNG, "image/png")]}),
        ({"native_tool_hooks": False}, {"tools": {"deny": ["Bash"]}}, {}),
        ({"native_tool_hooks": False}, {"tools": {"allow": ["*"]}}, {}),
    ],
)
async def test_what_a_contract_lacks_is_refused_and_not_weakened(lacking, config, options):
    puppet = Puppet(contract=replace(ABLE, **lacking))
    async with host_of(puppet, config=config) as host:
        with pytest.raises(errors.SelectionError, match="runtime puppet cannot"):
            await host.run("hi", **options)
    assert puppet.attempts == []


async def test_a_host_that_is_not_open_says_so():
    with pytest.raises(RuntimeError, match="async with"):
        await Host({}).run("hi")
    with pytest.raises(TypeError, match="unknown option modle"):
        Host({}, modle="x")


@pytest.mark.parametrize(
    ("emitted", "outcome"),
    [
        ([], "empty"),
        ([events.Message("m", " ")], "empty"),
        ([events.ReasoningDelta("r", "hm")], "reasoning-only"),
        ([events.ReasoningDelta("r", "hm"), events.PlanUpdated((PlanStep("x"),))], "planning-only"),
        ([events.Message("m", "Plan: 1. look 2. leap")], None),
        ([events.Message("m", "NO_REPLY")], None),
    ],
)
async def test_a_turn_with_nothing_to_show_says_why(emitted, outcome):
    async with host_of(Puppet(emitting(*emitted))) as host:
        result = await host.run("hi")
    assert (result.status, result.outcome) == ("completed", outcome)


async def test_a_rerouted_turn_names_the_model_that_answered():
    async with host_of(Puppet(emitting(result=AttemptResult(model="m9")))) as host:
        assert (await host.run("hi")).model == "puppet/m9"


async def test_a_key_reaches_the_harness_but_no_error_notice_or_transcript(home):
    key = "sk-made-up-0123456789"

    async def play(attempt, host):
        assert attempt.route.api_key == key
        assert key not in repr(attempt.route)
        host.emit(events.Notice(f"retrying with {key}"))
        host.emit(events.ToolStarted("t", "exec", {"command": f"echo {key}"}))
        raise errors.AuthError(f"bad key {key}")

    config = {"models": {"providers": {"puppet": {"apiKey": key}}}}
    async with host_of(Puppet(play), config=config) as host:
        seen = await events_of(host.session("s").stream(f"my key is {key}"))
        with pytest.raises(HostError, match=r"bad key \[redacted\]"):
            await host.run("hi")
    reported = of_type(seen, events.Notice | events.TurnEnded)
    assert len(reported) == 2
    assert key not in json.dumps([event.to_dict() for event in reported])
    stored = (home / "state" / "sessions.db").read_bytes()
    assert b"my key is [redacted]" in stored
    assert b"0123456789" not in stored
