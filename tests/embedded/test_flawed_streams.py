"""One flaw in a stream never costs the answer, and never changes what a tool is asked to do."""

import json

import pytest

from embedded.support import (
    ANSWERS,
    APIS,
    COMPLETED,
    blocks,
    canned,
    chunk,
    double,
    doubling,
    notices,
    only,
    run_once,
)
from harness_host import events, tool

pytestmark = pytest.mark.anyio
each_api = pytest.mark.parametrize("api", APIS)

ENDS = {
    "openai-completions": [chunk("stop"), "[DONE]"],
    "openai-responses": [COMPLETED],
    "anthropic-messages": blocks(),
}


def delta(api, text):
    return {
        "openai-completions": chunk(content=text),
        "openai-responses": {"type": "response.output_text.delta", "delta": text},
        "anthropic-messages": {"type": "content_block_delta", "delta": {"text": text}},
    }[api]


def raw(api, text):
    return b"data: %s\n\n" % json.dumps(delta(api, "@")).encode().replace(b"@", text)


@each_api
async def test_flawed_text_is_mended(api):
    pieces = ["a\ud83d", "\ude00b", "\udc00c", "\ud83dd"]
    stream = [
        b"\xef\xbb\xbf" + raw(api, "é".encode()),
        *(delta(api, piece) for piece in pieces),
        raw(api, b"\xffe\tf"),
        delta(api, "\ud83d"),
        *ENDS[api],
    ]
    reply = 200, stream, {"content-type": "text/event-stream; charset=iso-8859-1"}
    with canned(reply, api=api) as (config, _):
        seen, result = await run_once(config)
    assert result.text == "éa😀b\ufffdc\ufffdd\ufffde\tf\ufffd"
    assert "".join(event.text for event in only(events.TextDelta, seen)) == result.text
    assert notices(seen) == []


@each_api
async def test_junk_is_skipped_with_one_notice(api):
    junk = ["<html>", "{", "null", "[1]", "7", "[" * 5000, {"type": 1}, '{"\\ud800": 1}']
    bent = delta(api, "k") | {"usage": "lots", "index": [], "summary_index": {}}
    with canned([delta(api, "o"), *junk, bent, *ENDS[api]], api=api) as (config, _):
        seen, result = await run_once(config)
    assert result.text == "ok"
    assert ["skipped" in notice for notice in notices(seen)] == [True]


async def test_a_pair_that_is_split_in_arguments_or_reasoning_is_joined():
    echo = tool(lambda text: text, name="echo")
    first = {"id": "a", "function": {"name": "echo", "arguments": '{"text":"\ud83d'}}
    reply = [
        chunk(reasoning="\ud83d", tool_calls=[first]),
        chunk("stop", reasoning="\ude00", tool_calls=[{"function": {"arguments": '\ude00"}'}}]),
    ]
    with canned(reply, ANSWERS["openai-completions"]) as (config, bodies):
        seen, _ = await run_once(config, tools=[echo])
    assistant, result = bodies[1]["messages"][-2:]
    assert (assistant["reasoning"], result["content"]) == ("😀", "😀")
    assert [event.text for event in only(events.ReasoningDelta, seen)] == ["😀"]


@pytest.mark.parametrize(
    "garbled",
    [json.dumps(chunk(tool_calls=[doubling("0")]))[:-9], chunk(tool_calls=[doubling(5)])],
    ids=["cut short", "wrong type"],
)
async def test_a_call_that_lost_a_piece_is_asked_for_again_and_not_run(garbled):
    first, last = (chunk(tool_calls=[doubling(text, id="a")]) for text in ('{"n":1', "0}"))
    replies = [first, garbled, last, "[DONE]"], ANSWERS["openai-completions"]
    with canned(*replies, retries=1) as (config, _):
        seen, result = await run_once(config, tools=[double])
    assert (result.text, only(events.ToolStarted, seen)) == ("ok", [])
