"""On every route, a caller can neither see nor touch another's sessions, and their owner can.

The turns run on real Codex. A route that has no function of its name in `CHECKS` fails.
"""

import itertools
import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import anyio
import pytest

import programs
from durable.support import refund_tool
from harness_host import DEFER, Host
from harness_host.http._routes import ROUTES
from harness_host.testing import ScriptedModel, call, say
from stores.calls import eventually
from web.support import bearer, error_of, frames, serving, session_path

pytestmark = pytest.mark.anyio

SECRET = "zyzzyva"
# As patterns, or without regard to case, most of the others would match the owner's keys.
OWNER, OTHERS = "a:", ("a%", "a_", "a*", "A:", "a:done:", "b:")
CHECKS = {}
_numbers = itertools.count()


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


def script(request):
    return [call("refund", order=7), say("refunded")] if request.prompt == "refund" else say("ok")


@pytest.fixture(scope="module", params=["sqlite", pytest.param("pg", marks=pytest.mark.cluster)])
async def server(request):
    """One host, with one Codex, for all routes. A caller's token is its prefix."""

    def authorize(request):
        return request.headers["authorization"].removeprefix("Bearer ")

    with ExitStack() as stack:
        home = Path(tempfile.mkdtemp(prefix="harness-host-test.", dir="/var/tmp"))
        stack.callback(shutil.rmtree, home, ignore_errors=True)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name in [name for name in os.environ if not name.startswith("PYTEST_")]:
            patch.delenv(name)
        patch.setenv("HOME", str(home))
        patch.setenv("PATH", programs.PATH)
        (workspace := home / "workspace").mkdir()
        model = stack.enter_context(ScriptedModel(default=script))
        config = model.config("codex", programs.codex())
        config["agents"]["defaults"]["models"] = {"local/other": {}}
        if request.param == "pg":
            url = stack.enter_context(request.getfixturevalue("postgres").database())
            config["store"] = {"url": url}
        options = {"tools": [refund_tool(refunds := [])], "approve": DEFER, "workspace": workspace}
        async with (
            Host(config, state_dir=home / "state", **options) as host,
            anyio.create_task_group() as tasks,
            serving(host, authorize=authorize) as client,
        ):
            tasks.start_soon(host.work)
            client.model, client.refunds = model, refunds
            await host.run("Codex starts here, with this fixture's home.")
            yield client
            await host.aclose()


class Names(NamedTuple):
    """A session whose turn has ended, and one whose turn waits for the answer to a request."""

    done: str
    ended: str
    busy: str
    waiting: str
    request: str


