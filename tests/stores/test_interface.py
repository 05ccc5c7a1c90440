"""What every store must do. These tests use nothing but `SessionStore`."""

import math
import random
import string
from datetime import UTC, datetime

import anyio
import pytest

from harness_host import errors, events
from harness_host.store import StoredBinding
from harness_host.store._interface import MAIL, WORK
from harness_host.store._turn_records import (
    Changes,
    ClaimLostError,
    DuplicateTurnError,
    Ending,
    NewTurn,
    Rewound,
    UndoneError,
)
from harness_protocol import Binding, Entry, Media, Question, TokenUsage
from stores.calls import (
    CHOICE,
    DONE,
    HUGE,
    asking,
    begin,
    claim_on,
    end,
    eventually,
    ready,
    said,
    state_of,
    submit,
    whole_log,
    work_on,
)

pytestmark = pytest.mark.anyio


async def test_a_turn_becomes_history_and_is_found(store):
    bound = {"r": StoredBinding(Binding("thread"), 1)}
    first = await begin(store, "a", entries=said("my zebra"))
    assert await end(store, first, entries={1: Entry("assistant", "done")}, bindings=bound)
    second = await begin(store, "b", entries=said("and now"))
    query = {"after": 0, "tokens": 1000, "summaries_of": None}
    for own, texts in enumerate([["my zebra", "done"], ["my zebra", "done", "and now"]]):
        history = await store.history(second.number, own=own, **query)
        assert [entry.text for entry in history.entries] == texts
    assert [hit.turn_id for hit in await store.search("Zebra", session=None, limit=9)] == ["a"]
    state = await store.session_state("s")
    assert (state.turns, state.runtime, state.bindings) == (2, "r", bound)
    assert await store.usage(prefix="s", since=None) == {"p/m": TokenUsage(1)}


async def test_a_turn_that_is_overtaken_moves_behind_but_keeps_its_place_among_submitted(store):
    await submit(store, "a")
    await submit(store, "b")
    await end(store, await begin(store, "direct", entries=said("direct")))
    await store.turns.release(await work_on(store, "a"), Changes())
    assert await ready(store) == ["a"]
    await end(store, await work_on(store, "a"))
    await end(store, await work_on(store, "b"))
    assert [e.text for e in await store.transcript("s", archived=False)] == ["direct", "a", "b"]
    assert (await store.session_state("s")).turns == 3


async def test_only_the_next_turn_of_each_session_is_ready_and_one_host_gets_it(store, connect):
    async def take(host):
        if claim := await claim_on(host, "a1"):
            claims.append((host, claim))

    claims = []
    for id in ("a1", "a2", "b1"):
        await submit(store, id, key=id[0])
    assert [turn.id for turn in await store.turns.ready(1, ["a1"])] == ["b1"]
    async with anyio.create_task_group() as group:
        for _ in range(4):
            group.start_soon(take, connect())
    ((owner, claim),) = claims
    assert await ready(store) == ["b1"]
    await end(owner, claim)
    assert (await ready(store), await claim_on(store, "a1")) == (["a2", "b1"], None)


async def test_a_worker_can_claim_only_a_turn_that_is_ready(store):
    async def take(id):
        return (taken := await store.turns.take(id, if_ready=True)) and taken[0]

    for id in "ab":
        await submit(store, id)
    assert await take("b") is None
    claim = await begin(store, "a", await take("a"))
    await store.turns.release(claim, Changes(opened=[asking(claim)]))
    assert [await take("a"), await take("b")] == [None, None]
    await store.inbox.answer("a-1", True)
    await end(store, await take("a"))
    assert (await take("b")).id == "b"


@pytest.mark.parametrize("text", ["small", HUGE], ids=["small", "huge"])
@pytest.mark.parametrize("loss", ["death", "release", "end", "successor"])
async def test_no_write_passes_with_an_old_fencing_token(loss, text, store, connect):
    await submit(store, "a")
    old = await work_on(owner := connect(), "a")
    if loss == "death":
        await owner.aclose()
        assert (await claim_on(store, "a")).fence > old.fence
    elif loss == "release":
        await owner.turns.release(old, Changes())
    elif loss == "end":
        await end(owner, old)
    else:
        await begin(store, "b")

    async def everything():
        return (
            await store.transcript("s", archived=True),
            await store.session_state("s"),
            await store.turns.find(["a"]),
            await whole_log(store, "a"),
        )

    writer = store if loss == "death" else owner
    before, turns = await everything(), writer.turns
    changes = Changes(
        entries={1: Entry("assistant", text)},
        events=[events.Message("m", text)],
        bindings={"r": StoredBinding(Binding("thread"), 1)},
        opened=[asking(old)],
        acted=True,
    )
    for write in (
        lambda: turns.write(old, changes),
        lambda: turns.write(old, Changes(events=changes.events)),
        lambda: turns.begin(NewTurn(id="a", session="s"), old, changes, **CHOICE),
        lambda: turns.submit(NewTurn(id="a", session="s"), old, changes.entries, b"{}"),
        lambda: turns.end(old, changes, Ending(result=DONE, heard=True)),
        lambda: turns.release(old, changes),
        lambda: writer.inbox.take_answers(old, [], changes),
    ):
        with pytest.raises(ClaimLostError):
            await write()
    assert await everything() == before


