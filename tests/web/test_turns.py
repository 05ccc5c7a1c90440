"""The routes of turns and requests."""

import base64

import pytest

from codex.support import PIXEL
from durable.support import PIN, client, refund_tool, refunding
from harness_host import DEFER
from harness_protocol import events
from puppet import Hold
from web.support import ON_ASYNCIO, error_of, serving, web

pytestmark = ON_ASYNCIO


async def test_a_submitted_turn_runs_and_has_a_result(store_url):
    async with web() as http:
        accepted = await http.post("/v1/turns", json={"session": "s", "prompt": "héllo\n\0"})
        assert accepted.status_code == 202
        assert list(accepted.json()) == ["id"]
        await http.read(id := accepted.json()["id"])
        response = await http.get(accepted.headers["location"])
        status = response.json()
        assert (status["id"], status["session"], status["state"]) == (id, "s", "ended")
        assert status["result"]["text"] == "re: héllo\n\0"
        assert response.headers["cache-control"] == "no-store"


async def test_a_turn_with_no_worker_says_what_it_waits_for():
    async with client() as host, serving(host) as http:
        status = (await http.get(f"/v1/turns/{await http.submit()}")).json()
    assert (status["state"], status["result"]) == ("queued", None)
    assert "a worker" in status["waitsFor"]


async def test_an_image_arrives_as_its_bytes():
    seen = []

    async def look(attempt, host):
        seen.extend(image.data for image in attempt.images)

    async with web(look) as http:
        await http.run(images=[{"data": base64.b64encode(PIXEL).decode(), "mimeType": "image/png"}])
    assert seen == [PIXEL]


async def test_an_idempotency_key_gives_the_same_turn_as_header_or_field(store_url):
    header = {"Idempotency-Key": "clé-1".encode()}
    async with web() as http:
        first = await http.run(headers=header)
        assert await http.submit(headers=header) == first
        assert await http.submit(idempotencyKey="clé-1") == first
        assert await http.submit(session="other", headers=header) != first
        assert await http.submit() != first
        body = {"session": "s", "prompt": "something else"}
        assert "key" in error_of(await http.post("/v1/turns", json=body, headers=header), 409)
        both = await http.post("/v1/turns", json=body | {"idempotencyKey": "2"}, headers=header)
        assert "`Idempotency-Key`" in error_of(both, 400)


async def test_a_running_turn_is_steered_refuses_another_and_is_interrupted():
    async with web(hold := Hold()) as http:
        path = f"/v1/turns/{await http.submit('hold')}"
        await hold.reached.wait()
        assert (await http.post(f"{path}/steer", json={"text": "also"})).json() == {
            "accepted": True
        }
        busy = {"session": "s", "prompt": "me too", "ifBusy": "reject"}
        error_of(await http.post("/v1/turns", json=busy), 409, "busy")
        assert (await http.post(f"{path}/interrupt")).json() == {"found": True}
        assert (await http.get(path)).json()["result"]["status"] == "interrupted"
        assert (await http.post(f"{path}/interrupt", json={})).json() == {"found": False}
        assert (await http.post(f"{path}/steer", json={"text": "x"})).json() == {"accepted": False}


@pytest.mark.parametrize("approved", [True, False])
async def test_an_approval_is_listed_and_answered_once(approved):
    options = {"tools": [refund_tool(ran := [])], "approve": DEFER}
    async with web(refunding, host=options) as http:
        turn = await http.submit("refund 7")
        await http.read(turn, until="approval_requested")
        (request,) = (await http.get("/v1/requests")).json()["requests"]
        assert (request["type"], request["turnId"]) == ("approval", turn)
        assert (await http.get("/v1/requests?session=other")).json() == {"requests": []}
        path = f"/v1/requests/{request['id']}"
        for unfit in ({}, {"approved": True, "answers": "yes"}, {"approved": "yes"}):
            assert "approved" in error_of(await http.post(path, json=unfit), 400)
        error_of(await http.post(path, json={"answers": "yes"}), 400)
        assert (await http.post(path, json={"approved": approved})).json() == {"accepted": True}
        assert (await http.post(path, json={"approved": True})).json() == {"accepted": False}
        await http.read(turn)
    assert ran == [7] * approved


async def test_a_question_is_answered():
    async def asking(attempt, host):
        host.emit(events.Message("m", f"{len((await host.ask([PIN]))['pin'][0])} digits"))

    async with web(asking, host={"ask": DEFER}) as http:
        asked = (await http.read(turn := await http.submit(), until="input_requested"))[-1]
        await http.post(f"/v1/requests/{asked.data['id']}", json={"answers": {"pin": "12345"}})
        assert (await http.read(turn))[-1].data["result"]["text"] == "5 digits"
