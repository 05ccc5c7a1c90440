"""Server-sent events: resuming, idling, and readers and hosts that go."""

import asyncio
import socket
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
from fastapi import FastAPI
from starlette.middleware.gzip import GZipMiddleware
from uvicorn.protocols.http.h11_impl import H11Protocol

from durable.support import client, worker
from harness_host.http import app
from harness_protocol import events
from harness_protocol.errors import StorageError
from processes import wait_until
from puppet import Hold, echo
from web.support import (
    ON_ASYNCIO,
    Client,
    bearer,
    by_token,
    error_of,
    frames,
    listening,
    serving,
    web,
)

pytestmark = ON_ASYNCIO


def stream_of(http, turn, **options):
    return http.stream("GET", f"/v1/turns/{turn}/events", **options)


async def test_a_stream_has_the_log_with_each_seq_as_its_id_and_resumes_anywhere(store_url):
    async with web() as http:
        whole = await http.read(turn := await http.run("line\nbreaks\r\n\ndata: x\u2028"))
        log = [(seq, event.to_dict()) async for seq, event in (await http.host.turn(turn)).events()]
        assert whole == [(seq, event, None) for seq, event in log]
        assert whole[-1].data["type"] == "turn_ended"
        for n, (seq, *_) in enumerate(whole[:-1], 1):
            assert await http.read(turn, params={"after": seq}) == whole[n:]
            header = {"Last-Event-ID": str(seq)}
            assert await http.read(turn, headers=header, params={"after": 1}) == whole[n:]
        assert await http.read(turn, headers={"Last-Event-ID": ""}) == whole
        for past in (whole[-1].id, 2**53 - 1):
            header = {"Last-Event-ID": str(past)}
            response = await http.get(f"/v1/turns/{turn}/events", headers=header)
            assert (response.status_code, response.content) == (204, b"")


async def test_an_idle_stream_gets_keep_alives_and_tells_proxies_not_to_buffer():
    async with client() as host, serving(host, keep_alive_seconds=0.01) as http:
        turn = await http.submit()
        async with stream_of(http, turn) as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            assert response.headers["x-accel-buffering"] == "no"
            assert {"no-cache", "no-transform"} <= {*response.headers["cache-control"].split(", ")}
            lines = response.aiter_lines()
            assert [await anext(lines) for _ in range(8)] == [": keep-alive", ""] * 4


async def test_a_reader_that_goes_leaves_the_turn_running_and_nothing_behind():
    def tasks():
        names = (task.get_coro().__qualname__ + task.get_name() for task in asyncio.all_tasks())
        return [name for name in names if "_Reader" in name or "run_asgi" in name]

    async with web(hold := Hold(), max_streams=3) as http:
        turn = await http.submit("hold")
        async with stream_of(http, turn):
            assert any("_Reader" in name for name in tasks())
        for _ in range(10):
            await wait_until(lambda: not http.app.open_streams)
            await http.read(turn, until="turn_started")
        await wait_until(lambda: not http.app.open_streams and not tasks())
        hold.release.set()
        assert (await http.read(turn))[-1].data["result"]["status"] == "completed"


async def test_streams_past_a_limit_are_refused_and_other_routes_are_not():
    limits = {"max_streams": 3, "max_streams_per_prefix": 2}
    async with client() as host, serving(host, **limits) as http, AsyncExitStack() as held:
        path = f"/v1/turns/{(turn := await http.submit(session='acme:1'))}"
        for _ in range(5):
            error_of(await http.get("/v1/turns/unknown/events"), 404)
        for _ in range(2):
            await held.enter_async_context(stream_of(http, turn, headers=bearer("acme")))
        refused = await http.get(f"{path}/events", headers=bearer("acme"))
        assert "limit of 2" in error_of(refused, 429, "rate_limit")
        async with stream_of(http, turn) as third:
            assert third.status_code == 200
            refused = await http.get(f"{path}/events")
            assert "limit of 3" in error_of(refused, 503, "overloaded")
            assert refused.headers["retry-after"] == "1"
            assert (await http.get(path)).status_code == 200
        await wait_until(lambda: http.app.open_streams == 2)
        async with stream_of(http, turn) as again:
            assert again.status_code == 200


async def flooding(attempt, host):
    for n in range(24):
        host.emit(events.ToolStarted(f"t{n}", "read", {"text": "x" * 1_000_000}))
        host.emit(events.ToolFinished(f"t{n}"))
        await anyio.lowlevel.checkpoint()
    await echo(attempt, host)


@asynccontextmanager
async def deaf_reader(http, turn):
    with socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        deaf.connect((http.base_url.host, http.base_url.port))
        head = f"GET /v1/turns/{turn}/events HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer root"
        deaf.sendall(f"{head}\r\n\r\n".encode())
        await wait_until(lambda: http.app.open_streams)
        yield


async def test_a_reader_that_never_reads_holds_up_nobody_and_is_sent_little(monkeypatch):
    paused = []
    pause = H11Protocol.pause_writing
    monkeypatch.setattr(H11Protocol, "pause_writing", lambda it: (paused.append(it), pause(it)))
    async with web(flooding) as http, deaf_reader(http, turn := await http.submit()):
        deaf = (await wait_until(lambda: paused))[0]
        whole = await http.read(turn)
        assert whole[-1].data["result"]["status"] == "completed"
        assert sum(len(str(frame.data)) for frame in whole) > 24_000_000
        assert 0 < deaf.transport.get_write_buffer_size() < 200_000


async def test_a_stream_passes_live_through_the_usual_middleware_of_an_outer_app():
    outer = FastAPI()
    outer.add_middleware(GZipMiddleware, minimum_size=1)
    outer.middleware("http")(lambda request, call_next: call_next(request))
    async with worker(hold := Hold()) as host:
        outer.mount("/agent", inner := app(host, authorize=by_token))
        async with listening(outer) as url, Client(f"{url}/agent") as http:
            (first,) = await http.read(turn := await http.submit("hold"), until="turn_started")
            await wait_until(lambda: not inner.open_streams)
            hold.release.set()
            rest = await http.read(turn, params={"after": first.id})
    assert rest[-1].data["result"]["text"] == "re: hold"


async def test_a_host_that_closes_in_mid_stream_is_not_taken_for_the_end(store_url, caplog):
    async with client() as host, serving(host) as http:
        async with stream_of(http, turn := await http.submit()) as response:
            await host.aclose()
            (last,) = [frame async for frame in frames(response)]
        assert (last.id, last.event, last.data["type"]) == (None, "error", "error")
        assert (last.data["error"]["kind"], last.data["error"]["retryable"]) == ("aborted", True)
        error_of(await http.get(f"/v1/turns/{turn}/events"), 503, "aborted")
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


async def test_a_store_that_fails_in_mid_stream_is_not_taken_for_the_end(monkeypatch):
    async def fail(*_):
        raise StorageError("/srv/private/sessions.db: disk I/O error")

    async with web(hold := Hold()) as http:
        http.headers.update(bearer("acme"))
        async with stream_of(http, turn := await http.submit("hold", "acme:1")) as response:
            first = await anext(reading := frames(response))
            with monkeypatch.context() as patch:
                patch.setattr(type(http.host._store.turns), "log", fail)
                hold.release.set()
                (last,) = [frame async for frame in reading]
        assert (last.id, last.event, last.data["error"]["kind"]) == (None, "error", "storage")
        assert "private" not in str(last)
        rest = await http.read(turn, headers={"Last-Event-ID": str(first.id)})
        assert rest[-1].data["result"]["text"] == "re: hold"
