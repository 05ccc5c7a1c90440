"""The app on a real uvicorn in the test's own event loop, and a client for it."""

import json
import socket
from contextlib import asynccontextmanager, nullcontext
from typing import Any, NamedTuple
from urllib.parse import quote

import anyio
import httpx2
import pytest
import uvicorn

from durable.support import worker
from harness_host import http
from puppet import echo

# uvicorn runs only on asyncio.
ON_ASYNCIO = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]
PREFIXES = {"root": "", "acme": "acme:", "zeta": "zeta:"}


def by_token(request):
    """An `authorize` for which the bearer token is a name in `PREFIXES`."""
    return PREFIXES.get(request.headers.get("authorization", "").removeprefix("Bearer "))


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def session_path(key):
    return f"/v1/sessions/{quote(key, safe='')}"


class Frame(NamedTuple):
    """A server-sent event, with its data decoded."""

    id: int | None
    data: Any
    event: str | None = None


async def frames(response):
    """The events of a streamed response, as they come."""
    rest = b""
    async for chunk in response.aiter_bytes():
        *blocks, rest = (rest + chunk).split(b"\n\n")
        for block in blocks:
            fields = dict(line.split(": ", 1) for line in block.decode().split("\n"))
            if "data" in fields:
                id = int(fields["id"]) if "id" in fields else None
                yield Frame(id, json.loads(fields["data"]), fields.get("event"))


def error_of(response, status, kind="input"):
    """Check the shape of an error, and return its message."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json"
    error = response.json()["error"]
    assert set(error) == {"kind", "message", "retryable", "retryAfterSeconds"}
    assert error["kind"] == kind, error
    return error["message"]


class Client(httpx2.AsyncClient):
    """Calls as `root` unless a request has other headers. `serving` sets `host` and `app`."""

    def __init__(self, url, token="root"):
        headers = bearer(token) if token else {}
        super().__init__(base_url=url, headers=headers, timeout=60, verify=False)

    async def submit(self, prompt="hi", session="s", headers=None, **fields):
        body = {"session": session, "prompt": prompt, **fields}
        response = await self.post("/v1/turns", json=body, headers=headers)
        assert response.status_code == 202, response.text
        return response.json()["id"]

    async def read(self, turn, until=None, **options):
        """The frames of a turn's stream, to its end or to the first event of the type `until`."""
        seen = []
        async with self.stream("GET", f"/v1/turns/{turn}/events", **options) as response:
            assert response.status_code == 200, await response.aread()
            async for frame in frames(response):
                seen.append(frame)
                if frame.data["type"] == until:
                    break
        return seen

    async def run(self, prompt="hi", session="s", **fields):
        """Submit a turn, wait for its end, and return its id."""
        await self.read(turn := await self.submit(prompt, session, **fields))
        return turn


class _Server(uvicorn.Server):
    def capture_signals(self):
        return nullcontext()

    async def main_loop(self):
        await self.stop.wait()

    async def shutdown(self, sockets=None):
        """uvicorn's own sleeps for 0.1 s, which adds up."""
        for server in self.servers:
            server.close()
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        with anyio.fail_after(20):
            while self.server_state.tasks:
                await anyio.sleep(0.002)
        await self.lifespan.shutdown()


@asynccontextmanager
async def listening(asgi, **config):
    """Serve any ASGI app on loopback, and give its URL."""
    server = _Server(uvicorn.Config(asgi, log_config=None, lifespan="on", ws="none", **config))
    server.stop = anyio.Event()
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(server.serve, [listener])
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                server.stop.set()


@asynccontextmanager
async def serving(host, *, authorize=by_token, **options):
    """A `Client` of the app of an open host. `options` are those of `app`."""
    app = http.app(host, authorize=authorize, **options)
    async with listening(app) as url, Client(url) as client:
        client.host, client.app = host, app
        yield client


@asynccontextmanager
async def web(play=echo, *, host=None, **options):
    """`serving` for a host that works, on a puppet. `host` has options for `worker`."""
    async with worker(play, **host or {}) as working, serving(working, **options) as client:
        yield client
