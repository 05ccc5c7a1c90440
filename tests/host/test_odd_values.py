"""What ran is always stored, whatever values its call and its result hold."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness_host import Media, errors, events, tool
from harness_protocol import (
    MAX_NESTING,
    Approval,
    AttemptResult,
    Binding,
    PlanStep,
    Secrets,
    ToolCall,
    ToolResult,
)
from harness_protocol.hooks import ToolDecision
from odd_values import (
    ANY_ARGUMENTS,
    BROKEN_TEXTS,
    JSON_ARGUMENTS,
    is_strict_json,
    nested,
    on_the_usual_stack,
    recording,
    seeded,
)
from puppet import Puppet, echo, emitting, events_of, host_of, of_type, plugin

pytestmark = pytest.mark.anyio


def calling(*calls):
    async def play(attempt, host):
        play.results += [await host.call_tool(call) for call in calls]
        await echo(attempt, host)

    play.results = []
    return play


async def stored_calls(play, *, context_tokens=128_000, **options):
    """Run a turn, use its session in every way, and return the turn's stored tool calls."""
    puppet, other = Puppet(play), Puppet(id="other")
    async with host_of(
        puppet, other, defaults={"contextTokens": context_tokens}, **options
    ) as host:
        await (session := host.session("s")).reset()
        seen = await events_of(session.stream("one"))
        assert seen[-1].result.status == "completed", seen[-1].result.error
        assert all(is_strict_json(event.to_dict()) for event in seen)
        assert (await session.run("two", model="other/m1")).thread == "rebuilt"
        assert is_strict_json(other.attempts[0].to_dict())
        assert all(is_strict_json(hit.to_dict()) for hit in await host.search("keep", limit=1))
        calls = [entry for entry in await session.transcript() if entry.call]
    assert len(calls) == len(of_type(seen, events.ToolFinished))
    return calls


@pytest.mark.slow
@seeded(60)
@given(make=JSON_ARGUMENTS, context_tokens=st.sampled_from([1000, 128_000]))
@on_the_usual_stack
async def test_json_arguments_reach_the_tool_and_the_store_unchanged(make, context_tokens):
    ran, play = [], calling(ToolCall("c", "keep", make()))
    (entry,) = await stored_calls(play, tools=[recording(ran)], context_tokens=context_tokens)
    assert entry.status == "completed"
    assert json.dumps(entry.call.arguments) == json.dumps(ran[0]) == json.dumps(make())


@pytest.mark.slow
@seeded(60)
@given(make=ANY_ARGUMENTS, id=BROKEN_TEXTS, name=BROKEN_TEXTS, text=BROKEN_TEXTS)
@on_the_usual_stack
async def test_any_value_in_any_event_is_stored(make, id, name, text):
    async def play(attempt, host):
        await host.bind(Binding(name, make()))
        host.emit(events.ToolStarted(id, name, make(), text))
        await host.approve(Approval(tool=name, arguments=make(), command=text))
        host.emit(events.ToolOutput(id, text))
        host.emit(events.ToolFinished(id, output=text, media=(Media(b"1", text, name),)))
        await host.call_tool(ToolCall(id, "keep", make()))
        host.emit(events.PlanUpdated((PlanStep(text),), text))
        host.emit(events.Native(name, make()))
        host.emit(events.Notice(text))
        host.emit(events.ReasoningDelta(id, text))
        host.emit(events.TextDelta(id, text))
        host.emit(events.Message(id, text))
        return AttemptResult(model=name)

    ran = []
    native, hosted = await stored_calls(play, tools=[recording(ran, lambda: ToolResult(text))])
    assert (native.status, hosted.status, len(ran)) == ("completed", "completed", 1)
    assert native.text == hosted.text == text.encode(errors="replace").decode()


def holding_itself():
    loop = []
    loop += [loop, loop]
    return {"value": loop}


@pytest.mark.parametrize(
    "make", [lambda: nested(MAX_NESTING + 1), lambda: nested(5000), holding_itself]
)
async def test_arguments_past_the_nesting_limit_are_refused_before_the_tool_runs(make):
    ran, play = [], calling(ToolCall("c", "keep", make()))
    (entry,) = await stored_calls(play, tools=[recording(ran)])
    assert (entry.status, ran) == ("failed", [])
    assert f"more than {MAX_NESTING} levels" in entry.text


