"""A long session's next turn reads only the last turn from the store, yet has the true history."""

import gc
import random

import anyio
import pytest
from msgspec.structs import replace

from each_store import ON_EACH_STORE, sqlite_only
from harness_host.store._budget import HistoryQuery, fit, spare_tokens
from harness_host.turns import _histories
from harness_protocol import (
    Assembled,
    ContextEngine,
    Entry,
    Media,
    RepairPolicy,
    ToolCall,
    errors,
    events,
    open_tasks,
)
from harness_protocol._kit import kept as kept_module
from harness_protocol._kit.kept import Kept, bytes_of
from harness_protocol.plan._repair import Repair, repair_history
from puppet import ABLE, Hold, Puppet, host_of, plugin

pytestmark = ON_EACH_STORE


class Reader(Puppet):
    """Keeps no thread. `saw` has the texts of the history that its last turn was given."""

    placement = "child process"

    def __init__(self):
        super().__init__(self._read, contract=replace(ABLE, history="host"))
        self.saw, self.hold = [], Hold()

    async def _read(self, attempt, host):
        self.saw = [entry.text for entry in await host.history()]
        if attempt.prompt == "refused":
            return errors.AuthError("no key").as_result(replay_safe=True)
        return await self.hold(attempt, host)


def talk(*prompts):
    return [text for prompt in prompts for text in (prompt, f"re: {prompt}")]


async def run_all(session, *prompts):
    turns = []
    for prompt in prompts:
        turns.append(turn := await session.start(prompt))
        await turn.wait()
    return turns


@pytest.fixture(autouse=True)
def every_session_is_long(monkeypatch):
    monkeypatch.setattr(_histories, "FEWEST_TURNS", 1)


@pytest.fixture
def reads(monkeypatch):
    """How many entries each read of the store gave."""
    counts, answer = [], HistoryQuery.answer

    def counting(self, rows):
        counts.append(len((found := answer(self, rows)).entries))
        return found

    monkeypatch.setattr(HistoryQuery, "answer", counting)
    return counts


async def test_a_next_turn_reads_only_the_last_turn(reads):
    async with host_of(reader := Reader()) as host:
        await run_all(host.session("s"), *"abcde")
    assert (reader.saw, reads) == (talk(*"abcd"), [2, 2, 2, 2])


async def test_the_turns_of_another_host_are_read():
    async with host_of(reader := Reader()) as ours, host_of(Reader()) as theirs:
        *_, undone = await run_all(ours.session("s"), *"abc")
        await theirs.session("s").run("d")
        await ours.session("s").run("e")
        assert reader.saw == talk(*"abcd")
        await theirs.session("s").rewind(undone.id)
        await run_all(theirs.session("s"), *"fgh")
        await ours.session("s").run("i")
        assert reader.saw == talk(*"abfgh")


@pytest.mark.parametrize("erase", ["reset", "delete"])
async def test_nothing_is_given_that_another_host_has_erased(erase):
    async with host_of(reader := Reader()) as ours, host_of(Reader()) as theirs:
        await run_all(ours.session("s"), *"abc")
        await getattr(theirs.session("s"), erase)()
        await run_all(theirs.session("s"), *"def")
        await ours.session("s").run("g")
    assert reader.saw == talk(*"def")


async def test_a_fork_and_its_origin_each_go_on_from_their_own_turns():
    async with host_of(reader := Reader()) as host:
        _, second, _ = await run_all(host.session("s"), *"abc")
        await run_all(await host.session("s").fork("fork", at=second.id), *"de")
        assert reader.saw == talk(*"abd")
        await host.session("s").run("f")
        assert reader.saw == talk(*"abc")


async def test_a_summary_replaces_what_was_kept():
    class Compacting(Reader):
        async def compact(self, attempt, host):
            await host.history()
            return await super().compact(attempt, host)

    async with host_of(reader := Compacting()) as host:
        await run_all(session := host.session("s"), *"abc")
        await session.compact()
        await run_all(session, *"def")
    assert reader.saw == ["the gist", *talk(*"de")]


async def test_a_message_that_no_model_read_stays_out():
    async with host_of(reader := Reader()) as host:
        await run_all(session := host.session("s"), *"ab")
        with pytest.raises(errors.AuthError):
            await session.run("refused")
        await run_all(session, *"cd")
    assert reader.saw == talk(*"abc")


