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
from harness_host.server._remote_messages import REMOTE_METHODS, RemoteSubmitParams, refuse_fields
from harness_protocol import Media
from harness_protocol.errors import CrashedError, HostError, InputError, ProtocolError, StorageError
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
        *("outputSchema", "ifBusy", "idempotencyKey", "timeout", "maxTokens", "maxToolCalls"),
    }
    refuse_fields(allowed)
    for name in (
        *("workspace", "access", "runtime", "env", "network", "writable", "skills", "osSandbox"),
        *("projectInstructions", "channel", "instructions", "tools"),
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
            (None, "puppet/m1", "m1"),
        ]:
            turn = await submit(host, agent=agent, model=model)
            assert (await turn.wait()).model == f"puppet/{ran}"
        for agent, model in [
            ("support", "puppet/local"),
            ("private", "puppet/any"),
            ("private", "puppet/*"),
            (None, "puppet/m2"),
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
        listed = await call(host, "model/list")
        assert [info.model for info in listed.models] == ["puppet/m1", "puppet/shared"]

        # It would outrank the model of whichever agent a later turn names.
        with pytest.raises(ForbiddenError, match=r"every agent; use one of puppet/shared$"):
            await call(host, "session/setModel", session="a:1", model="puppet/m2")
        for model, ran in [("cheap", "shared"), (None, "local")]:
            await call(host, "session/setModel", session="a:1", model=model)
            status = await call(host, "session/status", session="a:1", agent="private")
            assert status.model == f"puppet/{ran}"


@sqlite_only
async def test_a_worker_with_another_default_agent_refuses_a_model_that_is_not_that_agents():
    async with (
        worker(puppet := Puppet(), config=CONFIG, agent="private"),
        client(config=CONFIG) as server,
    ):
        with pytest.raises(InputError, match="use one of puppet/local, puppet/shared"):
            await (await submit(server, model="puppet/m1")).wait()
    assert puppet.attempts == []


RIGHTS = {"os_sandbox": True, "network": True, "writable": True, "env": True, "skills": True}
CAPABLE = msgspec.structs.replace(ABLE, max_tokens=True, max_tool_calls=True, **RIGHTS)


@sqlite_only
@pytest.mark.parametrize("whose", ["server", "worker"])
async def test_no_option_of_a_host_widens_what_an_agents_own_section_sets(home, whose):
    (own := home / "own").mkdir()
    (wide := home / "wide").mkdir()
    mine = {"workspace": str(own), "skills": [], "writable": [], "env": {"A": "own"}}
    mine |= {"access": "workspace-write", "osSandbox": True, "network": False, "maxTokens": 10}
    entries = {"own": mine, "reader": {"access": "read-only"}, "plain": {}}
    config = {"agents": {"defaults": {"model": "puppet/m1", "maxTokens": 5}, "entries": entries}}
    options = {"workspace": wide, "access": "full", "writable": [wide], "network": True}
    options |= {"os_sandbox": False, "env": {"A": "wide", "B": "wide"}, "max_tokens": 99}
    given = {"server": {}, "worker": {}, whose: options}
    async with (
        worker(puppet := Puppet(contract=CAPABLE), config=config, **given["worker"]),
        client(config=config, **given["server"]) as server,
    ):
        for agent in entries:
            await (await submit(server, agent=agent)).wait()
        await (await server.session("local").submit("hi", agent="own")).wait()
    own_turn, reader, plain, local = puppet.attempts
    assert (own_turn.workspace, own_turn.access, own_turn.writable) == (
        (str(own), "workspace-write", ())
    )
    assert (own_turn.os_sandbox, own_turn.network, own_turn.max_tokens) == (True, False, 10)
    assert own_turn.env == {"A": "own", "B": "wide"}
    assert (reader.access, reader.writable) == ("read-only", ())
    for turn in (plain, local):
        assert (turn.workspace, turn.access, turn.max_tokens) == (str(wide), "full", 99)


@sqlite_only
async def test_the_least_access_of_the_server_the_worker_and_the_agent_counts():
    config = {"agents": {"defaults": {"model": "puppet/m1"}, "entries": {"a": {"access": "full"}}}}
    async with (
        worker(puppet := Puppet(), config=config, access="read-only"),
        client(config=config, access="workspace-write") as server,
    ):
        await (await submit(server, agent="a")).wait()
    assert puppet.attempts[0].access == "read-only"


@sqlite_only
async def test_a_caller_can_lower_a_limit_and_cannot_raise_one():
    puppet = Puppet(hold := Hold(), contract=CAPABLE)
    async with worker(puppet, defaults={"maxTokens": 50}, max_tool_calls=5) as host:
        for asked, given in [
            ({}, (50, 5)),
            ({"maxTokens": 51, "maxToolCalls": 6, "timeout": 0}, (50, 5)),
            ({"maxTokens": 49, "maxToolCalls": 0}, (49, 0)),
        ]:
            await (await submit(host, **asked)).wait()
            assert (puppet.attempts[-1].max_tokens, puppet.attempts[-1].max_tool_calls) == given
        running = await submit(host, "hold")
        await hold.reached.wait()
        tighter = await submit(host, ifBusy="steer", maxTokens=1)
        assert await tighter.state() == "queued"
        await running.interrupt()
        assert (await refusal((await submit(host, "hold", timeout=0.01)).wait()))[1].kind == (
            "timeout"
        )
    async with worker(Hold(), defaults={"timeoutSeconds": 0.01}) as host:
        for timeout in (0, 1e9):
            turn = await submit(host, "hold", timeout=timeout)
            assert (await refusal(turn.wait()))[1].kind == "timeout"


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
            return {each.id for each in (await call(host, "request/list", prefix)).requests}

        assert (await open_for("b:"), await open_for("")) == ({*ids[:2]}, {*ids[:2], ids[4]})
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
        assert [turn.id for turn in await remote.recent_turns("a:1", 1)] == [running.id]
        assert {row.key for row in await host.sessions()} == {"a:1", "a:2"}
        for asking in (
            remote.recent_turns("b:1", 1),
            remote.undo_last(first.id, RemoteSubmitParams(session="b:1", prompt="hi")),
            remote.deferred("b:1"),
        ):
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


@pytest.mark.parametrize("failure", [StorageError, CrashedError, ProtocolError])
async def test_only_a_tenant_is_kept_from_what_the_host_says_of_its_store_and_programs(failure):
    async with worker(puppet := Puppet()) as host:
        place = host._store.location
        puppet.play = emitting(
            events.Notice(f"cannot use {place}: no route to hidden"),
            events.Notice("the program wrote a line that is no message: hidden"),
            events.Native("thread/started", {"path": "hidden"}),
            events.Message("m", "an answer about postgresql://example/db"),
            result=failure("it died, and wrote: hidden"),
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
        whole = msgspec.json.encode(await log_of(await Remote(host, "").turn(turn.id)))
        assert whole.count(b"hidden") >= 4


@sqlite_only
async def test_a_broken_store_or_config_is_told_to_the_log_and_not_to_a_tenant(home, caplog):
    config = {"agents": {"entries": {"odd": {"instructions": "${NOT_SET}"}}}}
    async with client(config=config) as host:
        odd = {"session": "a:1", "prompt": "hi", "agent": "odd"}
        _, unset = await refusal(call(host, "turn/submit", **odd))
        assert "NOT_SET" in (await refusal(call(host, "turn/submit", "", **odd)))[1].message
        turn = await submit(host)
        assert (await turn.status()).waits_for == "a worker"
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
