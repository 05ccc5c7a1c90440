"""The app under other servers than uvicorn, which may also run on trio."""

import anyio
import httpx2
import pytest

from durable.support import worker
from harness_host.http import app
from puppet import Hold, echo
from web.support import by_token, frames

pytestmark = pytest.mark.anyio


async def test_a_turn_is_submitted_and_streamed():
    async with worker(echo) as host:
        transport = httpx2.ASGITransport(app(host, authorize=lambda request: ""))
        async with httpx2.AsyncClient(transport=transport, base_url="http://app") as http:
            prompt = "a body that is decoded in a thread " * 3000
            accepted = await http.post("/v1/turns", json={"session": "a/b", "prompt": prompt})
            stream = await http.get(f"{accepted.headers['location']}/events")
            *_, last = [frame async for frame in frames(stream)]
            assert last.data["result"]["text"] == f"re: {prompt}"
            assert (await http.get("/v1/sessions/a%2Fb")).json()["turns"] == 1


def scope_of(turn):
    headers = [(b"authorization", b"Bearer root")]
    path = f"/v1/turns/{turn}/events"
    return {"type": "http", "method": "GET", "path": path, "query_string": b"", "headers": headers}


@pytest.mark.parametrize("fault", ["stuck", "raises"])
@pytest.mark.parametrize("at", [b"turn_started", b"keep-alive"])
async def test_a_stream_that_cannot_be_sent_gives_its_slot_back(fault, at):
    """ASGI lets a server raise from `send` instead of reporting a disconnect."""
    sent = []

    async def send(message):
        sent.append(message.get("body", b""))
        if len(sent) > 2 and at in sent[-1]:
            if fault == "raises":
                raise ConnectionResetError
            await anyio.sleep_forever()

    async with worker(Hold()) as host:
        asgi = app(host, authorize=by_token, send_seconds=0.05, keep_alive_seconds=0.02)
        turn = await host.session("s").submit("hold")
        with anyio.fail_after(30):
            await asgi(scope_of(turn.id), anyio.sleep_forever, send)
        assert any(at in each for each in sent[2:])
        assert asgi.open_streams == 0
        assert await turn.state() != "ended"