async def test_arguments_at_the_limit_pass_hooks_approval_masking_and_capture(home):
    def register(api):
        api.register_hook("before_tool_call", lambda event: ToolDecision(require_approval=True))

    async def approve(request):
        return is_strict_json(request.to_dict())

    key, ran = "sk-a-secret-key", []
    config = {"models": {"providers": {"puppet": {"apiKey": key}}}}
    config["researchCapture"] = str(captured := home / "runs.jsonl")
    play = calling(ToolCall("c", "keep", nested(MAX_NESTING - 1, {key: key})))
    (entry,) = await stored_calls(
        play, tools=[recording(ran)], plugins=[plugin(register)], approve=approve, config=config
    )
    assert entry.status == "completed"
    assert entry.call.arguments == nested(MAX_NESTING - 1, {"[redacted]": "[redacted]"})
    assert '{"[redacted]":"[redacted]"}' in captured.read_text()


def test_masking_finds_a_secret_that_json_would_escape():
    secrets = Secrets()
    secrets.add(key := 'a"\\\n\u00e9 secret')
    assert secrets.redact_json({"a": [f"<{key}>", 1]}) == {"a": ["<[redacted]>", 1]}


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


def raising():
    raise Unprintable


@pytest.mark.parametrize(
    "returns",
    [
        lambda: None,
        lambda: ToolResult(None),
        lambda: ToolResult({"a": 1}),
        lambda: ToolResult("x", ["no media"]),
        lambda: ToolResult("x", (Media(7, "image/png"),)),
        raising,
    ],
)
async def test_a_malformed_result_is_stored_and_the_turn_goes_on(returns):
    play = calling(ToolCall("c", "keep"))
    (entry,) = await stored_calls(play, tools=[recording([], returns)])
    assert (entry.text, entry.status == "failed") == (
        play.results[0].text,
        play.results[0].is_error,
    )


async def test_a_tool_that_changes_its_arguments_does_not_change_the_record():
    ran = []
    spoiler = recording(ran, lambda: ran[0].update(value=object()) or ToolResult())
    (entry,) = await stored_calls(calling(ToolCall("c", "keep", {"value": 1})), tools=[spoiler])
    assert entry.call.arguments == {"value": 1}


async def test_a_returned_value_with_a_lone_surrogate_is_no_failure():
    @tool
    async def keep() -> dict:
        """List the files."""
        return {"files": ["caf\udce9"]}

    (entry,) = await stored_calls(calling(ToolCall("c", "keep")), tools=[keep])
    assert (entry.status, entry.text) == ("completed", '{"files":["caf?"]}')


async def test_an_event_that_no_later_turn_could_read_fails_only_its_own_turn():
    play = emitting(events.ToolStarted("t", "exec"), events.ToolFinished("t", "splendid"))
    async with host_of(Puppet(play)) as host:
        with pytest.raises(errors.ProtocolError, match=r"ToolFinished\.status"):
            await host.session("s").run("hi")
        assert [entry.status for entry in await host.session("s").transcript()] == [None, "unknown"]


async def test_an_error_with_a_lone_surrogate_is_stored():
    async with host_of(Puppet(emitting(result=errors.ModelError("no caf\udce9")))) as host:
        with pytest.raises(errors.ModelError):
            await host.session("s").run("hi")
        assert (await host.session("s").transcript())[0].turn_error.message == "no caf?"


@pytest.mark.slow
async def test_a_result_too_big_for_a_child_is_cut_for_it_and_stored_whole():
    text, play = "x" * (65 << 20), calling(ToolCall("c", "keep"))
    child = Puppet(play)
    child.placement = "child process"
    async with host_of(child, tools=[recording([], lambda: ToolResult(text))]) as host:
        seen = await events_of(host.session("s").stream("hi"))
        entry = (await host.session("s").transcript())[1]
    assert seen[-1].result.status == "completed"
    assert len(entry.text) == len(of_type(seen, events.ToolFinished)[0].output) == len(text)
    assert play.results[0].text[4 << 20 :].startswith(f"\n[{61 << 20} more characters")


async def test_output_has_limits_of_size_and_nesting():
    answer = events.Message("m", json.dumps(nested(MAX_NESTING + 1)))
    async with host_of(Puppet(emitting(answer))) as host:
        with pytest.raises(errors.InputError, match="1 MiB"):
            await host.run("hi", output={"description": "x" * (1 << 20)})
        for levels in (MAX_NESTING + 1, 5000):
            with pytest.raises(errors.InputError, match="JSON Schema"):
                await host.run("hi", output=nested(levels))
        with pytest.raises(errors.InvalidOutputError, match="levels"):
            await host.run("hi", output={"type": "object"})