class Scene:
    """What one owner has stored, and the ways in which the owner and the others call a route."""

    def __init__(self, server, route):
        self.server, self.route, self.tag = server, route, f"{next(_numbers)}-"
        self.prefix = self.tag + OWNER
        self.others = [self.tag + other for other in OTHERS]
        server.headers.update(bearer(self.prefix))
        server.refunds.clear()

    async def fill(self):
        done, busy = f"{self.prefix}done", f"{self.prefix}busy"
        waiting = await self.server.submit("refund", busy)
        ended = await self.server.run(SECRET, done, idempotencyKey="k")
        request = (await self.server.read(waiting, until="approval_requested"))[-1].data["id"]
        self.real = Names(done, ended, busy, waiting, request)
        self.unknown = Names(f"{done}0", "0" * 16, f"{busy}0", "1" * 16, f"{'1' * 16}-1")

    async def state(self):
        host = self.server.host
        sessions = await host.sessions(prefix=self.prefix)
        turns = await host._store.turns.find([self.real.ended, self.real.waiting])
        return (
            sessions,
            [await host.session(row.key).transcript(archived=True) for row in sessions],
            [(await host.session(row.key).status()).model for row in sessions],
            await host.requests(prefix=self.prefix),
            {id: (turn.state, turn.is_interrupted) for id, turn in turns.items()},
            list(self.server.refunds),
        )

    async def send(self, caller, *, id="", session="", headers=None, **options):
        path = self.route.path.replace("/v1/sessions/{session}", session_path(session))
        headers = bearer(caller) | (headers or {})
        return await self.server.request(
            self.route.verb, path.replace("{id}", id), headers=headers, **options
        )

    async def others_get(self, expected, *builds):
        """Each other caller gets `expected`, which is a status or a body, and changes nothing.

        A build makes a request from some `Names` and the caller's prefix. The response is the same,
        byte for byte, whether or not the names are stored.
        """
        before = await self.state()
        for caller, build in itertools.product(self.others, builds):
            with anyio.fail_after(30):  # A stream that was let through would not end.
                real, unknown = [
                    await self.send(caller, **build(names, caller))
                    for names in (self.real, self.unknown)
                ]
            assert self.wire(real) == self.wire(unknown)
            if isinstance(expected, int):
                error_of(real, expected)
            else:
                assert real.json() == expected
        assert await self.state() == before

    def wire(self, response):
        """An error may repeat an id that the caller has sent."""
        content = response.content
        for field in ("ended", "waiting"):
            real, unknown = (getattr(names, field).encode() for names in (self.real, self.unknown))
            content = (
                content.replace(real, unknown) if real in response.request.content else content
            )
        headers = [(name, value) for name, value in response.headers.items() if name != "date"]
        return response.status_code, headers, content

    async def owner_gets(self, **options):
        response = await self.send(self.prefix, **options)
        assert response.status_code == self.route.status, response.text
        return response if self.route.is_stream else response.json()

    async def result(self, id):
        return await (await self.server.host.turn(id)).wait()

    async def give_others_a_session(self):
        """Returns its key without the prefix. It has no turn, which spares a run of Codex."""
        for other in self.others:
            await self.server.host.session(f"{other}own").set_model("local/other")
        return "own"


def check(function):
    CHECKS[function.__name__.replace("_", "")] = function


def by_id(**options):
    return [
        lambda names, _: {"id": names.ended, **options},
        lambda names, _: {"id": names.waiting, **options},
    ]


def by_key(**options):
    return [
        lambda names, _: {"session": names.done, **options},
        lambda names, _: {"session": names.busy, **options},
        lambda names, _: {"session": "-", "params": {"session": names.done}, **options},
    ]


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.name)
async def test_only_the_owner_can_use_a_route(server, route):
    scene = Scene(server, route)
    await scene.fill()
    await CHECKS[route.name.lower()](scene, scene.real)


def test_each_check_has_its_route():
    assert CHECKS.keys() == {route.name.lower() for route in ROUTES}


@check
async def submit_turn(scene, own):
    def message(key, **fields):
        return {"json": {"session": key, "prompt": SECRET, **fields}}

    await scene.others_get(
        403,
        lambda names, _: message(names.done),
        lambda names, _: message(names.done, idempotencyKey="k"),
        lambda names, _: message(names.busy, ifBusy="steer"),
        lambda names, _: message(names.busy, ifBusy="reject"),
    )
    assert await scene.owner_gets(**message(own.done, idempotencyKey="k")) == {"id": own.ended}
    other = scene.others[-1]
    same_key = await scene.send(other, **message(f"{other}done", idempotencyKey="k"))
    assert same_key.json()["id"] != own.ended
    assert (await scene.result(same_key.json()["id"])).runtime == "codex"


@check
async def get_turn(scene, own):
    await scene.others_get(404, *by_id())
    assert (await scene.owner_gets(id=own.ended))["result"]["runtime"] == "codex"
    assert (await scene.owner_gets(id=own.waiting))["state"] == "waiting"


@check
async def stream_events(scene, own):
    await scene.others_get(404, *by_id(), *by_id(headers={"Last-Event-ID": "999"}))
    await scene.others_get(400, *by_id(headers={"Last-Event-ID": "x"}))
    stream = await scene.owner_gets(id=own.ended)
    assert [frame async for frame in frames(stream)][-1].data["result"]["text"] == "ok"
    assert str(scene.server.host.state_dir) not in stream.text


@check
async def interrupt_turn(scene, own):
    await scene.others_get(404, *by_id())
    assert await scene.owner_gets(id=own.waiting) == {"found": True}
    assert (await scene.result(own.waiting)).status == "interrupted"