@pytest.mark.parametrize("text", ["small", HUGE], ids=["small", "huge"])
async def test_changes_that_are_written_twice_are_stored_once(text, store):
    claim = await begin(store, "a")
    log = [events.TextDelta("m", text), events.ToolFinished("t", media=(Media(b"\0", "a/b"),))]
    changes = Changes(events=log, opened=[asking(claim)])
    await store.turns.write(claim, changes)
    changes.events = log = [*log, events.Notice("more")]
    await store.turns.write(claim, changes)
    assert (await store.turns.log("a", 3)).is_last is False
    assert (await store.turns.result("a"), len(await store.inbox.requests("s"))) == (None, 1)
    await end(store, claim, after=3)
    is_same = await whole_log(store, "a") == list(enumerate([*log, events.TurnEnded(DONE)], 1))
    assert (is_same, await store.turns.result("a")) == (True, DONE)
    assert [seq for seq, _ in await whole_log(store, "a", after=2)] == [3, 4]


async def test_an_event_that_cannot_be_encoded_costs_only_itself(store):
    (circle := []).append(circle)
    odd = [events.Native("a", circle), events.Notice("\ud800"), events.Message("m", 7)]
    await end(store, await begin(store, "a", events=[*odd, events.Notice("fine")]), after=4)
    log = [event for _, event in await whole_log(store, "a")]
    assert (len(log), log[3:]) == (5, [events.Notice("fine"), events.TurnEnded(DONE)])


async def test_only_the_deltas_of_turns_that_ended_before_a_time_are_dropped(store):
    log = [events.TextDelta("m", "a"), events.Message("m", "a")] * 300
    await end(store, await begin(store, "old", events=log), after=600)
    middle = datetime.now(UTC)
    await end(store, await begin(store, "new", events=log), after=600)
    await begin(store, "running", events=log)
    await store.turns.drop_deltas(middle)
    assert [len(await whole_log(store, id)) for id in ("old", "new", "running")] == [301, 601, 600]


async def test_a_log_can_be_read_while_its_deltas_are_dropped(store):
    async def drop():
        await store.turns.drop_deltas(datetime.now(UTC))

    await end(store, await begin(store, "a", events=[events.TextDelta("m", HUGE)]), after=1)
    async with anyio.create_task_group() as group:
        group.start_soon(drop)
        while len(log := await whole_log(store, "a")) > 1:
            assert len(log[0][1].text) == len(HUGE)


async def test_an_idempotency_key_lasts_as_long_as_its_session(store):
    await submit(store, "a", idempotency="k", digest="one")
    await end(store, await work_on(store, "a"))
    await store.reset("s")
    with pytest.raises(DuplicateTurnError) as caught:
        await submit(store, "b", idempotency="k", digest="one")
    with pytest.raises(errors.InputError):
        await submit(store, "c", idempotency="k", digest="two")
    await store.hide("s")
    await submit(store, "d", idempotency="k", digest="two")
    with pytest.raises(errors.BusyError):
        await submit(store, "e", alone=True)
    assert (caught.value.id, [turn.id for turn in await store.turns.unended()]) == ("a", ["d"])


async def test_a_parked_turn_is_ready_once_all_is_answered_and_gives_each_answer_once(store):
    await submit(store, "a")
    claim = await work_on(store, "a")
    opened = [asking(claim), asking(claim, 2, questions=(Question(id="q", question="?"),))]
    await store.turns.release(claim, Changes(opened=opened, progress=b"[1]", acted=True))
    assert (await store.inbox.requests(None), await state_of(store, "a")) == (opened, "waiting")
    assert [await store.inbox.answer("a-1", value) for value in (False, True)] == [True, False]
    assert [await store.inbox.request(f"a-{n}") for n in (1, 2, 3)] == [True, opened[1], False]
    assert await ready(store) == []
    await store.inbox.answer("a-2", {"q": ["yes"]})
    assert await ready(store) == ["a"]
    saved = await store.turns.saved(claim := await claim_on(store, "a"))
    assert (saved.progress.strip(), saved.entries) == (b"[1]", [Entry("user", "a")])
    answers = {"a-1": False, "a-2": {"q": ["yes"]}}
    assert {request.id: request.answer for request in saved.requests} == answers
    taken = [await store.inbox.take_answers(claim, [*answers], Changes()) for _ in range(2)]
    assert taken == [answers, {}]


