"""What `Remote` lets a caller set and see. `test_tenants` has its confinement, route by route."""

import sqlite3
from contextlib import closing

import anyio
import msgspec
import pytest

from durable.support import PIN, PUSH, client, log_of, until, worker
from each_store import ON_EACH_STORE, reused_database, sqlite_only, store_url  # noqa: F401
from harness_host import DEFER, events
from harness_host._errors import ConflictError, ForbiddenError, NotFoundError
from harness_host.server import METHODS
from harness_host.server._remote import Remote
from harness_host.server._remote_messages import REMOTE_METHODS, refuse_fields
from harness_protocol import Media
from harness_protocol.errors import CrashedError, HostError, InputError, StorageError
from harness_protocol.stdio.messages import Empty, Method
from puppet import ABLE, Hold, Puppet, echo, emitting

pytestmark = [*ON_EACH_STORE, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

AGENTS = {
    "defaults": {"model": "puppet/m1", "models": {"puppet/shared": {"alias": "cheap"}}},
    "entries": {
        "support": {"model": {"primary": "puppet/m2", "fallbacks": ["puppet/m3"]}},
        "private": {"model": "puppet/local", "models": {"puppet/*": {}}},
    },
}
CONFIG = {"agents": AGENTS}


async def call(host, method, prefix="a:", /, **fields):
    params = msgspec.convert(fields, REMOTE_METHODS[method].params, builtin_types=[bytes])
    return await Remote(host, prefix).query(method, params)


async def submit(host, prompt="hi", method="turn/submit", **fields):
    fields |= {"prompt": prompt} if method == "turn/submit" else {}
    submitted = await call(host, method, **{"session": "a:1", **fields})
    return await Remote(host, "a:").turn(submitted.turn_id)


async def refusal(awaitable):
    with pytest.raises(HostError) as raised:
        await awaitable
    return type(raised.value), raised.value.info


@sqlite_only
async def test_a_method_that_nobody_has_confined_is_refused(monkeypatch):
    closed = METHODS.keys() - REMOTE_METHODS.keys()
    assert {"turn/run", "worker/run", "host/drain", "harness/list", "model/select"} <= closed
    monkeypatch.setitem(REMOTE_METHODS, "harness/list", Method("client", Empty))
    async with client() as host:
        for method in (*closed, "no/such"):
            with pytest.raises(ForbiddenError, match=method):
                await Remote(host, "").query(method, Empty())
        wide = METHODS["turn/submit"].params(session="a:1", prompt="hi", access="full")
        with pytest.raises(TypeError, match="RemoteSubmitParams"):
            await Remote(host, "").query("turn/submit", wide)
        for prefix in (True, False, None, ("a:", "b:")):
            with pytest.raises(TypeError, match="must be a string"):
                Remote(host, prefix)


@sqlite_only
async def test_a_turn_has_only_these_fields_and_each_other_option_is_refused_by_name():
    allowed = REMOTE_METHODS["turn/submit"].params.__struct_encode_fields__
    assert set(allowed) == {
        *("session", "prompt", "agent", "model", "thinking", "images", "files"),
        *("outputSchema", "ifBusy", "idempotencyKey"),
    }
    refuse_fields(allowed)
    for name in (
        *("workspace", "access", "runtime", "env", "network", "writable", "skills", "osSandbox"),
        *("projectInstructions", "channel", "instructions", "timeout", "maxTokens", "maxToolCalls"),
        "tools",
    ):
        with pytest.raises(ForbiddenError, match=f"cannot set `{name}`"):
            refuse_fields([*allowed, name])


@sqlite_only
async def test_a_model_must_be_one_that_the_config_names_for_the_agent():
    async with worker(echo, config=CONFIG) as host:
        for agent, model, ran in [
            ("support", None, "m2"),
            ("Support", "Puppet/M3", "m3"),
            ("private", "cheap", "shared"),
            (None, "puppet/shared", "shared"),
        ]:
            turn = await submit(host, agent=agent, model=model)
            assert (await turn.wait()).model == f"puppet/{ran}"
        for agent, model in [
            ("support", "puppet/local"),
            ("private", "puppet/any"),
            ("private", "puppet/*"),
            (None, "puppet/m1"),  # A worker may have another default agent.
            ("support", "openai/gpt-5.5"),
            ("support", ""),
            ("support", "/\0"),
        ]:
            for method in ("turn/submit", "session/compact", "session/status"):
                with pytest.raises(ForbiddenError, match="`model` must be"):
                    await submit(host, method=method, agent=agent, model=model)
        for agent in ("nobody", "", " "):
            with pytest.raises(InputError, match=r"`agent` is .* choose from private, support"):
                await submit(host, agent=agent)
        listed = await call(host, "model/list", agent="support")
        assert [(info.model, info.runtime) for info in listed.models] == [
            (f"puppet/{name}", "puppet") for name in ("m2", "m3", "shared")
        ]

        # It would outrank the model of whichever agent a later turn names.
        with pytest.raises(ForbiddenError, match="every agent; use one of puppet/shared,"):
            await call(host, "session/setModel", session="a:1", model="puppet/m2")
        for model, ran in [("cheap", "shared"), (None, "local")]:
            await call(host, "session/setModel", session="a:1", model=model)
            status = await call(host, "session/status", session="a:1", agent="private")
            assert status.model == f"puppet/{ran}"


@sqlite_only
async def test_what_a_turn_leaves_out_is_the_servers_then_the_workers_then_the_agents(home):
    folders = {name: home / name for name in ("server", "worker", "agent")}
    for folder in folders.values():
        folder.mkdir()
    agent = {"workspace": str(folders["agent"]), "instructions": "agent", "access": "full"}
    config = {"agents": {"defaults": {"model": "puppet/m1"}, "entries": {"support": agent}}}
    own = {"workspace": folders["worker"], "access": "workspace-write"}
    async with (
        worker(puppet := Puppet(), config=config, **own),
        client(config=config, workspace=folders["server"]) as server,
    ):
        await (await submit(server, agent="support")).wait()
    (attempt,) = puppet.attempts
    assert attempt.workspace == str(folders["server"])
    assert (attempt.access, attempt.instructions) == ("workspace-write", "agent")


@sqlite_only
async def test_attachments_and_schemas_reach_no_file_of_the_server(home):
    (secret := home / "secret.json").write_text('{"type": "string"}')
    folders = []

    async def play(attempt, host):
        folders.append(sorted(path.name for path in home.joinpath(attempt.readable[-1]).iterdir()))

    contract = msgspec.structs.replace(ABLE, files=True)
    async with worker(Puppet(play, contract=contract)) as host:
        for field in ("images", "files"):
            with pytest.raises(msgspec.ValidationError, match=field):
                await submit(host, **{field: [str(secret)]})
        for ref in (secret.as_uri(), str(secret), "secret.json"):
            with pytest.raises(InputError, match="output must be"):
                await submit(host, outputSchema={"$ref": ref})
        files = [Media(b"new", "text/plain", name) for name in (str(secret), "../../x", "..")]
        await (await submit(host, files=files)).wait()
    ((first, *others),) = folders
    assert first.endswith("_secret.json")
    assert others == ["2-.._.._x", "3-.."]
    assert secret.read_text() == '{"type": "string"}'


async def test_another_callers_request_is_unknown_in_every_state_and_for_every_value():
    async def play(attempt, host):
        await (host.ask([PIN]) if attempt.prompt == "ask" else host.approve(PUSH))

    async def asked(turn, kind=events.ApprovalRequested):
        return (await until(turn, kind)).id

    async with worker(play, approve=DEFER, ask=DEFER) as host, host.stream("once") as one_off:
        turns = [await host.session(f"b:{n}").submit(p) for n, p in enumerate(["ask", *"abc"])]
        ids = [await asked(turns[0], events.InputRequested), *[await asked(t) for t in turns[1:]]]
        assert await host.answer(ids[2], True)
        await turns[3].interrupt()
        ids.append(await asked(one_off))
        values = [{"approved": v} for v in (True, False, "always")]
        values += [{"answers": v} for v in ("1", {"pin": "1"}, {"no": []}, "x" * (2 << 20))]
        unknown = await refusal(call(host, "request/answer", id="0-1", approved=True))
        assert unknown[0] is NotFoundError
        for id in ids:
            for value in values:
                assert await refusal(call(host, "request/answer", id=id, **value)) == unknown
        assert (await call(host, "request/list")).requests == []
        unknown = await refusal(Remote(host, "a:").turn("0"))
        for turn in (*turns, one_off):
            assert await refusal(Remote(host, "a:").turn(turn.id)) == unknown

        async def open_for(prefix):
            return [each.id for each in (await call(host, "request/list", prefix)).requests]

        assert (await open_for("b:"), await open_for("")) == (ids[:2], [*ids[:2], ids[4]])
        answers = [
            await call(host, "request/answer", "b:", id=id, approved=True) for id in ids[1:4]
        ]
        assert [answer.accepted for answer in answers] == [True, False, False]
        assert (await call(host, "request/answer", "", id=ids[4], approved=False)).accepted


async def test_errors_say_by_their_class_what_is_unknown_forbidden_or_in_conflict():
    async with worker(hold := Hold()) as host:
        await (first := await submit(host, idempotencyKey="k")).wait()
        await (other := await submit(host, session="a:2")).wait()
        await call(host, "session/rewind", session="a:2", turnId=other.id)
        running = await submit(host, "hold")
        await hold.reached.wait()
        for expected, method, fields in [
            (NotFoundError, "session/fork", {"session": "a:none", "key": "a:3"}),
            (NotFoundError, "session/fork", {"key": "a:3", "at": other.id}),
            (NotFoundError, "session/rewind", {"turnId": other.id}),
            (ForbiddenError, "session/fork", {"key": "b:3"}),
            (ConflictError, "session/fork", {"key": "a:2"}),
            (ConflictError, "session/fork", {"key": "a:3", "at": running.id}),
            (ConflictError, "session/rewind", {"session": "a:2", "turnId": other.id}),
            (ConflictError, "turn/submit", {"prompt": "other", "idempotencyKey": "k"}),
            (ConflictError, "session/compact", {"session": "a:none"}),
        ]:
            with pytest.raises(expected) as raised:
                await call(host, method, **{"session": "a:1", **fields})
            assert raised.value.kind == "input"
        remote = Remote(host, "a:")
        assert [await remote.turn_with_key("a:1", key) for key in "kx"] == [first.id, None]
        assert {row.key for row in await host.sessions()} == {"a:1", "a:2"}
        for asking in (Remote(host, "b:").turn_with_key("a:1", "k"), remote.deferred("b:1")):
            assert (await refusal(asking))[0] is ForbiddenError


async def test_a_compaction_is_a_turn_of_a_worker_with_its_agent_key_and_limit():
    class Compacting(Puppet):
        async def compact(self, attempt, host):
            self.attempts.append(attempt)
            return await super().compact(attempt, host)

    contract = msgspec.structs.replace(ABLE, credentials=True)
    puppet = Compacting(hold := Hold(), contract=contract)
    own = {"concurrency": 1, "credentials": lambda turn: f"key of {turn.session}"}
    async with worker(puppet, config=CONFIG, **own), client(config=CONFIG) as server:
        await (await submit(server, agent="support")).wait()
        await submit(server, "hold", session="a:2")
        await hold.reached.wait()
        compaction = await submit(server, method="session/compact", agent="support")
        assert (await compaction.status()).waits_for == "a free worker"
        assert not await compaction.steer("a message that no model would read")
        hold.release.set()
        assert (await compaction.wait()).model == "puppet/m2"
        assert events.Compaction("finished", "the gist") in await log_of(compaction)
        assert puppet.attempts[-1].route.api_key == "key of a:1"
        await (await submit(server, "more", agent="support")).wait()
        roles = [entry.role for entry in await server.session("a:1").transcript()]
        assert roles == ["user", "assistant", "compaction", "user", "assistant"]


@pytest.mark.parametrize("failure", [StorageError, CrashedError])
async def test_a_turns_messages_lose_the_stores_place_and_a_programs_stderr(failure):
    async with worker(puppet := Puppet()) as host:
        place = host._store.location
        puppet.play = emitting(
            events.Notice(f"cannot use {place}: no route to hidden"),
            events.Native("thread/started", {"path": "hidden"}),
            events.Message("m", "an answer about postgresql://example/db"),
            result=failure("it died; its stderr ends:\nhidden"),
        )
        turn = await submit(host)
        seen = [
            await log_of(turn),
            (await refusal(turn.wait()))[1],
            *[await call(host, f"turn/{name}", turnId=turn.id) for name in ("status", "wait")],
            await call(host, "session/transcript", session="a:1"),
        ]
        for each in map(msgspec.json.encode, seen):
            assert b"operator" in each
            assert place.encode() not in each
            assert b"hidden" not in each
        assert seen[-1].entries[-1].text == "an answer about postgresql://example/db"
        whole = msgspec.json.encode(await log_of(await host.turn(turn.id)))
        assert whole.count(b"hidden") >= 3


@sqlite_only
async def test_a_broken_store_or_config_is_told_to_the_log_and_not_to_the_caller(home, caplog):
    config = {"agents": {"entries": {"odd": {"instructions": "${NOT_SET}"}}}}
    async with client(config=config) as host:
        _, unset = await refusal(submit(host, agent="odd"))
        turn = await submit(host)
        with closing(sqlite3.connect(home / "state" / "sessions.db")) as db:
            db.executescript("ALTER TABLE states RENAME TO gone")
        uses = [submit(host), call(host, "request/list"), Remote(host, "a:").turn(turn.id)]
        uses += [log_of(turn), turn.status(), turn.wait(), turn.interrupt(), turn.steer("x")]
        with anyio.fail_after(60):
            errors = {await refusal(use) for use in uses}
    ((kind, info),) = errors
    assert (kind, unset.kind) == (StorageError, "config")
    for hidden in (str(home), "NOT_SET"):
        assert hidden in caplog.text
        assert hidden not in info.message + unset.message
