"""What each provider wants back of its replies, in the same turn and in later ones."""

import pytest

from embedded.support import (
    ANSWERS,
    COMPLETED,
    blocks,
    canned,
    chunk,
    double,
    doubling,
    item,
    notices,
    only,
    refusal,
    run_once,
    said,
    streamed,
)
from harness_host import Host, events, tool
from harness_host.errors import InvalidOutputError, ModelError

pytestmark = pytest.mark.anyio

CHAT, RESPONSES, MESSAGES = "openai-completions", "openai-responses", "anthropic-messages"
SEALED = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}


async def converse(config, *models):
    """One turn of a session on each model, each in a new host. Returns each turn's notices."""
    told = []
    for model in models:
        async with Host(config, tools=[double]) as host:
            told.append(notices((await streamed(host.session("s"), model=f"local/{model}"))[0]))
    return told


def replies(body):
    return [message for message in body["messages"] if message["role"] == "assistant"]


def thinking(signature):
    return {"type": "thinking", "thinking": "hm", "signature": signature}


def use(id, name="double", **input):
    return {"type": "tool_use", "id": id, "name": name, "input": input}


def text(words):
    return {"type": "text", "text": words}


async def test_a_later_turn_sends_the_replies_as_the_first_one_did():
    signed = {"google": {"thought_signature": "abc"}}
    read = {"index": 1, "id": "call_b", "function": {"name": "read", "arguments": '{"path":"."}'}}
    calls = [doubling('{"n":1}', id="call_a", extra_content=signed), read]
    first = [chunk(reasoning_content="plan"), chunk("stop", content="Look.", tool_calls=calls)]
    second = [chunk("stop", reasoning_content="done", content="Two.")]
    with canned(first, second, ANSWERS[CHAT], ANSWERS[CHAT]) as (config, bodies):
        await converse(config, "m1", "m1", "m2")
    answer = {"role": "assistant", "content": "Two.", "reasoning_content": "done"}
    assert bodies[2]["messages"][:-1] == [*bodies[1]["messages"], answer]
    assert replies(bodies[2])[0]["reasoning_content"] == "plan"
    assert not any(words in str(bodies[3]["messages"][1:]) for words in ("reasoning", "signature"))


async def test_replies_without_reasoning_get_the_field_where_it_is_demanded():
    demand = refusal("The `reasoning_content` in the thinking mode must be passed back to the API.")
    thoughtful = [chunk("stop", reasoning_content="hm", content="ok")]
    with canned(ANSWERS[CHAT], demand, thoughtful, thoughtful) as (config, bodies):
        assert await converse(config, "m1", "m2", "m2") == [[], [], []]
    sent = [[reply.get("reasoning_content") for reply in replies(body)] for body in bodies[1:]]
    assert sent == [[None], [""], ["", "hm"]]


async def test_fragments_of_reasoning_details_go_back_whole():
    head = {"type": "reasoning.text", "index": 0}
    sealed = {"type": "reasoning.encrypted", "index": 0, "id": "a", "data": "x"}
    fragments = [{"text": "let ", "signature": None}, {"text": "me"}, {"signature": "s"}]
    reply = [
        *(chunk(reasoning_details=[head | fragment]) for fragment in fragments),
        chunk("stop", reasoning_details=[sealed], tool_calls=[doubling('{"n":1}', id="a")]),
    ]
    with canned(reply, ANSWERS[CHAT]) as (config, bodies):
        seen, _ = await run_once(config, tools=[double])
    whole = head | {"text": "let me", "signature": "s"}
    assert replies(bodies[1])[0]["reasoning_details"] == [whole, sealed]
    assert "".join(event.text for event in only(events.ReasoningDelta, seen)) == "let me"


async def test_content_that_is_a_list_is_read_and_goes_back_as_one():
    content = [{"type": "thinking", "thinking": [text("hm")]}, text("Yes")]
    reply = [*(chunk(content=[piece]) for piece in content), chunk("stop")]
    with canned(reply, ANSWERS[CHAT]) as (config, bodies):
        await converse(config, "m1", "m1")
    assert replies(bodies[1]) == [{"role": "assistant", "content": content}]


