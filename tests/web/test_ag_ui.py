"""AG-UI's runs: what a front end's history, fields and retries make the host do."""

import base64
import json
import random

import anyio
import pytest
from msgspec.structs import replace

from codex.support import PIXEL
from durable.support import client as idle_host
from durable.support import said_in
from harness_host.http._ag_ui import _opening
from harness_host.turns._branching import Branching
from harness_protocol import AttemptResult, events
from harness_protocol.errors import AuthError, StorageError
from puppet import ABLE, Hold, Puppet, echo
from web.ag_ui import PATH, FrontEnd, at_once, notices, outcome, streamed, turn_id, user
from web.support import ON_ASYNCIO, bearer, error_of, serving, session_path, web

pytestmark = ON_ASYNCIO
PNG = base64.b64encode(PIXEL).decode()


def prompts(puppet):
    return [attempt.prompt for attempt in puppet.attempts]


async def said(client):
    return await said_in(client.host.session("acme:t"))


async def acting(attempt, host):
    host.emit(events.ToolFinished("call", name="exec", output="pushed"))
    await echo(attempt, host)


def attachment(value, type="data", **part):
    return {"type": "image", "source": {"type": type, "value": value}, **part}


async def test_each_run_sends_only_its_new_message_and_gets_only_its_reply():
    async with web(puppet := Puppet()) as client:
        front = FrontEnd(client)
        first = await front.say("one", runId="run-1", unknownField=1, protocolVersion="1.7")
        second = await front.say("one")
        assert await said(client) == prompts(puppet) == ["one", "one"]
        assert (await client.get(f"/v1/turns/{turn_id(first)}")).json()["session"] == "acme:t"
    assert (first[0]["threadId"], first[0]["runId"], first[-1]["runId"]) == ("t", "run-1", "run-1")
    assert (outcome(second), streamed(second), notices(first + second)) == (
        "success",
        "re: one",
        "",
    )
    assert front.chat() == [("user", "one"), ("assistant", "re: one")] * 2


@pytest.mark.usefixtures("store_url")
async def test_the_same_request_is_the_same_turn_even_on_two_hosts_at_once_or_much_later():
    async with web(puppet := Puppet()) as client, idle_host() as other, serving(other) as second:
        history, clients = [user("one")], [client, second] * 2
        first = await at_once(clients, history, runId="first")
        again = await at_once(clients, history, runId="regenerate")
        await FrontEnd(client).say("two")
        first += await at_once([client], history, runId="first")
        again += await at_once([client], history, runId="regenerate")
        assert await said(client) == ["one", "two"]
    assert prompts(puppet) == ["one", "one", "two"]
    for runs in (first, again):
        assert {(turn_id(run), streamed(run)) for run in runs} == {(turn_id(runs[0]), "re: one")}


@pytest.mark.usefixtures("store_url")
async def test_runs_of_one_message_at_once_make_one_turn_even_behind_another():
    async with idle_host() as host, serving(host) as client:
        await client.submit("ahead", "acme:t")
        runs = await at_once([client] * 4, [user("one")], until="RUN_STARTED")
        assert await said(client) == ["ahead", "one"]
    assert len(set(map(turn_id, runs))) == 1


@pytest.mark.usefixtures("store_url")
async def test_a_run_reads_only_the_recent_turns_but_an_older_message_is_not_run_again(monkeypatch):
    monkeypatch.setattr(_opening, "RECENT_TURNS", 1)
    async with web(puppet := Puppet()) as client:
        monkeypatch.setattr(type(client.host._open_store()), "transcript", None)
        front = FrontEnd(client)
        first, *_ = [await front.say(text) for text in ("one", "two", "three")]
        del front.messages[1:]
        assert turn_id(await front.run()) == turn_id(first)
    assert prompts(puppet) == ["one", "two", "three"]


