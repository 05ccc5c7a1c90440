"""Which commits a turn waits for, and what the store has when its prompt goes out."""

import anyio
import pytest

from each_store import ON_EACH_STORE, postgres_only
from harness_host import errors, events, tool
from harness_host.turns import _writer
from harness_protocol import AttemptResult, Binding, Harness, Tasks, ToolCall
from puppet import Puppet, echo, host_of

pytestmark = ON_EACH_STORE


@pytest.fixture(autouse=True)
def nothing_is_written_behind(monkeypatch):
    for name in ("_COMMIT_GAP_SECONDS", "_EVENT_GAP_SECONDS", "_BIND_SECONDS"):
        monkeypatch.setattr(_writer, name, 3600)


def note_commits(host, monkeypatch):
    """The names of the store's writing methods, as each returns."""

    def noting(name, write):
        async def noted(*arguments, **options):
            outcome = await write(*arguments, **options)
            commits.append(name)
            return outcome

        return noted

    commits, turns = [], host._store.turns
    for name in ("add", "begin", "write", "end"):
        monkeypatch.setattr(turns, name, noting(name, getattr(turns, name)))
    return commits


async def stored_binding(host, runtime="puppet"):
    return (await host._store.session_state("s")).bindings[runtime]


class Slow(Puppet):
    """It awaits `before` ahead of binding its thread."""

    before = None

    async def run(self, attempt, host):
        if self.before is not None:
            await self.before()
        return await super().run(attempt, host)


@pytest.mark.parametrize(
    ("is_submitted", "before_the_prompt"), [(False, ["begin"]), (True, ["begin", "write"])]
)
async def test_the_binding_of_a_next_turn_is_stored_before_its_prompt_with_no_commit_of_its_own(
    is_submitted, before_the_prompt, monkeypatch
):
    async def play(attempt, link):
        state = await host._store.session_state("s")
        stored = state.bindings["puppet"]
        seen.append((stored.binding.revision == attempt.id, stored.covered == state.last_turn))
        commits.append("prompt")
        await echo(attempt, link)

    seen, commits, puppet = [], [], Puppet(play)
    puppet.placement = "child process"
    async with host_of(puppet) as host, anyio.create_task_group() as group:
        group.start_soon(host.work)
        await (session := host.session("s")).run("one")
        commits = note_commits(host, monkeypatch)
        await (await (session.submit if is_submitted else session.start)("two")).wait()
        group.cancel_scope.cancel()
    assert commits == [*before_the_prompt, "prompt", "end"]
    assert seen == [(True, True)] * 2


@pytest.mark.parametrize("changed", [Binding("other"), Binding("thread", {"new": 1})])
async def test_a_binding_that_has_changed_is_stored_before_the_prompt(changed):
    class Changing(Puppet):
        async def run(self, attempt, link):
            await link.bind(changed if attempt.binding else Binding("thread"))
            seen.append((await stored_binding(host)).binding)
            await echo(attempt, link)
            return AttemptResult()

    seen = []
    async with host_of(Changing()) as host:
        for prompt in ("one", "two"):
            await host.session("s").run(prompt)
    assert (seen[1].thread, seen[1].data) == (changed.thread, changed.data)


@pytest.mark.parametrize("is_submitted", [False, True])
async def test_an_attempt_that_fails_before_it_binds_leaves_the_binding_as_it_was(is_submitted):
    async def refuse():
        raise errors.AuthError("not logged in")

    puppet = Slow()
    puppet.placement = "child process"
    async with host_of(puppet) as host, anyio.create_task_group() as group:
        group.start_soon(host.work)
        await (session := host.session("s")).run("one")
        first, puppet.before = await stored_binding(host), refuse
        with pytest.raises(errors.AuthError):
            await (await (session.submit if is_submitted else session.start)("two")).wait()
        assert await stored_binding(host) == first
        group.cancel_scope.cancel()


async def test_a_binding_is_taken_back_while_its_harness_is_slow_and_then_stored_again(monkeypatch):
    async def wait_until_taken_back():
        with anyio.fail_after(30):
            while await stored_binding(host) != first:
                await anyio.sleep(0.01)

    async def play(attempt, link):
        revisions.append((await stored_binding(host)).binding.revision)
        await echo(attempt, link)

    monkeypatch.setattr(_writer, "_BIND_SECONDS", 0.01)
    revisions, puppet = [], Slow(play)
    async with host_of(puppet) as host:
        await host.session("s").run("one")
        first, puppet.before = await stored_binding(host), wait_until_taken_back
        await host.session("s").run("two")
    assert revisions == [attempt.id for attempt in puppet.attempts]


async def test_a_binding_that_was_named_stays_through_the_turns_later_commits():
    @tool
    async def look() -> str:
        """Look at the store, which is written to before a tool runs."""
        revisions.append((await stored_binding(host)).binding.revision)
        return "seen"

    async def play(attempt, link):
        await link.call_tool(ToolCall(attempt.id, "look"))

    revisions, puppet = [], Puppet(play)
    async with host_of(puppet, tools=[look]) as host:
        for prompt in ("one", "two"):
            await host.session("s").run(prompt)
    assert revisions == [attempt.id for attempt in puppet.attempts]