async def test_mail_goes_to_the_owner_and_a_steer_is_kept_while_there_is_none(store, connect):
    await submit(store, "a")
    kept = await store.inbox.steer("a", "kept")
    claim = await work_on(owner := connect(), "a")
    await owner.turns.write(claim, Changes(opened=[asking(claim), asking(claim, 2)]))
    sent, lost = [await store.inbox.steer("a", text) for text in ("sent", "lost")]
    await store.inbox.answer("a-1", True)
    await store.inbox.interrupt("a")
    mail, others = await owner.inbox.mail(), await store.inbox.mail()
    assert (mail.interrupted, mail.requests) == (["a"], {"a-1": True, "a-2": False})
    assert [steer.text for steer in mail.steers] == ["sent", "lost"]
    assert (others.interrupted, others.steers, others.requests) == ([], [], {})
    assert [steer.text for steer in (await owner.turns.saved(claim)).steers] == ["kept"]
    await owner.turns.write(claim, Changes(steers={sent: True}))
    assert [await store.inbox.was_steered(id) for id in (kept, sent, lost)] == [True, True, None]
    await owner.aclose()
    assert await store.inbox.was_steered(lost) is False


async def test_a_deleted_sessions_turn_is_gone_and_its_late_writes_store_nothing(store):
    claim = await begin(store, "a", entries=said("hi"))
    assert await store.hide("s", idle_since=datetime.now(UTC)) is None
    assert await store.wipe(await store.hide("s"))
    await store.turns.write(claim, Changes(entries=said("late"), opened=[asking(claim)]))
    assert not await end(store, claim, bindings={"r": StoredBinding(Binding("thread"), 1)})
    assert (await store.turns.find(["a"]), await store.turns.log("a", 0)) == ({}, None)
    assert (await store.sessions(), await store.inbox.requests(None)) == ([], [])
    assert [erasure.binding for erasure in await store.erasures("s")] == [Binding("thread")]


async def test_a_lease_has_one_holder_and_a_worker_counts_while_it_works(store, connect):
    async def refuse():
        raise errors.BusyError("held")

    async def state():
        held = await store.leases.is_held("s"), await store.leases.is_held_here("s")
        return *held, await store.hosts.has_worker()

    other = connect()
    lease = await other.leases.acquire("s", refuse)
    with pytest.raises(errors.BusyError):
        await store.leases.acquire("s", refuse)
    with other.hosts.working():
        await eventually(state, (True, True, True))
    lease.release()
    await eventually(state, (False, False, False))


async def test_other_hosts_hear_of_changes(store, connect):
    async def hear(topic):
        while await heard.receive() != topic:
            pass

    sender, heard = anyio.create_memory_object_stream(math.inf)
    await submit(store, "first", key="other")
    with sender, heard, anyio.fail_after(30):
        async with anyio.create_task_group() as group:
            group.start_soon(connect().hosts.listen, sender.send_nowait)
            claim = await work_on(store, "first", key="other")
            while True:  # A host that begins to listen may be told of everything at once.
                await store.turns.write(claim, Changes(events=[events.Notice("listening?")]))
                with anyio.move_on_after(0.1):
                    await hear("first")
                    break
            await submit(store, "a")
            await hear(WORK)
            await work_on(store, "a")
            await hear("a")
            await store.inbox.interrupt("a")
            await hear(MAIL)
            group.cancel_scope.cancel()


async def test_a_fork_has_copies_of_the_ended_turns_and_none_of_their_usage(store):
    for id in ("a", "b"):
        await end(store, await begin(store, id, entries=said(id + HUGE)))
    await begin(store, "c", entries=said("c"))
    await store.fork("s", "f", None)
    ended = (await store.transcript("s", archived=False))[:2]
    assert (await store.usage(prefix="", since=None)) == {"p/m": TokenUsage(2)}
    await store.wipe(await store.hide("s"))
    assert await store.transcript("f", archived=False) == ended