async def test_items_go_back_in_order_with_their_phase():
    call = item(type="function_call", call_id="a", name="double", arguments='{"n":1}')
    first = [
        item(**SEALED),
        said("Look.", phase="commentary"),
        item(**SEALED | {"id": "rs_2"}),
        call,
    ]
    second = [said("So.", phase="commentary"), said("Two.", phase="final_answer"), COMPLETED]
    script = [*first, COMPLETED], second, ANSWERS[RESPONSES], ANSWERS[RESPONSES]
    with canned(*script, api=RESPONSES) as (config, bodies):
        await converse(config, "m1", "m1", "m2")
    sent = [[i.get("phase") or i.get("id") or i["type"] for i in b["input"][1:]] for b in bodies]
    assert sent[1] == ["rs_1", "commentary", "rs_2", "function_call", "function_call_output"]
    assert sent[2] == [*sent[1], "commentary", "final_answer", "message"]
    assert sent[3] == [*(each for each in sent[2] if not each.startswith("rs_")), *["message"] * 2]
    assert bodies[2]["input"][1] == SEALED


async def test_reasoning_that_is_refused_is_left_out_for_good():
    refused = refusal("It could not be verified.", code="invalid_encrypted_content")
    old, new = ([item(**SEALED | {"id": id}), *ANSWERS[RESPONSES]] for id in ("rs_old", "rs_new"))
    with canned(old, refused, new, new, api=RESPONSES) as (config, bodies):
        told = await converse(config, "m1", "m1", "m1")
    sent = [[each["id"] for each in body["input"] if "id" in each] for body in bodies[1:]]
    assert sent == [["rs_old"], [], ["rs_new"]]
    assert [len(each) for each in told] == [0, 1, 0]


async def test_a_refusal_that_names_nothing_is_tried_without_the_earlier_reasoning():
    thoughtful = [chunk("stop", reasoning="hm", content="ok")]
    with canned(thoughtful, refusal("Bad request"), thoughtful) as (config, bodies):
        assert await converse(config, "m1", "m1") == [[], []]
    assert ["reasoning" in replies(body)[0] for body in bodies[1:]] == [True, False]


@pytest.mark.parametrize(
    "words",
    [
        "'messages.2': for 'role:assistant', property 'reasoning' is unsupported",
        "property 'messages.2.assistant.reasoning' is unsupported",
    ],
)
async def test_a_server_that_refuses_its_own_field_is_sent_it_once_in_a_turn(words):
    step = [chunk("stop", reasoning="hm", tool_calls=[doubling('{"n":1}')])]
    with canned(step, refusal(words), step, ANSWERS[CHAT]) as (config, bodies):
        assert await converse(config, "m1") == [[]]
    assert ["'hm'" in str(body) for body in bodies] == [False, True, False, False]


async def test_earlier_reasoning_gets_only_the_room_that_is_left():
    thoughtful = [chunk("stop", reasoning_content="hm " * 1000, content="ok")]
    with canned(*[thoughtful] * 4) as (config, bodies):
        config["agents"]["defaults"]["contextTokens"] = 2000
        assert await converse(config, *["m1"] * 4) == [[]] * 4
    sent = [[bool(reply.get("reasoning_content")) for reply in replies(b)] for b in bodies[1:]]
    assert sent == [[True], [False, False], [False, False, True]]


async def test_an_overflow_costs_the_earlier_reasoning_before_it_costs_the_messages():
    thoughtful = [chunk("stop", reasoning_content="hm", content="First")]
    with canned(thoughtful, refusal("prompt is too long"), ANSWERS[CHAT]) as (config, bodies):
        await converse(config, "m1", "m1")
    assert replies(bodies[2]) == [{"role": "assistant", "content": "First"}]


async def test_a_calls_signature_that_is_refused_is_left_out_for_good():
    call = doubling('{"n":1}', id="a", extra_content={"google": {"thought_signature": "abc"}})
    ok, refused = ANSWERS[CHAT], refusal("Corrupted thought signature.")
    with canned([chunk("stop", tool_calls=[call])], ok, refused, ok, ok) as (config, bodies):
        await converse(config, "m1", "m1", "m1")
    assert ["thought_signature" in str(body) for body in bodies[2:]] == [True, False, False]


