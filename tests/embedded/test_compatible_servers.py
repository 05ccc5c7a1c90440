"""The ways in which other servers bend the APIs."""

import pytest

from embedded.support import (
    ANSWERS,
    COMPLETED,
    canned,
    chunk,
    double,
    doubling,
    item,
    only,
    refusal,
    run_once,
    said,
)
from harness_host import Host, events, tool
from harness_host.errors import HostError, ProtocolError

pytestmark = pytest.mark.anyio

ANSWER = ANSWERS["openai-completions"]


@pytest.mark.parametrize(
    "calls",
    [
        [doubling('{"n":1}', index=0, id="a"), doubling('{"n":2}', index=0, id="b")],
        [doubling('{"n":1}', id=""), doubling('{"n":2}', id="")],
        [doubling({"n": 1}, index=0), doubling({"n": 2}, index=1)],
        [
            doubling('{"n"', index=0, id="a"),
            doubling('{"n":2}', index=1, id="b"),
            doubling(":1}", index=0, id="a"),
        ],
    ],
    ids=["one index", "no index or id", "objects", "interleaved"],
)
async def test_calls_are_told_apart(calls):
    reply = [*(chunk(tool_calls=[call]) for call in calls), chunk("stop")]
    with canned(reply, ANSWER) as (config, bodies):
        _, result = await run_once(config, tools=[double])
    assistant, *results = bodies[1]["messages"][-3:]
    assert [message["content"] for message in results] == ["2", "4"]
    ids = [call["id"] for call in assistant["tool_calls"]]
    assert ids == [message["tool_call_id"] for message in results]
    assert len(set(filter(None, ids))) == 2
    assert result.usage.input_tokens is None


async def test_a_query_in_the_base_url_stays_at_the_end():
    with canned(ANSWER) as (config, bodies):
        config["models"]["providers"]["local"]["baseUrl"] += "?api-version=1"
        await run_once(config)
    assert bodies[0]["path"] == "/v1/chat/completions?api-version=1"


async def test_a_repeated_call_id_is_a_new_call():
    reply = [chunk("tool_calls", tool_calls=[doubling('{"n":1}', id="call_0")])]
    with canned(reply, reply, ANSWER) as (config, _):
        seen, _ = await run_once(config, tools=[double])
    assert len({event.item_id for event in only(events.ToolFinished, seen)}) == 2


async def test_reasoning_and_thought_signatures_go_back_as_they_came():
    signed = {"google": {"thought_signature": "abc"}}
    call = doubling('{"n":1}', id="a", extra_content=signed)
    with canned([chunk(reasoning="hm"), chunk("stop", tool_calls=[call])], ANSWER) as (c, bodies):
        seen, _ = await run_once(c, tools=[double])
    assistant = bodies[1]["messages"][-2]
    assert (assistant["reasoning"], assistant["tool_calls"][0]["extra_content"]) == ("hm", signed)
    assert [event.text for event in only(events.ReasoningDelta, seen)] == ["hm"]


async def test_a_reply_cut_at_the_token_limit_comes_with_a_notice():
    with canned([chunk("length", content="Once upon")]) as (config, _):
        seen, result = await run_once(config)
    assert result.text == "Once upon"
    assert "token limit" in only(events.Notice, seen)[0].message


async def test_a_call_cut_off_before_its_arguments_does_not_run_on_the_defaults():
    ran = []
    purge = tool(lambda folder="all": ran.append(folder), name="purge")
    reply = [chunk("length", tool_calls=[{"id": "a", "function": {"name": "purge"}}])]
    with canned(reply, ANSWER) as (config, _):
        seen, _ = await run_once(config, tools=[purge])
    assert (ran, only(events.ToolFinished, seen)[0].status) == ([], "failed")


SAID = said("ok", id="m")


async def test_an_item_that_is_sent_twice_counts_once():
    use = item(type="function_call", call_id="a", name="double", arguments='{"n":1}')
    replies = [use, use, COMPLETED], [SAID, SAID, COMPLETED]
    with canned(*replies, api="openai-responses") as (config, _):
        seen, _ = await run_once(config, tools=[double])
    assert (len(only(events.ToolFinished, seen)), len(only(events.Message, seen))) == (1, 1)


@pytest.mark.parametrize(
    ("api", "answer"),
    [
        ("openai-responses", [SAID, COMPLETED]),
        (
            "anthropic-messages",
            [{"type": "content_block_delta", "delta": {"text": "ok"}}, {"type": "message_stop"}],
        ),
    ],
)
async def test_an_unknown_event_of_any_shape_is_passed_on(api, answer):
    novel = {"type": "novel", "item": 1, "delta": 2}
    with canned([novel, *answer], api=api) as (config, _):
        seen, result = await run_once(config)
    assert (result.text, only(events.Native, seen)) == ("ok", [events.Native("novel", novel)])