async def test_an_undone_turn_cannot_begin_and_leaves_no_thread_to_resume(store):
    running = await begin(store, "a", entries=said("a"))
    await submit(store, "b")
    assert await store.rewind("s", "a") == Rewound(2, ("a", "b"))
    await end(store, running, bindings={"r": StoredBinding(Binding("t"), running.number)})
    assert (await store.session_state("s")).bindings["r"].unsure
    with pytest.raises(UndoneError):
        await work_on(store, "b")
    assert await store.transcript("s", archived=False) == []


async def test_one_sessions_next_turn_can_be_asked_for(store):
    async def next_of(key):
        return [turn.id for turn in await store.turns.ready(9, (), key)]

    for id in ("a1", "a2", "b1"):
        await submit(store, id, key=id[0])
    assert [await next_of(key) for key in "abc"] == [["a1"], ["b1"], []]
    claim = await work_on(store, "a1", "a")
    assert await next_of("a") == []
    await store.turns.release(claim, Changes(opened=[asking(claim)]))
    assert (await next_of("a"), await store.inbox.count_open()) == ([], 1)
    await store.inbox.interrupt("a1")
    assert (await next_of("a"), await store.inbox.count_open()) == (["a1"], 0)


async def test_any_text_can_name_a_session_a_model_or_a_thread(store):
    long = "".join(random.Random(0).choices("漢字🚚é" + string.ascii_letters, k=9000))
    names = ["a\0b", "a\x01b", "a\x010000b", "a", "'; --", "%(id)s", "\\", '{"}', "NULL", long]
    for n, name in enumerate(names):
        turn, bound = NewTurn(id=f"t{n}", session=name), {"r": StoredBinding(Binding(name), 1)}
        changes = Changes(entries=said(name), bindings=bound, allowed=["a"])
        claim, _ = await store.turns.begin(turn, None, changes, **CHOICE | {"channel": name})
        await store.turns.release(claim, Changes(), name)
        await store.set_model(name, name)
    for n, name in enumerate(names):
        state, (turn,) = await store.session_state(name), await store.turns.unended(name)
        assert (state.channel, state.chosen_model, turn.session, turn.reason) == (name,) * 4
        assert (turn.id, await store.turns.find([name])) == (f"t{n}", {})
        assert await store.reset(name) == {"r": Binding(name)}
        assert [(each.session, each.binding.thread) for each in await store.erasures(name)] == [
            (name, name)
        ]
    assert [row.key for row in await store.sessions()] == names[::-1]


async def test_a_page_of_sessions_goes_on_in_the_order_of_bytes(store):
    keys = ["a", "B", "_", "é", "a\0", "a\x01", "a b", "z"]
    for key in keys:
        await store.set_model(key, "p/m")
    for row in await store.sessions():
        for last in keys:
            page = await store.sessions(limit=1, after=(row.updated_at, last))
            assert (page == [row]) == (row.key.encode() < last.encode())


async def test_a_long_conversation_is_read_whole_and_in_order(store):
    sizes = [600, 1, 0, 300]
    for n, size in enumerate(sizes):
        entries = {at: Entry("user", f"{n} {at} {'x' * 9000 * (n == 3)}") for at in range(size)}
        await end(store, await begin(store, f"t{n}", entries=entries))
    expected = [[str(n), str(at)] for n, size in enumerate(sizes) for at in range(size)]
    last = await begin(store, "last")
    history = await store.history(last.number, after=0, tokens=10**7, summaries_of=None)
    await store.fork("s", "f", None)
    transcripts = [await store.transcript(key, archived=False) for key in "sf"]
    for entries in (history.entries, *transcripts):
        assert [entry.text.split()[:2] for entry in entries] == expected


async def test_a_large_entry_can_be_replaced_by_another_or_by_a_small_one(store):
    picture = Media(random.Random(0).randbytes(1_200_000), "image/png")
    claim = await begin(store, "a", entries={0: Entry("user", HUGE, (picture,))})
    for entry in (Entry("user", f"zebra {HUGE}", (picture, picture)), Entry("user", "small")):
        await store.turns.write(claim, Changes(entries={0: entry}))
        is_same = (await store.turns.saved(claim)).entries == [entry]
        hits = await store.search("zebra", session=None, limit=9)
        assert (is_same, len(hits)) == (True, entry.text.count("zebra"))


async def test_a_store_has_one_identity(store, connect):
    assert await store.identity() == await connect().identity() != ""


async def test_a_request_that_is_opened_by_a_turns_last_commit_ends_with_it(store):
    await submit(store, "a")
    claim = await work_on(store, "a")
    await end(store, claim, opened=[asking(claim)])
    assert (await store.inbox.requests(None), await store.inbox.answer("a-1", True)) == ([], False)