async def test_a_history_that_outgrows_the_window_is_cut_as_a_new_host_cuts_it():
    small, prompts = {"contextTokens": 1000}, [f"{n} {'x' * 300}" for n in range(8)]
    async with host_of(reader := Reader(), defaults=small) as host:
        for prompt in prompts:
            async with host_of(fresh := Reader(), defaults=small) as other:
                await other.session("fresh").run(prompt)
            await host.session("s").run(prompt)
            assert reader.saw == fresh.saw
    assert prompts[0] not in reader.saw


async def test_a_smaller_window_is_obeyed():
    agents = {"defaults": {"model": "puppet/m1"}, "list": [{"id": "small", "contextTokens": 1000}]}
    async with host_of(reader := Reader(), config={"agents": agents}) as host:
        await run_all(host.session("s"), "x" * 2000, "b", "c")
        await host.session("s").run("d", agent="small")
    assert "x" * 2000 not in reader.saw


async def test_nothing_is_kept_while_another_turn_of_the_session_has_not_ended(reads):
    async with host_of(reader := Reader()) as host:
        await run_all(session := host.session("s"), *"ab")
        held = await session.start("hold")
        await reader.hold.reached.wait()
        queued = [await session.start(prompt) for prompt in "cd"]
        while len(await host._store.turns.unended("s")) < 3:
            await anyio.sleep(0.01)
        reads.clear()
        reader.hold.release.set()
        for turn in (held, *queued):
            await turn.wait()
    assert (reader.saw, reads) == (talk("a", "b", "hold", "c"), [2, 8])


async def test_a_read_that_outlives_its_turn_leaves_no_partial_history(monkeypatch):
    class Hasty(Reader):
        async def _read(self, attempt, host):
            if attempt.prompt != "hasty":
                return await super()._read(attempt, host)
            asking.start_soon(host.history)
            await has_asked.wait()
            return await self.hold(attempt, host)

    has_asked, has_ended = anyio.Event(), anyio.Event()

    async def slowly(*args, **options):
        found = await history(*args, **options)
        has_asked.set()
        await has_ended.wait()
        return found

    async with host_of(reader := Hasty()) as host:
        await run_all(session := host.session("s"), *"ab")
        history = host._store.history
        with monkeypatch.context() as patch:
            patch.setattr(host._store, "history", slowly)
            patch.setattr(_histories, "_can_join", lambda *_: False)  # So it has to read twice.
            async with anyio.create_task_group() as asking:
                await session.run("hasty")
                has_ended.set()
        await session.run("c")
    assert reader.saw == talk("a", "b", "hasty")


async def test_a_next_turn_does_not_ask_the_store_whether_it_is_alone(reads, monkeypatch):
    async with host_of(Reader()) as host:
        await run_all(session := host.session("s"), *"ab")
        monkeypatch.setattr(host._store.turns, "unended", None)
        await session.run("c")
    assert reads == [2, 2]


async def test_a_context_engine_gets_entries_of_its_own():
    found = []

    class Changing(ContextEngine):
        async def assemble(self, turn, history, tokens):
            found.append([e.call.arguments.pop("path", None) for e in history if e.call])
            return Assembled(history)

    async def play(attempt, host):
        host.emit(events.ToolStarted("t", "read", {"path": attempt.prompt}))
        host.emit(events.ToolFinished("t", "completed", "ok"))

    mine = plugin(lambda api: api.register_context_engine(Changing()))
    puppet = Puppet(play, contract=replace(ABLE, history="host"))
    puppet.placement = "child process"
    async with host_of(puppet, plugins=[mine]) as host:
        await run_all(host.session("s"), *"abcd")
    assert found[-1] == list("abc")


async def test_a_harness_in_this_process_gets_entries_of_its_own():
    found = []

    async def play(attempt, host):
        found.append([e.call.arguments.pop("path", None) for e in await host.history() if e.call])
        host.emit(events.ToolStarted("t", "read", {"path": attempt.prompt}))
        host.emit(events.ToolFinished("t", "completed", "ok"))

    async with host_of(Puppet(play, contract=replace(ABLE, history="host"))) as host:
        await run_all(host.session("s"), *"abcd")
    assert found[-1] == list("abc")


async def test_a_next_turn_repairs_only_the_last_turn(monkeypatch):
    counts, add = [], Repair.add
    monkeypatch.setattr(Repair, "add", lambda *args: counts.append(len(args[1])) or add(*args))
    async with host_of(Reader()) as host:
        await run_all(host.session("s"), *"abcde")
    assert counts == [2, 2, 2, 2]


