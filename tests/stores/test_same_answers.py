"""Both stores are given the same calls, and must give the same answers."""

import random
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from difflib import unified_diff
from pprint import pformat

import msgspec
import pytest

from each_store import postgres_only
from harness_host import errors, events
from harness_host.store import Omission, StoredBinding
from harness_host.store._postgres import _search
from harness_host.store._sqlite._store import SqliteStore
from harness_host.store._turn_records import (
    Changes,
    DuplicateTurnError,
    Ending,
    NewTurn,
    UndoneError,
)
from harness_protocol import Binding, Entry, Media, TokenUsage, ToolCall, TurnResult
from stores.calls import CHOICE, asking, begin, end, said, whole_log

pytestmark = [
    pytest.mark.anyio,
    postgres_only,
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
]

WORDS = [
    *"c c++ c# the The order order-42 42 café cafe\u0301 ZÜRICH don't Łódź שָׁלוֹם Привет".split(),  # noqa: SIM905
    *[
        "订单",
        "单订",
        "我想查询订单状态",
        "🚚",
        "%",
        "_",
        "\\",
        '"',
        "{a,b}",
        "a\0b",
        "NULL",
        "x" * 3000,
    ],
]
KEYS = ["a", "a\0", "b"]


@pytest.fixture
async def stores(store, home):
    async with aclosing(SqliteStore(home / "sqlite")) as sqlite:
        yield sqlite, store


async def test_a_search_has_the_same_hits(stores, monkeypatch):
    monkeypatch.setattr(_search, "_CANDIDATES", 50)
    rng = random.Random(0)

    def text(most):
        return "".join(
            rng.choice(WORDS) + rng.choice("  -,\n") for _ in range(rng.randint(1, most))
        )

    distinct = " ".join(f"w{n}" for n in range(170_000))  # It falls into every bucket.
    assert len(distinct) > 1 << 20
    large = [Entry("user", distinct), Entry("user", f"{'c ' * 500_000}c++ order-42")]
    for n in range(12):
        entries = [Entry("user", text(9)) for _ in range(25)] + large[n : n + 1]
        entries.append(Entry("tool", text(3), call=ToolCall("t", "look", {"for": [text(3)]})))
        for store in stores:
            claim = await begin(store, f"t{n}", key=KEYS[n % 3], entries=dict(enumerate(entries)))
            await end(store, claim)
    for store in stores:
        await store.reset("a")
        await store.rewind("b", "t8")
        await store.fork("a\0", "fork", "t4")
    queries = [*WORDS, "w0", "w99999 w7", "w169999", "nowhere", *(text(2) for _ in range(150))]
    counts = []
    for words in queries:
        where = {"session": rng.choice([None, None, *KEYS]), "limit": rng.choice([1, 7, 999])}
        ours, theirs = [plain(await store.search(words, **where)) for store in stores]
        is_same = ours == theirs
        assert is_same, (words[:99], where, len(ours), len(theirs))
        counts.append(len(ours))
    assert (counts.count(0) > 10, sum(count > 50 for count in counts) > 3) == (True, True)
    assert [hit.turn_id for hit in await stores[1].search("w99999", session=None, limit=9)] == [
        "t0"
    ]


def plain(value, ids=None):
    """A value without its times and nodes, and with the turns' `ids` for their numbers."""
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, dict):
        numbers = ("number", "covered", "last_turn", "first", "last")
        return {
            name: ids.get(each) if name in numbers else plain(each, ids)
            for name, each in value.items()
            if name not in ("time", "created_at", "updated_at", "node")
        }
    if isinstance(value, frozenset):
        return sorted((plain(each, ids) for each in value), key=repr)
    return [plain(each, ids) for each in value] if isinstance(value, list | tuple) else value