@check
async def steer_turn(scene, own):
    await scene.others_get(404, *by_id(json={"text": "also"}), *by_id(json={"text": ""}))
    await scene.others_get(400, *by_id(json={"text": 1}))
    assert await scene.owner_gets(id=own.waiting, json={"text": "also"}) == {"accepted": True}


@check
async def list_requests(scene, own):
    await scene.others_get({"requests": []}, lambda *_: {}, lambda *_: {"params": {"prefix": ""}})
    await scene.others_get(403, lambda names, _: {"params": {"session": names.busy}})
    await scene.others_get(403, lambda *_: {"params": {"prefix": f"{scene.prefix}b"}})
    assert [each["id"] for each in (await scene.owner_gets())["requests"]] == [own.request]


@check
async def answer_request(scene, own):
    def answers(*bodies):
        return [lambda names, _, b=body: {"id": names.request, "json": b} for body in bodies]

    values = [{"approved": True}, {"approved": "always"}, {"answers": {"no": "such"}}]
    await scene.others_get(404, *answers(*values))
    await scene.others_get(400, *answers({}, {"approved": "yes"}))
    assert await scene.owner_gets(id=own.request, json=values[0]) == {"accepted": True}
    assert ((await scene.result(own.waiting)).text, scene.server.refunds) == ("refunded", [7])
    await scene.others_get(404, *answers(*values))
    assert await scene.owner_gets(id=own.request, json=values[0]) == {"accepted": False}


@check
async def list_sessions(scene, own):
    first = await scene.owner_gets(params={"limit": 1})
    queries = [{}, {"prefix": ""}, {"prefix": scene.tag}, {"after": first["next"]}]
    none = {"sessions": [], "next": None}
    await scene.others_get(none, *[lambda *_, q=query: {"params": q} for query in queries])
    await scene.others_get(403, lambda *_: {"params": {"prefix": f"{scene.prefix}b"}})
    second = await scene.owner_gets(params={"limit": 1, "after": first["next"]})
    assert {row["key"] for row in first["sessions"] + second["sessions"]} == {own.done, own.busy}
    assert second["next"] is None


@check
async def get_session(scene, own):
    await scene.others_get(403, *by_key())
    status = await scene.owner_gets(session=own.busy)
    assert (status["busy"], status["turns"]) == (True, 1)


@check
async def delete_session(scene, own):
    await scene.others_get(403, *by_key())
    assert await scene.owner_gets(session=own.done) == {"found": True}
    assert await scene.server.host.session(own.done).transcript(archived=True) == []


@check
async def get_transcript(scene, own):
    await scene.others_get(403, *by_key())
    assert (await scene.owner_gets(session=own.done))["entries"][0]["text"] == SECRET


@check
async def set_model(scene, own):
    await scene.others_get(403, *by_key(json={"model": "local/other"}))
    await scene.owner_gets(session=own.done, json={"model": "local/other"})
    await scene.others_get(403, *by_key(json={"model": None}))
    assert (await scene.server.host.session(own.done).status()).model == "local/other"


@check
async def interrupt_session(scene, own):
    await scene.others_get(403, *by_key())
    assert await scene.owner_gets(session=own.busy) == {"found": True}
    assert (await scene.result(own.waiting)).status == "interrupted"


@check
async def compact_session(scene, own):
    await scene.others_get(403, *by_key())
    id = (await scene.owner_gets(session=own.done))["id"]
    assert (await scene.result(id)).runtime == "codex"
    assert (await scene.server.host.session(own.done).transcript())[-1].role == "compaction"
    error_of(await scene.server.get(f"/v1/turns/{id}", headers=bearer(scene.others[0])), 404)


@check
async def fork_session(scene, own):
    mine = await scene.give_others_a_session()
    await scene.others_get(
        403,
        lambda names, me: {"session": names.done, "json": {"key": f"{me}copy"}},
        lambda names, me: {"session": me + mine, "json": {"key": names.done}},
    )
    await scene.others_get(
        404,
        lambda names, me: {"session": me + mine, "json": {"key": f"{me}2", "at": names.ended}},
        lambda names, me: {"session": me + mine, "json": {"key": f"{me}2", "at": names.waiting}},
    )
    copy = f"{scene.prefix}copy"
    await scene.owner_gets(session=own.done, json={"key": copy, "at": own.ended})
    assert (await scene.server.host.session(copy).transcript())[0].text == SECRET


