"""The routes of sessions, and keys in paths."""

from contextlib import asynccontextmanager

import pytest
from fastapi import FastAPI

from durable.support import worker
from harness_host.http import app
from puppet import Hold, echo
from web.support import ON_ASYNCIO, Client, by_token, error_of, listening, session_path, web

pytestmark = ON_ASYNCIO

KEYS = ["a/b", "/", "a/transcript", "%2F", "100%", "why?x=1#y", " a b+c ", "ключ/🔑", "-", "\0"]
KEYS += ["../..", "\\", "é" * 1024]
NOT_FOR_A_PATH = [
    ".",
    "..",
    "two\nlines",
]  # Clients resolve the dots, and `Mount` refuses the last.


async def said(http, path, **params):
    response = await http.get(f"{path}/transcript", params=params)
    return [entry["text"] for entry in response.json()["entries"] if entry["role"] == "user"]


@asynccontextmanager
async def placed(place):
    """A client of the app, and the path of the app as its users see it."""
    async with worker(echo) as host:
        asgi, below, config = app(host, authorize=by_token), "", {}
        if "mounted" in place:
            asgi, inner, below = FastAPI(), asgi, "/my%20agents/v1"
            asgi.mount("/my agents/v1", inner)
        if "proxy" in place:
            config["root_path"] = "/api"
        async with listening(asgi, **config) as url, Client(url + below) as http:
            yield http, config.get("root_path", "") + below


@pytest.mark.parametrize("place", ["alone", "mounted", "behind a proxy", "mounted behind a proxy"])
async def test_any_key_works_wherever_the_app_is(place):
    async with placed(place) as (http, mount):
        for key in KEYS:
            assert (await http.get(session_path(key))).json()["session"] == key
        for key in NOT_FOR_A_PATH:
            response = await http.get("/v1/sessions/-", params={"session": key})
            assert response.json()["session"] == key
        accepted = await http.post("/v1/turns", json={"session": "a/%2F?", "prompt": "hi"})
        assert accepted.headers["location"] == f"{mount}/v1/turns/{accepted.json()['id']}"
        await http.read(accepted.json()["id"])
        assert await said(http, session_path("a/%2F?")) == ["hi"]
        assert (await http.get("/openapi.json")).json()["servers"] == [{"url": mount or "/"}]


async def test_a_path_that_a_middleware_has_rewritten_is_the_one_that_counts():
    async with worker(echo) as host:
        inner = app(host, authorize=by_token)

        async def rewriting(scope, receive, send):
            await inner(scope | {"path": "/v1/sessions/new"}, receive, send)

        async with listening(rewriting) as url, Client(url) as http:
            assert (await http.get("/v1/sessions/old")).json()["session"] == "new"


async def test_sessions_come_in_pages(store_url):
    async with web() as http:
        for key in ("a:1", "b", "a:2", "a:3", "a:4"):
            await http.run(session=key)
        pages, query = [], {"prefix": "a:", "limit": 2}
        while not pages or query["after"]:
            page = (await http.get("/v1/sessions", params=query)).json()
            pages.append([row["key"] for row in page["sessions"]])
            query["after"] = page["next"]
        assert pages == [["a:4", "a:3"], ["a:2", "a:1"]]
        assert len((await http.get("/v1/sessions")).json()["sessions"]) == 5


async def test_a_session_is_forked_rewound_compacted_reset_and_deleted():
    async with web() as http:
        path, copy = session_path("s"), session_path("copy")
        first, second = await http.run("one"), await http.run("two")
        forked = await http.post(f"{path}/fork", json={"key": "copy", "at": first})
        assert forked.json() == {"session": "copy"}
        assert await said(http, copy) == ["one"]
        error_of(await http.post(f"{path}/fork", json={"key": "copy"}), 409)

        assert (await http.post(f"{path}/rewind", json={"turnId": second})).json() == {"undone": 1}
        assert await said(http, path) == ["one"]
        assert await said(http, path, archived="true") == ["one", "two"]

        compaction = await http.post(f"{path}/compact")
        assert compaction.status_code == 202
        frames = await http.read(compaction.json()["id"])
        assert "the gist" in [frame.data.get("summary") for frame in frames]

        assert (await http.post(f"{path}/reset")).json() == {"found": True}
        assert await said(http, path) == []
        assert (await http.delete(path)).json() == {"found": True}
        assert (await http.delete(path)).json() == {"found": False}
        assert (await http.post("/v1/prune", json={"olderThan": 3600})).json() == {"deleted": 0}
        assert (await http.post("/v1/prune", json={"olderThan": 0})).json() == {"deleted": 1}


async def test_a_session_is_given_a_model_and_interrupted():
    async with web(hold := Hold(), host={"defaults": {"models": {"puppet/m2": {}}}}) as http:
        models = (await http.get("/v1/models")).json()["models"]
        assert [each["model"] for each in models] == ["puppet/m1", "puppet/m2"]
        assert (await http.put("/v1/sessions/s/model", json={"model": "puppet/m2"})).json() == {}
        turn = await http.submit("hold")
        await hold.reached.wait()
        status = (await http.get("/v1/sessions/s")).json()
        assert (status["model"], status["busy"]) == ("puppet/m2", True)
        assert (await http.post("/v1/sessions/s/interrupt")).json() == {"found": True}
        assert (await http.read(turn))[-1].data["result"]["status"] == "interrupted"


async def test_search_and_usage_take_their_filters_from_the_query():
    async with web() as http:
        await http.run("find null & 100%", session="null")
        await http.run("find null & 100%", session="other")
        query = {"words": "null & 100%", "session": "null", "limit": 1}
        (hit,) = (await http.get("/v1/search", params=query)).json()["hits"]
        assert hit["session"] == "null"
        for since, models in [("0", 1), ("1.5", 1), ("2001-01-01T00:00:00Z", 1), ("9e9", 0)]:
            response = await http.get("/v1/usage", params={"since": since})
            assert len(response.json()["usage"]) == models