async def test_an_event_over_the_limit_is_a_protocol_error(monkeypatch):
    monkeypatch.setattr("harness_embedded._connection.MAX_EVENT_BYTES", 1 << 20)
    reply = [chunk("stop", content="x" * (1 << 20))]
    with canned(reply) as (config, _), pytest.raises(ProtocolError, match="limit of 1 MiB"):
        await run_once(config)


@pytest.mark.parametrize(
    ("reply", "kind", "words"),
    [
        ((400, {"error": {"type": "exceed_context_size_error"}}), "context_overflow", "400"),
        ((400, {"message": "maximum context length is 9"}), "context_overflow", "length is 9"),
        ((429, [{"error": {"code": 429, "message": "slow"}}]), "rate_limit", "slow"),
        ((404, {"error": {"type": "api_error", "message": "no m1"}}), "model", "no m1"),
        ((502, "Bad Gateway"), "overloaded", "Bad Gateway"),
        ((200, {"choices": []}), "model", "no usable stream"),
        ([{"error": "out of memory"}], "model", "out of memory"),
        (["<html>"], "model", "malformed"),
        ([chunk(content="Hel")], "overloaded", "broke off"),
        ([chunk(content="Hel"), chunk("abort"), "[DONE]"], "overloaded", "gave up"),
        ([chunk(content="Hel"), chunk("error"), "[DONE]"], "overloaded", "gave up"),
        ([{"choices": [{"error": {"code": 429, "message": "slow"}}]}], "rate_limit", "slow"),
        ([chunk("insufficient_system_resource")], "overloaded", "gave up"),
        ([{"object": "error", "code": 400, "message": "bad"}, "[DONE]"], "model", "bad"),
        (refusal("image input is not supported", 500, type="server_error"), "model", "image"),
        ([chunk("content_filter")], "model", "content filter"),
    ],
)
async def test_each_shape_of_error_is_read(reply, kind, words):
    with canned(reply) as (config, _), pytest.raises(HostError, match=words) as caught:
        await run_once(config)
    assert caught.value.kind == kind


@pytest.mark.parametrize(
    ("status", "advice", "requests"), [(503, "false", 1), (400, "true", 2), (409, "", 2)]
)
async def test_the_providers_advice_on_a_retry_is_followed(status, advice, requests):
    failure = (*refusal("no", status), {"x-should-retry": advice, "retry-after": "0"})
    with canned(failure, failure, retries=1) as (config, bodies), pytest.raises(HostError):
        await run_once(config)
    assert len(bodies) == requests


async def test_items_that_come_only_with_the_end_count():
    use = {"type": "function_call", "call_id": "a", "name": "double", "arguments": {"n": 4}}
    replies = ([COMPLETED | {"response": {"output": [each]}}] for each in (use, SAID["item"]))
    with canned(*replies, api="openai-responses") as (config, bodies):
        _, result = await run_once(config, tools=[double])
    assert (bodies[1]["input"][-1]["output"], result.text) == ("8", "ok")


async def test_openai_gets_the_new_name_of_the_token_limit():
    with canned(ANSWER, ANSWER, params={"maxTokens": 7}) as (config, bodies):
        config["models"]["providers"]["openai"] = config["models"]["providers"]["local"]
        for model in ("openai/o3", "local/m1"):
            await run_once(config, model=model)
    limits = [{name: body[name] for name in body if "max" in name} for body in bodies]
    assert limits == [{"max_completion_tokens": 7}, {"max_tokens": 7}]


async def test_a_refused_field_is_renamed_or_left_out():
    renamed = refusal("'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
    unknown = 422, {"detail": [{"type": "extra_forbidden", "loc": ["body", "stream_options"]}]}
    with canned(renamed, unknown, ANSWER, params={"maxTokens": 7}) as (config, bodies):
        await run_once(config)
    assert bodies[2]["max_completion_tokens"] == 7
    assert not {"max_tokens", "stream_options"} & bodies[2].keys()


async def test_mistral_gets_no_user_message_straight_after_a_result():
    reply = [chunk("tool_calls", tool_calls=[doubling('{"n":1}', id="abcdefghi")])]
    with canned(reply, refusal("no"), ANSWER, model="mistral-large") as (config, bodies):
        async with Host(config, tools=[double]) as host:
            with pytest.raises(HostError):
                await host.session("s").run("One")
            await host.session("s").run("Two")
    assert [m["role"] for m in bodies[2]["messages"][-3:]] == ["tool", "assistant", "user"]