class Walk:
    """Makes random calls, which are the same for one seed as long as the answers are."""

    def __init__(self, store, seed):
        self.store, self.rng = store, random.Random(seed)
        self.turns, self.claims, self.requests, self.steers, self.ids = {}, {}, ["none"], [], {}

    async def step(self):
        owned = [self.begin] * 4 + [self.end] * 5 + [self.write] * 2 + [self.release, self.take_in]
        others = [self.new] * 6 + [self.take] * 3 + [self.send, self.send, self.edit, self.look]
        call = self.rng.choice(others + owned * bool(self.claims) if self.turns else [self.new])
        try:
            return call.__name__, plain(await call(), self.ids)
        except (errors.HostError, DuplicateTurnError, UndoneError) as error:
            return call.__name__, type(error), str(error)

    async def new(self):
        rng, turns, id = self.rng, self.store.turns, f"t{len(self.turns)}"
        way, key = rng.choice(["submit", "submit", "add", "begin"]), rng.choice(KEYS)
        keyed = {"idempotency": rng.choice("klm"), "digest": rng.choice("xy")}
        self.turns[id] = turn = NewTurn(
            id=id,
            session=key,
            is_submitted=way == "submit",
            alone=rng.random() < 0.1,
            **(keyed if rng.random() < 0.2 else {}),
        )
        file = Media(id.encode(), "text/plain")
        entries = {0: Entry("user", id, (file,))} if rng.random() < 0.2 else said(id)
        if way == "submit":
            return await turns.submit(turn, None, entries, b"{}")
        if way == "add":
            return self.keep(await turns.add(turn, entries))
        claim, before = await turns.begin(turn, None, Changes(entries=entries), **CHOICE)
        return self.keep(claim), before

    async def take(self):
        ready = await self.store.turns.ready(3, ())
        id = self.rng.choice([turn.id for turn in ready] + [self.any_id()])
        if taken := await self.store.turns.take(id):
            claim = self.keep(taken[0])
            saved = taken[1] or await self.store.turns.saved(claim)
            texts = [steer.text for steer in saved.steers], (saved.progress or b"").strip()
            return claim, saved.turn, saved.entries, saved.requests, texts
        return None

    async def begin(self):
        claim = self.claims[id := self.rng.choice(list(self.claims))]
        begun = await self.store.turns.begin(self.turns[id], claim, Changes(), **CHOICE)
        if begun is None:
            return None
        query = {"after": 0, "tokens": self.rng.choice([30, 999]), "summaries_of": None}
        number, omissions = self.keep(begun[0]).number, begun[1].omissions
        return (
            begun,
            await self.store.history(number, own=1, omissions=omissions, **query),
            await self.store.earlier_files(number, 9),
            self.ids.get(await self.store.first_failure(number, "overloaded")),
        )

    async def write(self):
        claim = self.rng.choice(list(self.claims.values()))
        return await self.store.turns.write(claim, await self.changes(claim))

    async def release(self):
        claim = self.claims.pop(self.rng.choice(list(self.claims)))
        return await self.store.turns.release(claim, await self.changes(claim), "gave up")

    async def take_in(self):
        claim = self.rng.choice(list(self.claims.values()))
        return await self.store.inbox.take_answers(claim, self.requests[-6:], Changes())

    async def end(self):
        rng, claim = self.rng, self.claims.pop(self.rng.choice(list(self.claims)))
        error = errors.OverloadedError("busy").info if rng.random() < 0.3 else None
        result = TurnResult(
            status="failed" if error else "completed",
            error=error,
            text="done",
            model=rng.choice(["p/m", "p/n"]),
            runtime=rng.choice(["r", "r", "q", None]),
            steered=rng.random() < 0.05,
        )
        changes = await self.changes(claim)
        changes.events = [*changes.events, events.TurnEnded(result)]
        omissions = [Omission("p/m", claim.number, claim.number, True)] * (rng.random() < 0.2)
        usage, heard = {result.model: TokenUsage(1)}, rng.random() < 0.9
        ending = Ending(result=result, heard=heard, usage=usage, omissions=omissions)
        return await self.store.turns.end(claim, changes, ending)

    async def send(self):
        inbox, way = self.store.inbox, self.rng.choice(["answer"] * 3 + ["steer", "interrupt"])
        if way == "answer":
            id = self.rng.choice(self.requests[-4:])
            return await inbox.request(id), await inbox.answer(id, True)
        if way == "interrupt":
            found = await self.store.turns.find([id := self.any_id()])
            return found and await inbox.interrupt(id)
        self.steers += filter(None, [await inbox.steer(self.any_id(), "also")])
        return [await inbox.was_steered(steer) for steer in self.steers[-5:]]

    async def edit(self):
        store, turn = self.store, self.turns[self.any_id()]
        match self.rng.choice(["rewind", "rewind", "fork", "fork", "reset", "delete", "tidy"]):
            case "rewind":
                rewound = await store.rewind(turn.session, turn.id)
                return rewound.count, sorted(rewound.unended)
            case "fork":
                await store.fork(turn.session, "f", self.rng.choice([None, turn.id]))
                state, entries = await store.session_state("f"), await self.transcript("f")
                await store.wipe(await store.hide("f"))
                return state.turns, state.runtime, state.branches, len(state.omissions), entries
            case "reset":
                return await store.reset(turn.session, ["q"])
            case "delete":
                hidden = await store.hide(turn.session, ["q"])
                return hidden and await store.wipe(hidden)
        await store.turns.drop_deltas(datetime.now(UTC))
        return await store.clear_erasures(await store.erasures(turn.session))

    async def look(self):
        store, id = self.store, self.any_id()
        key, found = self.turns[id].session, await store.turns.find(self.turns)
        mail = await store.inbox.mail()
        return (
            (found, await store.turns.unended(), await store.turns.ready(9, [id], key)),
            (await store.session_state(key), await store.sessions(), await self.transcript(key)),
            (await store.inbox.requests(key), await store.inbox.count_open()),
            (sorted(mail.interrupted), [steer.turn_id for steer in mail.steers], mail.requests),
            (id in found and await whole_log(store, id), await store.turns.result(id)),
            (await store.usage(prefix="a", since=None), await store.session_usage(key)),
            sorted(plain(await store.erasures(key)), key=repr),
        )

    async def transcript(self, key):
        return await self.store.transcript(key, archived=self.rng.random() < 0.5)

    async def changes(self, claim):
        rng, stored = self.rng, (await self.store.turns.find([claim.id])).get(claim.id)
        opened = [asking(claim, len(self.requests))] * (rng.random() < 0.4)
        self.requests += [request.id for request in opened]
        binding = StoredBinding(Binding(rng.choice("tuv")), claim.number, rng.random() < 0.3, True)
        return Changes(
            entries={rng.randint(1, 2): Entry("assistant", f"text {rng.random()}")},
            events=[events.TextDelta("m", "a"), events.Message("m", "a")][: rng.randint(0, 2)],
            after=stored.last_seq if stored else 0,
            bindings={"r": binding} if rng.random() < 0.6 else {},
            acted=rng.choice([None, True, False]),
            progress=rng.choice([None, b"[1]"]),
            opened=opened,
            withdrawn=self.requests[-2:-1] * (rng.random() < 0.2),
            steers={steer: rng.random() < 0.5 for steer in self.steers[-1:]},
            allowed=rng.choices("xyz", k=rng.randint(0, 1)),
        )

    def any_id(self):
        return self.rng.choice(list(self.turns)[-8:])

    def keep(self, claim):
        self.claims[claim.id], self.ids[claim.number] = claim, f"{claim.id} {len(self.ids)}"
        return claim


def lose_replies(database):
    """Have each write run to its end and be rolled back, then be committed, and then run again."""

    async def write(query, *arguments, real=database.write):
        def in_vain(db):
            query(db, *arguments)
            raise ConnectionError

        with suppress(ConnectionError):
            await real(in_vain)
        await real(query, *arguments)
        return await real(query, *arguments)

    database.write = write


@pytest.mark.parametrize(("seed", "loses_replies"), [(0, False), (1, False), (2, True)])
async def test_any_calls_get_the_same_answers(seed, loses_replies, stores):
    await stores[1].hosts.join()
    if loses_replies:
        lose_replies(stores[1].database)
    sqlite, postgres = [Walk(store, seed) for store in stores]
    for step in range(500):
        ours, theirs = await postgres.step(), await sqlite.step()
        if ours != theirs:
            lines = [pformat(answer).splitlines() for answer in (ours, theirs)]
            pytest.fail("\n".join([f"step {step}: {ours[0]}", *unified_diff(*lines, lineterm="")]))