async def test_replies_without_thinking_get_a_block_where_it_is_demanded():
    demand = refusal(
        "The `content[].thinking` in the thinking mode must be passed back to the API."
    )
    with canned(ANSWERS[MESSAGES], demand, ANSWERS[MESSAGES], api=MESSAGES) as (config, bodies):
        await converse(config, "m1", "deepseek-v4")
    assert [block["type"] for block in replies(bodies[2])[0]["content"]] == ["thinking", "text"]


@pytest.mark.parametrize(("model", "is_kept"), [("claude-opus-5-5", False), ("deepseek-v4", True)])
async def test_earlier_turns_thinking_goes_back_unless_it_is_bound_to_them(model, is_kept):
    with canned(*[blocks(thinking("s"), text("ok"))] * 2, api=MESSAGES) as (config, bodies):
        await converse(config, model, model)
    assert replies(bodies[1])[0]["content"] == [*[thinking("s")] * is_kept, text("ok")]


@pytest.mark.parametrize(
    ("model", "kept"), [("claude-opus-5-5", ["a"]), ("claude-haiku-4-5", ["a", "b"])]
)
async def test_clearing_a_result_drops_the_signatures_that_it_voids(model, kept):
    page = tool(lambda: "lorem " * 450, name="page")
    steps = [blocks(thinking(id), use(id, "page"), stop="tool_use") for id in "ab"]
    with canned(*steps, ANSWERS[MESSAGES], api=MESSAGES, model=model) as (config, bodies):
        config["agents"]["defaults"]["contextTokens"] = 2000
        await run_once(config, tools=[page])
    sent = [block for reply in replies(bodies[2]) for block in reply["content"]]
    assert "cleared" in str(bodies[2])
    assert [block["signature"] for block in sent if "signature" in block] == kept


async def test_a_summary_in_mid_turn_drops_the_signatures_that_it_voids():
    ok, step = ANSWERS[MESSAGES], blocks(thinking("a"), use("a", n=1), stop="tool_use")
    with canned(ok, step, refusal("prompt is too long"), ok, ok, api=MESSAGES) as (config, bodies):
        await converse(config, "claude-opus-5-5", "claude-opus-5-5")
    assert ["signature" in str(bodies[at]) for at in (2, 4)] == [True, False]


async def test_a_paused_reply_goes_back_as_it_came():
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    content = [
        text("Searching."),
        thinking("a"),
        {"type": "redacted_thinking", "data": "x"},
        search,
    ]
    paused = blocks(*content, stop="pause_turn")
    paused[4:4] = [
        {"type": "content_block_delta", "index": 3, "delta": {"partial_json": '{"query":"q"}'}},
        {"type": "content_block_stop", "index": 3},
    ]
    with canned(paused, ANSWERS[MESSAGES], api=MESSAGES) as (config, bodies):
        seen, result = await run_once(config)
    content[3] = search | {"input": {"query": "q"}}
    assert bodies[1]["messages"][-1] == {"role": "assistant", "content": content}
    assert (result.text, only(events.Message, seen)[0].phase) == ("ok", "commentary")


async def test_a_reply_that_broke_its_schema_is_discarded_and_its_calls_do_not_run():
    broken = blocks(text("Bad"), use("a", n=1), stop="schema_enforcement_failed")
    with canned(broken, ANSWERS[MESSAGES], broken, broken, api=MESSAGES, retries=1) as (c, bodies):
        seen, result = await run_once(c, tools=[double])
        with pytest.raises(InvalidOutputError, match="schema_enforcement_failed") as caught:
            await run_once(c, tools=[double], output={"type": "object"})
    assert (result.text, only(events.ToolStarted, seen), bodies[1]) == ("ok", [], bodies[0])
    assert (caught.value.result.text, caught.value.result.replay_safe) == ("", True)


async def test_a_refusal_gives_its_reason_and_runs_no_call():
    reply = blocks(use("a", n=1), stop="refusal", category="cyber")
    with (
        canned(reply, api=MESSAGES) as (config, _),
        pytest.raises(ModelError, match="cyber") as got,
    ):
        await run_once(config, tools=[double])
    assert got.value.result.replay_safe


async def test_claudes_thinking_tokens_are_counted():
    usage = {"output_tokens": 9, "output_tokens_details": {"thinking_tokens": 5}}
    with canned([{"usage": usage}, *ANSWERS[MESSAGES]], api=MESSAGES) as (config, _):
        assert (await run_once(config))[1].usage.reasoning_tokens == 5