async def test_an_attached_text_is_spelt_out_in_every_later_turn():
    class Attaching(Reader):
        async def _read(self, attempt, host):
            if attempt.prompt == "c":
                host.emit(events.ToolStarted("t", "read", {}))
                note = Media(b"the note's words", "text/plain", "note.txt")
                host.emit(events.ToolFinished("t", "completed", "ok", media=(note,)))
            return await super()._read(attempt, host)

    async with host_of(reader := Attaching()) as host:
        await run_all(session := host.session("s"), *"abc")
        for prompt in "def":
            await session.run(prompt)
            assert "the note's words" in "".join(reader.saw)


def is_in_memory(text):
    gc.collect()
    reads = (each for each in gc.get_objects() if type(each) is _histories._Read)
    return any(entry.text == text for read in reads for entry in read.history.entries)


@pytest.mark.parametrize("erase", ["reset", "delete"])
async def test_an_erased_history_leaves_memory(erase):
    async with host_of(Reader()) as host:
        await run_all(session := host.session("s"), f"a rare word before a {erase}", "b")
        assert is_in_memory(f"a rare word before a {erase}")
        await getattr(session, erase)()
        assert not is_in_memory(f"a rare word before a {erase}")


@sqlite_only
async def test_a_value_is_dropped_when_it_is_idle_or_the_tasks_end(monkeypatch):
    class Value:
        def __del__(self):
            dropped.set()

    async with open_tasks() as tasks:
        kept = Kept(10, tasks)
        with monkeypatch.context() as patch, anyio.fail_after(20):
            patch.setattr(kept_module, "IDLE_SECONDS", 0.01)
            for _ in range(2):  # The second comes after the store of values was empty.
                dropped = anyio.Event()
                kept.put("idle", Value(), 1)
                await dropped.wait()
        dropped = anyio.Event()
        kept.put("fresh", Value(), 1)
        await anyio.wait_all_tasks_blocked()
        assert not dropped.is_set()
    assert dropped.is_set()


@sqlite_only
async def test_a_text_counts_as_the_memory_that_it_takes():
    assert bytes_of([Entry("user", "x" * 10_000 + "🙂")]) > 40_000


@sqlite_only
async def test_a_history_that_is_repaired_in_parts_is_the_same():
    chance, policy = random.Random(1), RepairPolicy(merge_adjacent=True, user_first=True)
    kinds = [Entry(role, text) for role in ("user", "assistant", "tool") for text in ("", "hi")]
    kinds += [Entry("tool", "ok", call=ToolCall(id, "read")) for id in ("a", "b")]
    for _ in range(200):
        repair, entries = Repair(policy), []
        for _ in range(4):
            entries += (part := chance.choices(kinds, k=chance.randrange(4)))
            given = repair.add(part)
            assert given == repair_history(entries, policy)
            given.clear()


async def test_a_history_past_the_bound_is_read_whole(reads, monkeypatch):
    monkeypatch.setattr(_histories, "MOST_BYTES", 10_000)
    async with host_of(Reader()) as host:
        await run_all(host.session("s"), "a", "x" * 10_000, "c", "d", "e")
    assert reads == [2, 2, 6, 8]


@sqlite_only
async def test_the_oldest_values_make_room_for_the_newest():
    async with open_tasks() as tasks:
        kept = Kept(10, tasks)
        for session, size in [("a", 4), ("b", 4), ("a", 4), ("c", 4), ("huge", 11)]:
            kept.put(session, session.upper(), size)
        taken = [kept.take(each) for each in ("a", "b", "c", "huge", "a")]
    assert taken == ["A", None, "C", None, None]


@sqlite_only
async def test_the_spare_tokens_are_just_those_that_can_go_without_a_cut():
    chance = random.Random(1)
    for _ in range(200):
        entries = [
            Entry("tool", text, call=ToolCall("c", "read")) if is_call else Entry("user", text)
            for _ in range(chance.randint(1, 6))
            for text, is_call in [("x" * chance.randrange(900), chance.random() < 0.4)]
        ]
        least = 10_000 - spare_tokens(entries, 10_000)
        rows = [(1, "puppet", entry) for entry in reversed(entries)]
        assert fit(rows, least, summaries_of=None).entries == tuple(entries)
        assert fit(rows, least - 1, summaries_of=None).cut