@pytest.mark.parametrize("is_submitted", [False, True])
async def test_a_harness_is_bound_ahead_only_if_it_asks_for_that(is_submitted):
    class Plain(Slow):
        binds_again, placement = Harness.binds_again, "child process"

    async def look():
        seen.append(await stored_binding(host))

    seen, puppet = [], Plain()
    async with host_of(puppet) as host, anyio.create_task_group() as group:
        group.start_soon(host.work)
        await (session := host.session("s")).run("one")
        first, puppet.before = await stored_binding(host), look
        await (await (session.submit if is_submitted else session.start)("two")).wait()
        group.cancel_scope.cancel()
    assert seen == [first]


async def test_a_thread_that_has_missed_a_turn_is_not_bound_ahead():
    async def look():
        seen.append(await stored_binding(host))

    seen, puppet = [], Slow()
    async with host_of(puppet, Puppet(id="other")) as host:
        await host.session("s").run("one")
        first, puppet.before = await stored_binding(host), look
        await host.session("s").run("two", model="other/m1")
        await host.session("s").run("three", model="puppet/m1")
    assert seen == [first]


async def test_a_reset_just_before_a_turn_begins_does_not_bring_its_thread_back(monkeypatch):
    async def reset_and_begin(*arguments, **options):
        await host._store.reset("s")
        return await begin(*arguments, **options)

    async def look():
        seen.append((await host._store.session_state("s")).bindings)

    seen, puppet = [], Slow()
    async with host_of(puppet) as host:
        await host.session("s").run("one")
        begin, puppet.before = host._store.turns.begin, look
        monkeypatch.setattr(host._store.turns, "begin", reset_and_begin)
        await host.session("s").run("two")
    assert (seen, puppet.attempts[1].binding) == ([{}], None)


async def test_a_turn_starts_no_task_for_its_time_limit_or_for_a_write_that_is_not_due(monkeypatch):
    async with host_of(Puppet(), timeout=3600) as host:
        await host.session("s").run("one")
        spawned, spawn = [], Tasks.spawn
        monkeypatch.setattr(Tasks, "spawn", lambda *call: spawned.append(call[1]) or spawn(*call))
        await host.session("s").run("two")
    owners = [type(getattr(work, "__self__", None)).__name__ for work in spawned]
    assert "Scheduler" in owners
    assert not {"Clock", "TurnWriter", "Timers"}.intersection(owners)


async def test_a_turn_stores_its_events_less_often_while_its_host_has_many_turns(monkeypatch):
    async def play(attempt, link):
        if attempt.prompt == "wait":
            await done.wait()
            return
        with monkeypatch.context() as patch:
            patch.setattr(_writer.TurnWriter, "_write_within", lambda _, gap: gaps.append(gap))
            link.emit(events.Notice("news"))

    gaps, done = [], anyio.Event()
    monkeypatch.setattr(_writer, "_EVENT_GAP_SECONDS", 0.05)
    async with host_of(Puppet(play)) as host:
        await host.session("alone").run("hi")
        waiting = [await host.session(f"{n}").start("wait") for n in range(110)]
        await host.session("beside").run("hi")
        done.set()
        for turn in waiting:
            await turn.wait()
        assert gaps == pytest.approx([0.05, 0.1 if host._store.node is None else 0.5])


@postgres_only
async def test_a_worker_takes_a_free_session_in_the_commit_that_claims_its_turn(monkeypatch):
    async def play(attempt, link):
        held.append(await other._store.leases.is_held("s"))
        await echo(attempt, link)

    held = []
    async with (
        host_of(Puppet()) as other,
        host_of(Puppet(play)) as host,
        anyio.create_task_group() as group,
    ):
        with monkeypatch.context() as patch:
            patch.setattr(host._store.leases, "acquire", None)
            group.start_soon(host.work)
            await (await other.session("s").submit("one")).wait()
        assert (held, (await other.session("s").run("two")).text) == ([True], "re: two")
        group.cancel_scope.cancel()


@postgres_only
async def test_a_claim_brings_no_lease_that_another_has_and_keeps_no_place_in_its_line():
    async def go_on():
        pass

    async with host_of(Puppet()) as other, host_of(Puppet()) as host:
        turn, leases = await host.session("s").submit("one"), []
        lease = await other._store.leases.acquire("s", go_on)
        assert await host._store.turns.take(turn.id, on_lease=leases.append)
        lease.release()
        with anyio.fail_after(20):
            (await other._store.leases.acquire("s", go_on)).release()
    assert leases == []


@postgres_only
async def test_a_worker_that_leaves_a_turn_gives_up_its_session(home):
    async with host_of(Puppet()) as host, anyio.create_task_group() as group:
        group.start_soon(host.work)
        turn = await host.session("s").submit("one", workspace=home / "elsewhere")
        with anyio.fail_after(20):
            while "elsewhere" not in ((await turn.status()).waits_for or ""):
                await anyio.sleep(0.01)
            while await host._store.leases.is_held("s"):
                await anyio.sleep(0.01)
        group.cancel_scope.cancel()