@check
async def rewind_session(scene, own):
    mine = await scene.give_others_a_session()
    await scene.others_get(403, *by_key(json={"turnId": own.ended}))
    await scene.others_get(
        404,
        lambda names, me: {"session": me + mine, "json": {"turnId": names.ended}},
        lambda names, me: {"session": me + mine, "json": {"turnId": names.waiting}},
    )
    assert await scene.owner_gets(session=own.done, json={"turnId": own.ended}) == {"undone": 1}


@check
async def reset_session(scene, own):
    await scene.others_get(403, *by_key())
    assert await scene.owner_gets(session=own.done) == {"found": True}
    assert await scene.server.host.session(own.done).transcript() == []


@check
async def search(scene, own):
    def query(**fields):
        return {"params": {"words": SECRET, **fields}}

    await scene.others_get({"hits": []}, lambda *_: query(), lambda *_: query(prefix=scene.tag))
    await scene.others_get(
        403,
        lambda names, _: query(session=names.done),
        lambda *_: query(prefix=f"{scene.prefix}b"),
    )
    other = scene.others[-1]
    newer = await scene.server.submit(SECRET, f"{other}s", bearer(other))
    await scene.result(newer)
    assert [hit["turnId"] for hit in (await scene.owner_gets(**query(limit=1)))["hits"]] == [
        own.ended
    ]


@check
async def get_usage(scene, own):
    await scene.others_get({"usage": {}}, lambda *_: {}, lambda *_: {"params": {"prefix": ""}})
    await scene.others_get(403, lambda *_: {"params": {"prefix": f"{scene.prefix}b"}})
    result = await scene.result(own.ended)
    assert (await scene.owner_gets())["usage"] == {result.model: result.usage.to_dict()}


@check
async def prune(scene, own):
    def idle(**fields):
        return {"json": {"olderThan": 0, **fields}}

    await scene.others_get({"deleted": 0}, lambda *_: idle(), lambda *_: idle(prefix=""))
    await scene.others_get(403, lambda *_: idle(prefix=f"{scene.prefix}b"))

    async def is_busy():  # A turn lets go of its session just after its end.
        return (await scene.server.host.session(own.done).status()).busy

    await eventually(is_busy, False)
    assert await scene.owner_gets(**idle()) == {"deleted": 1}
    assert [row.key for row in await scene.server.host.sessions(prefix=scene.tag)] == [own.busy]


@check
async def list_models(scene, own):
    """The list comes from the config, so it is the same for all, whatever their sessions use."""
    listed = await scene.owner_gets()
    await scene.server.host.session(own.done).set_model(f"local/{SECRET}")
    await scene.others_get(listed, lambda *_: {})
    assert "local/other" in [info["model"] for info in listed["models"]]


@check
async def run_agent(scene, own):
    def run(thread, *, text=None, resume=None):
        messages = [{"id": "m", "role": "user", "content": text}] if text else []
        resumed = [{"interruptId": resume, "status": "resolved", "payload": {"approved": True}}]
        body = {"threadId": thread, "runId": "r", "messages": messages}
        return {"json": body | ({"resume": resumed} if resume else {})}

    await scene.others_get(
        404,
        lambda names, _: run("busy", resume=names.request),
        lambda names, _: run(own.busy, resume=names.request),
    )
    before, other = await scene.state(), scene.others[-1]
    for thread in ("done", own.done):  # Either names a new session of the caller's own.
        response = await scene.send(other, **run(thread, text=f"hello {thread}"))
        seen = [frame.data async for frame in frames(response)]
        assert seen[-1]["type"] == "RUN_FINISHED"
        assert len(await scene.server.host.session(other + thread).transcript()) == 2
        assert SECRET not in "".join([response.text, *scene.server.model.requests[-1].texts])
    assert await scene.state() == before
    resumed = await scene.owner_gets(**run("busy", resume=own.request))
    assert "refunded" in resumed.text
    assert scene.server.refunds == [7]