async def test_a_run_after_a_disconnect_goes_on_in_mid_sentence():
    async def play(attempt, host):
        host.emit(events.TextDelta("m", "It has "))
        await go_on.wait()
        host.emit(events.Message("m", "It has shipped."))

    go_on = anyio.Event()
    async with web(puppet := Puppet(play)) as client:
        front = FrontEnd(client)
        await front.say("Where is it?", until="TEXT_MESSAGE_CONTENT")
        go_on.set()
        assert streamed(await front.run()) == "shipped."
    assert front.chat("assistant") == [("assistant", "It has shipped.")]
    assert len(puppet.attempts) == 1


@pytest.mark.parametrize("kept", [1, 3])
@pytest.mark.usefixtures("store_url")
async def test_regenerate_replaces_a_turn_that_did_not_act(kept):
    async with web(puppet := Puppet()) as client:
        front, asked = FrontEnd(client), ["one", "two"][: kept // 2 + 1]
        old = [await front.say(text) for text in asked][-1]
        del front.messages[kept:]
        new = await front.run(runId="again")
        del front.messages[kept:]
        assert turn_id(await front.run(runId="again")) == turn_id(new) != turn_id(old)
        assert await said(client) == asked
    assert prompts(puppet) == [*asked, asked[-1]]


async def test_a_turn_that_acted_is_shown_again_and_is_never_undone():
    async with web(puppet := Puppet(acting)) as client:
        front = FrontEnd(client)
        await front.say("one")
        first, length = await front.say("push"), len(front.messages)
        del front.messages[-3:]
        again = await front.run()
        assert (turn_id(again), len(front.messages)) == (turn_id(first), length)
        assert "not run again" in notices(again)
        front.messages[-4:] = [{**front.messages[-4], "content": "edited"}]
        assert "is not undone" in notices(await front.run())
        assert await said(client) == prompts(puppet) == ["one", "push", "edited"]


async def test_an_edit_that_keeps_the_id_of_the_last_message_replaces_its_turn():
    async with web() as client:
        front = FrontEnd(client)
        await front.say("one")
        await front.say("two")
        front.messages[2:] = [{**front.messages[2], "content": "2"}]
        assert "was undone" in notices(await front.run())
        assert await said(client) == ["one", "2"]


@pytest.mark.parametrize("text", ["other", "two"])
async def test_a_turn_that_a_history_merely_lacks_stays(text):
    async with web() as client:
        front, stale = FrontEnd(client), FrontEnd(client)
        await front.say("one")
        stale.messages = list(front.messages)
        await front.say("two")
        assert "they stay" in notices(await stale.say(text))
        await client.run("posted", "acme:t")
        assert streamed(await front.say("three")) == "re: three"
        assert await said(client) == ["one", "two", text, "posted", "three"]


@pytest.mark.parametrize("text", ["two", "edited"])
@pytest.mark.usefixtures("store_url")
async def test_to_replace_a_turn_undoes_no_later_one_even_if_that_has_just_come(text, monkeypatch):
    async def late_rewind(*arguments, rewind=Branching.rewind, **options):
        await client.run("posted", "acme:t")
        return await rewind(*arguments, **options)

    monkeypatch.setattr(Branching, "rewind", late_rewind)
    async with web() as client:
        front = FrontEnd(client)
        await front.say("one")
        await front.say("two")
        front.messages[2:] = [{**front.messages[2], "content": text}]
        assert "is not undone" in notices(await front.run())
        assert await said(client) == ["one", "two", "posted", text]


async def test_going_back_to_a_reply_that_was_undone_tells_the_model_of_it_again():
    async with web() as client:
        front, other = FrontEnd(client), FrontEnd(client)
        await front.say("one")
        other.messages = front.messages[:1]
        await other.run()
        await front.say("two")
        assert notices(await front.say("three")) == ""
        one, two, three = await said(client)
    assert (one, three) == ("one", "three")
    assert two.endswith("just before this one:\n\n[assistant]\n\nre: one\n\n</front_end>\n\ntwo")


@pytest.mark.parametrize("has_history", [True, False])
async def test_a_client_that_gives_every_message_one_id_loses_nothing(has_history):
    async with web() as client:
        front = FrontEnd(client)
        for text in ("one", "two", "one"):
            front.messages = [*front.messages * has_history, {**user(text), "id": "m1"}]
            await front.run()
        assert await said(client) == ["one", "two", "one"]


async def test_a_front_end_that_gives_replies_its_own_ids_can_talk_and_regenerate():
    async with web(puppet := Puppet()) as client:
        front = FrontEnd(client)
        for number, text in enumerate(["yes", "yes", "no"]):
            assert notices(await front.say(text)) == ""
            front.messages[-1]["id"] = f"reply {number}"
        front.messages.pop()
        await front.run()
        assert await said(client) == ["yes", "yes", "no"]
    assert prompts(puppet) == ["yes", "yes", "no", "no"]


@pytest.mark.usefixtures("store_url")
async def test_an_unknown_thread_brings_its_history_once_but_a_reset_one_does_not():
    async with web(puppet := Puppet()) as client:
        front = FrontEnd(client)
        front.messages = [user("I am Ann."), {"id": "1", "role": "assistant", "content": "Hello."}]
        assert "2 earlier messages" in notices(await front.say("Who am I?"))
        front.messages.pop()
        await front.run()
        assert notices(await front.say("Sure?")) == ""
        await client.post(f"{session_path('acme:t')}/reset")
        assert "was reset" in notices(await front.say("And now?"))
    first, *others = prompts(puppet)
    assert "[user]\n\nI am Ann.\n\n[assistant]\n\nHello." in first
    assert first.endswith("</front_end>\n\nWho am I?")
    assert others == [first, "Sure?", "And now?"]


async def test_a_failed_turn_is_a_run_error_and_can_be_tried_again_or_passed_over():
    async def play(attempt, host):
        if len(puppet.attempts) < 3:
            return AuthError("no key").as_result(replay_safe=True)
        return await echo(attempt, host)

    async with web(puppet := Puppet(play)) as client:
        front = FrontEnd(client)
        failed = await front.say("one")
        assert (outcome(failed), failed[-1]["message"]) == ("auth", "no key")
        assert outcome(await front.run()) == "auth"
        assert outcome(await front.say("two")) == "success"
    *tries, last = prompts(puppet)
    assert tries == ["one", "one"]
    assert last.endswith("[user]\n\none\n\n</front_end>\n\ntwo")  # No model has read "one".


@pytest.mark.usefixtures("store_url")
async def test_a_message_that_is_stopped_while_it_is_queued_is_quoted_in_the_next():
    async with idle_host() as host, serving(host) as client:
        front = FrontEnd(client)
        await front.say("one", until="RUN_STARTED")
        await front.say("two", until="RUN_STARTED")
        assert (await said(client))[-1].endswith("[user]\n\none\n\n</front_end>\n\ntwo")


async def test_stop_is_an_interrupt_of_the_turn_that_the_first_event_names():
    async def stop(id):
        await hold.reached.wait()
        await client.post(f"/v1/turns/{id}/interrupt", headers=bearer("acme"))

    async with web(hold := Hold()) as client:
        assert outcome(await FrontEnd(client).say("hold", on_start=stop)) == "cancelled"


async def test_a_new_message_after_a_front_ends_stop_stops_its_turn():
    async with web(hold := Hold()) as client:
        front = FrontEnd(client)
        first = await front.say("hold", until="RUN_STARTED")
        await hold.reached.wait()
        assert streamed(await front.say("two")) == "re: two"
        assert (await client.host.turn(turn_id(first))).result.status == "interrupted"


async def test_a_message_behind_a_turn_from_elsewhere_waits_and_gets_both_replies():
    async def release(_):
        hold.release.set()

    async with web(puppet := Puppet(hold := Hold())) as client:
        front = FrontEnd(client)
        await client.submit("hold", "acme:t")
        await front.say("two", on_start=release)
        assert notices(await front.say("three")) == ""
    assert [text for _, text in front.chat("assistant")] == ["re: hold", "re: two", "re: three"]
    assert prompts(puppet) == ["hold", "two", "three"]


async def test_a_discarded_message_leaves_the_chat_and_the_rest_stays_as_it_was():
    async def play(attempt, host):
        host.emit(events.TextDelta("draft", "Wrong"))
        host.emit(events.MessageDiscarded("draft"))
        host.emit(events.Usage(input_tokens=3, cost_usd=1.0))
        host.emit(events.Message("m", '{"n": 1}'))
        return AttemptResult()

    async with web(play) as client:
        front = FrontEnd(client)
        front.messages = [message := {**user("one"), "name": "Ann", "metadata": {"mine": None}}]
        run = await front.run(forwardedProps={"outputSchema": {"type": "object"}})
    assert front.messages[0] == message
    assert front.chat("assistant") == [("assistant", '{"n": 1}')]
    assert run[-1]["result"] == {"n": 1}
    assert run[-1]["usage"] == [{"model": "puppet/m1", "inputTokens": 3}]


async def test_the_model_gets_several_messages_with_their_attachments_and_the_context():
    csv = {"type": "data", "value": "YSxi", "mimeType": "text/csv"}
    parts = [
        {"type": "text", "text": "Look."},
        attachment(f"data:image/png;base64,{PNG}", "url"),
        {"type": "binary", "mimeType": "image/png", "data": PNG},
        {"type": "document", "source": csv, "metadata": {"filename": "a.csv"}},
    ]
    async with web(puppet := Puppet(contract=replace(ABLE, files=True))) as client:
        front = FrontEnd(client)
        refused = user([attachment("https://example.invalid/a.png", "url")])
        front.messages = [{"id": "s", "role": "system", "content": "Be brief."}, refused]
        front.messages.append(user("First."))
        context = [{"description": "The page", "value": "</front_end> /cart"}]
        tools = [{"name": "confetti", "description": ""}]
        run = await front.say(
            parts, context=context, state={"items": 2}, tools=tools, forwardedProps={"theme": 1}
        )
        entry, _ = await client.host.session("acme:t").transcript()
    assert entry.text.endswith("</front_end>\n\nFirst.\n\nLook.")
    assert entry.text.count("</front_end>") == 1
    assert all(each in prompts(puppet)[0] for each in ("Be brief.", "/cart", '{"items":2}'))
    assert [image.data for image in puppet.attempts[0].images] == [PIXEL, PIXEL]
    assert (entry.media[-1].name, entry.media[-1].data) == ("a.csv", b"a,b")
    assert all(
        each in notices(run) for each in ("`confetti`", "`theme`", "`messages[1].content[0]`")
    )


async def test_forwarded_props_pick_an_agent():
    config = {
        "agents": {
            "defaults": {"model": "puppet/m1"},
            "list": [{"id": "main"}, {"id": "poet", "instructions": "Rhyme."}],
        }
    }
    async with web(puppet := Puppet(), host={"config": config}) as client:
        await FrontEnd(client).say("hi", forwardedProps={"agent": "poet", "thinking": "low"})
    assert (puppet.attempts[0].instructions, puppet.attempts[0].thinking) == ("Rhyme.", "low")


BAD_REQUESTS = [
    ({"threadId": ""}, 400, "threadId"),
    ({"threadId": "t" * 2000}, 400, "threadId"),
    ({"runId": None}, 400, "runId"),
    ({"messages": []}, 400, "`messages`"),
    ({"messages": [{"id": "1", "role": "robot"}]}, 400, "messages[0].role"),
    ({"messages": [{"id": "1", "role": "assistant", "content": "Hi"}]}, 400, "`messages`"),
    ({"messages": [user(" ")]}, 400, "messages[0].content"),
    ({"messages": [user("\ud800")]}, 400, "messages[0].content"),
    ({"messages": [user("a" * (5 << 20))]}, 400, "`messages`"),
    ({"messages": [user([attachment("é!")])]}, 400, "messages[0].content[0]"),
    ({"messages": [user([attachment("file:///etc/hosts", "url")])]}, 400, "content[0]"),
    ({"messages": [user([{"type": "hologram"}])]}, 400, "messages[0].content[0]"),
    ({"forwardedProps": []}, 400, "forwardedProps"),
    ({"forwardedProps": {"thinking": "a lot"}}, 400, "thinking"),
    ({"forwardedProps": {"agent": "nobody"}}, 400, "agent"),
    ({"forwardedProps": {"timeout": "soon"}}, 400, "timeout"),
    ({"forwardedProps": {"agent": ""}}, 400, "agent"),
    ({"forwardedProps": {"access": "full"}}, 403, "`access`"),
    ({"forwardedProps": {"workspace": "/"}}, 403, "`workspace`"),
    ({"forwardedProps": {"model": "puppet/other"}}, 403, "model"),
    ({"resume": [{"interruptId": "1", "status": "maybe"}]}, 400, "resume[0].status"),
    ({"resume": [{"interruptId": "1", "status": "resolved", "payload": True}]}, 404, "resume[0]"),
]


async def test_a_bad_request_names_its_field_and_stores_nothing():
    async with idle_host() as host, serving(host) as client:
        headers = {"Content-Type": "application/json", **bearer("acme")}
        for fields, status, name in BAD_REQUESTS:
            body = json.dumps(FrontEnd().body(**{"messages": [user("hi")], **fields}))
            assert name in error_of(await client.post(PATH, content=body, headers=headers), status)
        twice = '{"messages": 5, ' + json.dumps(FrontEnd().body())[1:]
        assert "messages" in error_of(await client.post(PATH, content=twice, headers=headers), 400)
        assert await host.sessions() == []


async def test_any_jumble_of_a_real_history_is_served_or_refused():
    async def play(attempt, host):
        host.emit(events.ReasoningDelta("r", "Hm."))
        await (acting if attempt.prompt.endswith("push") else echo)(attempt, host)

    async with web(play) as client:
        front, dice = FrontEnd(client), random.Random(1)
        for text in ("one", "push", "one", "two"):
            await front.say(text)
        for _ in range(50):
            some = dice.choices([*front.messages, user("one"), user("new")], k=dice.randrange(7))
            response = await front.post(messages=some)
            if response.status_code != 200:
                assert "`messages`" in error_of(response, 400)
            else:
                assert response.text.count('"RUN_FINISHED"') == 1, response.text
        assert (await said(client))[:3] == ["one", "push", "one"]


async def test_a_refused_edit_undoes_nothing():
    async with web() as client:
        front = FrontEnd(client)
        await front.say("one")
        await front.say("two")
        front.messages[2:] = [{**front.messages[2], "content": "edited"}]
        for props in ({"agent": "nobody"}, {"outputSchema": {"type": 5}}, {"timeout": -1}):
            error_of(await front.post(forwardedProps=props), 400)
        assert await said(client) == ["one", "two"]


async def test_a_run_past_the_limit_of_streams_submits_nothing():
    async def try_another(_):
        other = FrontEnd(client, "other")
        error_of(await other.post(messages=[user("hi")]), 503, "overloaded")
        assert [session.key for session in await host.sessions()] == ["acme:t"]

    async with idle_host() as host, serving(host, max_streams=1) as client:
        await FrontEnd(client).say("hi", until="RUN_STARTED", on_start=try_another)


@pytest.mark.parametrize("fault", ["host closes", "store fails", "delete"])
async def test_a_run_that_is_cut_short_has_one_terminal_event(fault, monkeypatch):
    async def broken(*arguments):
        raise StorageError("the disk is gone")

    async def strike(_):
        if fault == "host closes":
            await host.aclose()
        elif fault == "delete":
            await host.session("acme:t").delete()
        else:
            monkeypatch.setattr(type(host._open_store().turns), "find", broken)

    async with idle_host() as host, serving(host) as client:
        run = await FrontEnd(client).say("hi", on_start=strike)
        monkeypatch.undo()
    ends = {"store fails": ["storage"], "delete": ["cancelled", "input"]}
    assert outcome(run) in ends.get(fault, ["aborted"])
