"""An unknown field is accepted on both wires, with a warning that the user gets."""

import pytest

from harness_host import Host, errors, events
from wire.client import Client
from wire.puppet import EVERYTHING
from wire.support import write_json

pytestmark = pytest.mark.anyio


@pytest.fixture
def client(puppet, home):
    settings = puppet.config(EVERYTHING) | {"plugins": {"allow": ["stdio"]}}
    client = Client(write_json(home / "config.json", settings))
    yield client
    client.close()


def notices_of(client, id):
    return [event["message"] for event in client.events(id) if event["type"] == "notice"]


@pytest.mark.slow
def test_a_clients_request_is_warned_of_in_its_result_the_next_turn_and_the_log(client):
    [warning] = client.initialize(aprovals=True)["warnings"]
    assert "unknown field `aprovals` (did you mean `approvals`?)" in warning
    image = {"data": "iVBORw==", "mimeType": "image/png", "nmae": "a.png"}
    first = client.post("turn/run", prompt="answer('fine')", images=[image])
    [inner] = client.response(first)["result"]["warnings"]
    assert "`images[0].nmae` (did you mean `name`?)" in inner
    assert notices_of(client, first) == [warning, inner]
    assert client.events(first)[0]["type"] == "turn_started"

    second = client.post("turn/run", prompt="answer('fine')")
    assert "warnings" not in client.response(second)["result"]
    assert notices_of(client, second) == []
    refusal = client.refusal("session/status", sesion="a")["message"]
    assert "`sesion` (did you mean `session`?)" in refusal
    assert client.process.communicate()[1].decode().count("aprovals") == 1


@pytest.mark.slow
def test_a_clients_reply_is_warned_of_in_its_turn(client):
    client.initialize(tools=[{"name": "lookup"}], approvals=True, questions=True)
    prompt = (
        "ask('approval/request', approval={'tool': 'exec'});"
        "ask('input/request', questions=[{'id': 'day', 'question': 'When?'}]);"
        "answer(ask('tool/call', call={'id': 'c', 'name': 'lookup'})['result']['text'])"
    )
    id = client.post("turn/run", prompt=prompt)
    client.send(id=client.request("approval/request")["id"], result={"approved": True, "by": "A"})
    client.send(id=client.request("input/request")["id"], result={"answers": {"date": "Now"}})
    client.send(id=client.request("tool/call")["id"], result={"content": "x"})
    assert "`content`" in client.response(id)["result"]["text"]
    approval, answer, tool = notices_of(client, id)
    assert "`answers.date` (the questions are day)" in answer
    assert "`by` (the fields here are approved, defer)" in approval
    assert "`content` (did you mean `text`?)" in tool


async def watch(host, prompt):
    async with host.stream(prompt) as turn:
        return [event async for event in turn], turn.result


async def test_each_unknown_field_of_a_harness_is_one_notice(puppet):
    prompt = """
emit('text_delta', itemId='a', text='1')
emit('text_delta', itemId='a', text='2', colour='red')
emit('text_delta', itemId='a', text='3', colour='red')
emit('plan_updated', steps=[{'text': 'a'}, {'text': 'b', 'state': 'completed'}])
emit('tool_started', itemId='t', name='exec', arguments={'free': {'form': 1}})
emit('tool_finished', itemId='t', exit_code=1)
ask('session/bind', binding={'thread': 't', 'date': {}})
end(replaysafe=True)
"""
    async with Host(puppet.config({"hostTool": True})) as host:
        seen, result = await watch(host, prompt)
        later, _ = await watch(host, "answer('fine')")
    notices = [event.message for event in seen if isinstance(event, events.Notice)]
    assert [notice.partition("unknown field ")[2].rpartition(",")[0] for notice in notices] == [
        "`contract.hostTool` (did you mean `hostTools`?)",
        "`event.colour` (the fields here are itemId, text)",
        "`event.steps[1].state` (did you mean `status`?)",
        "`event.exit_code` (did you mean `exitCode`?)",
        "`binding.date` (did you mean `data`?)",
        "`replaysafe` (did you mean `replaySafe`?)",
    ]
    assert "".join(event.text for event in seen if isinstance(event, events.TextDelta)) == "123"
    assert result.status == "completed"
    assert not any(isinstance(event, events.Notice) for event in later)


async def test_a_missing_field_is_reported_with_its_misspelling(puppet):
    async with Host(puppet.config()) as host:
        with pytest.raises(errors.ProtocolError, match=r"item_id` \(did you mean `itemId`"):
            await host.run("emit('message', item_id='a', text='x'); hang(); end()")
