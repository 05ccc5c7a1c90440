import anyio
import pytest
from msgspec.structs import replace

from durable.support import on_disk
from each_store import ON_EACH_STORE
from harness_host import errors, events
from harness_protocol import AttemptResult, Binding
from puppet import ABLE, Hold, Puppet, echo, emitting, events_of, host_of, of_type

pytestmark = ON_EACH_STORE


def texts(entries):
    return [entry.text for entry in entries]


async def test_a_session_resumes_its_thread_after_a_restart():
    first, second = Puppet(), Puppet()
    async with host_of(first) as host:
        assert (await host.session("s", channel="sms").run("one")).thread == "new"
    async with host_of(second) as host:
        assert (await host.session("s").run("two")).thread == "resumed"
        transcript = await host.session("s").transcript()
        (info,) = await host.sessions()
    opening = first.attempts[0].id
    assert second.attempts[0].binding == Binding(f"thread of {opening}", revision=opening)
    assert second.attempts[0].missed == ()
    assert texts(transcript) == ["one", "re: one", "two", "re: two"]
    assert {(e.model, e.runtime, e.turn_status) for e in transcript} == {
        ("puppet/m1", "puppet", "completed")
    }
    assert (info.key, info.channel, info.turns) == ("s", "sms", 2)


async def test_the_message_and_the_binding_are_stored_before_the_prompt_is_sent():
    hold = Hold()
    async with host_of(Puppet(hold)) as host, host_of(Puppet()) as onlooker:
        await host.session("s").start("hold")
        await hold.reached.wait()
        (entry,) = await onlooker.session("s").transcript()
        assert (entry.text, entry.turn_status) == ("hold", "running")
        assert (await onlooker.session("s").status()).busy
        assert "puppet" in (await onlooker._store.session_state("s")).bindings


async def test_a_runtime_is_given_only_what_it_missed():
    a, b = Puppet(id="a"), Puppet(id="b")
    async with host_of(a, b) as host:
        session = host.session("s")
        await session.run("one")
        assert (await session.run("two", model="b/m")).thread == "rebuilt"
        assert (await session.status()).previous_runtime == "b"
        assert (await session.run("three")).thread == "resumed"
        await session.run("four")
    assert texts(b.attempts[0].missed) == ["one", "re: one"]
    assert [texts(attempt.missed) for attempt in a.attempts] == [[], ["two", "re: two"], []]


async def test_a_handover_that_failed_is_made_again():
    a, b = Puppet(id="a"), Puppet(emitting(result=errors.CrashedError("gone")), id="b")
    async with host_of(a, b) as host:
        session = host.session("s")
        await session.run("one")
        with pytest.raises(errors.CrashedError):
            await session.run("two", model="b/m")
        b.play = echo
        await session.run("three", model="b/m")
    assert b.attempts[1].binding is None
    assert texts(b.attempts[1].missed) == ["one", "re: one", "two"]


async def test_a_message_that_no_model_saw_is_kept_but_not_replayed():
    a, b = Puppet(emitting(result=errors.HandshakeError("too old")), id="a"), Puppet(id="b")
    async with host_of(a, b) as host:
        session = host.session("s")
        with pytest.raises(errors.HandshakeError):
            await session.run("one")
        assert (await session.run("one", model="b/m")).thread == "new"
        transcript = await session.transcript()
    assert b.attempts[0].missed == ()
    assert (transcript[0].turn_status, transcript[0].turn_error.kind) == ("failed", "handshake")


async def test_a_lost_thread_is_rebuilt_within_the_budget_with_a_notice():
    histories = []

    async def forgetful(attempt, host):
        histories.append(await host.history())
        await host.bind(Binding("another"))
        host.emit(events.Message("m", "ok"))

    puppet = Puppet()
    async with host_of(puppet, defaults={"contextTokens": 1000}) as host:
        session = host.session("s")
        for n in range(10):
            await session.run(f"{n} " + "word " * 100)
        puppet.play = forgetful
        seen = await events_of(session.stream("again"))
    assert seen[-1].result.thread == "rebuilt"
    assert histories[0][-1].text.startswith("re: 9 ")
    assert 2 <= len(histories[0]) < 20
    (notice,) = of_type(seen, events.Notice)
    assert "cut to fit" in notice.message


async def test_a_summary_stands_for_the_turns_before_it_where_the_host_owns_history():
    histories = []

    async def play(attempt, host):
        histories.append([(entry.role, entry.text) for entry in await host.history()])
        await echo(attempt, host)

    contract = replace(ABLE, history="host", compaction="summary")
    async with host_of(Puppet(play, contract=contract)) as host:
        session, seen = host.session("s"), []
        with pytest.raises(errors.InputError, match="nothing to compact"):
            await session.compact()
        await session.run("one")
        assert (await session.compact(seen.append)).outcome is None
        await session.run("two")
        await session.run("three")
        assert "one" in texts(await session.transcript())
    assert [event.phase for event in of_type(seen, events.Compaction)] == ["started", "finished"]
    assert histories[2] == [("compaction", "the gist"), ("user", "two"), ("assistant", "re: two")]


async def test_a_tool_that_never_finished_has_one_unknown_result():
    play = emitting(events.ToolStarted("t", "exec"), result=errors.CrashedError("gone"))
    async with host_of(Puppet(play)) as host:
        with pytest.raises(errors.CrashedError):
            await host.session("s").run("hi")
        _, tool = await host.session("s").transcript()
    assert (tool.role, tool.call.name, tool.status) == ("tool", "exec", "unknown")


async def test_turns_of_one_session_queue_in_order():
    hold = Hold()
    puppet = Puppet(hold)
    async with host_of(puppet) as host:
        turns = [await host.session("s").start(text) for text in ("hold", "b", "c", "d")]
        assert (await host.session("other").run("x")).text == "re: x"
        await turns[2].interrupt()
        hold.release.set()
        await turns[-1].wait()
        transcript = await host.session("s").transcript()
    assert [attempt.prompt for attempt in puppet.attempts] == ["hold", "x", "b", "d"]
    assert [attempt.missed for attempt in puppet.attempts] == [()] * 4
    assert [entry.text for entry in transcript if entry.turn_status == "interrupted"] == ["c"]


async def test_two_hosts_take_turns_and_reject_sees_the_other():
    hold, second = Hold(), Puppet()
    async with host_of(Puppet(hold)) as host, host_of(second) as other:
        first = await host.session("s").start("hold")
        for rejecting in (host, other):
            with pytest.raises(errors.BusyError):
                await rejecting.session("s").start("no", if_busy="reject")
        queued = await other.session("s").start("two")
        assert second.attempts == []
        hold.release.set()
        await queued.wait()
        transcript = await host.session("s").transcript()
    assert second.attempts[0].binding.revision.startswith(first.id)
    assert texts(transcript) == ["hold", "re: hold", "two", "re: two"]


async def test_a_steer_joins_the_running_turn():
    async def play(attempt, host):
        await puppet.steered.wait()
        host.emit(events.Message("m", f"heard {puppet.steers[-1]}"))

    puppet = Puppet(play)
    async with host_of(puppet) as host:
        turn = await host.session("s").start("one")
        joined = await host.session("s").run("also", if_busy="steer")
        assert (joined.steered, joined.text) == (True, "")
        assert (await turn.wait()).text == "heard also"
        assert not await turn.steer("too late")
        assert texts(await host.session("s").transcript()) == ["one", "also", "heard also"]


async def test_a_steer_that_the_harness_takes_is_recorded_although_its_caller_gave_up():
    class SlowToTake(Puppet):
        async def steer(self, attempt_id, text):
            caller.cancel()
            await gave_up.wait()
            return await super().steer(attempt_id, text)

    async def play(attempt, host):
        await puppet.steered.wait()

    puppet, caller, gave_up = SlowToTake(play), anyio.CancelScope(), anyio.Event()
    async with host_of(puppet) as host:
        turn = await host.session("s").start("one")
        with caller:
            await turn.steer("also")
        gave_up.set()
        with anyio.fail_after(10):
            await turn.wait()
        assert texts(await host.session("s").transcript()) == ["one", "also"]


async def test_a_results_binding_replaces_the_one_that_was_bound():
    puppet = Puppet(emitting(result=AttemptResult(binding=Binding("t", {"ends": 1}))))
    for prompt in ("one", "two"):
        async with host_of(puppet) as host:
            await host.session("s").run(prompt)
    first, second = puppet.attempts
    assert second.binding == Binding("t", {"ends": 1}, revision=first.id)


@pytest.mark.parametrize(
    ("contract", "options"), [(replace(ABLE, steering=False), {}), (ABLE, {"access": "full"})]
)
async def test_a_steer_that_cannot_join_runs_once_as_the_next_turn(contract, options):
    hold = Hold()
    puppet = Puppet(hold, contract=contract)
    async with host_of(puppet) as host:
        await host.session("s").start("hold")
        later = await host.session("s").start("also", if_busy="steer", **options)
        hold.release.set()
        assert (await later.wait()).text == "re: also"
    assert puppet.steers == []


async def test_interrupt_stops_the_running_turn():
    hold = Hold()
    async with host_of(Puppet(hold)) as host:
        assert not await host.session("s").interrupt()
        turn = await host.session("s").start("hold")
        await hold.reached.wait()
        assert await host.session("s").interrupt()
        assert turn.result.status == "interrupted"


async def test_reset_interrupts_tells_every_harness_and_keeps_the_old_text_searchable():
    hold = Hold()
    puppet, unused = Puppet(hold), Puppet(id="unused")
    async with host_of(puppet, unused) as host:
        session = host.session("s")
        assert not await host.session("never").reset()
        turns = [await session.start("hold"), await session.start("queued")]
        await hold.reached.wait()
        assert await session.reset()
        assert [turn.result.status for turn in turns] == ["interrupted"] * 2
        assert (await session.run("fresh")).thread == "new"
        assert texts(await session.transcript()) == ["fresh", "re: fresh"]
        assert texts(await session.transcript(archived=True))[0] == "hold"
        (hit,) = await host.search("hold")
    assert hit.archived
    assert puppet.resets[-1][1].thread == f"thread of {puppet.attempts[0].id}"
    assert unused.resets[-1] == ("s", None)


@pytest.mark.parametrize("clear", ["reset", "delete"])
async def test_a_turn_of_another_host_cannot_bind_after_a_reset(clear):
    hold, second = Hold(), Puppet()
    async with host_of(Puppet(hold)) as host, host_of(second) as other:
        old = await host.session("s").start("hold")
        await hold.reached.wait()
        await getattr(other.session("s"), clear)()
        new = await other.session("s").start("fresh")
        hold.release.set()
        await old.wait()
        await new.wait()
        assert texts(await other.session("s").transcript()) == ["fresh", "re: fresh"]
    assert (second.attempts[0].binding, second.attempts[0].missed) == (None, ())


async def test_delete_leaves_no_trace_on_disk(home):
    async with host_of(Puppet()) as host:
        await host.session("keep").run("aardvark")
        await host.session("s").run("zyzzyva")
        assert await host.session("s").delete()
        assert [info.key for info in await host.sessions()] == ["keep"]
        assert await host.search("zyzzyva") == []
        stored = on_disk(home)
    assert b"aardvark" in stored
    assert b"zyzzyva" not in stored


async def test_set_model_is_stored_and_checked():
    async with host_of(Puppet(), model="puppet/hosts") as host:
        await host.session("s").set_model("puppet/chosen")
        with pytest.raises(errors.InputError):
            await host.session("s").set_model("/")
    async with host_of(Puppet(), model="puppet/hosts") as host:
        session = host.session("s")
        assert (await session.status()).model == "puppet/chosen"
        assert (await session.run("hi")).model == "puppet/chosen"
        await session.set_model(None)
        assert (await session.run("hi")).model == "puppet/hosts"


@pytest.mark.parametrize(("rule", "runtime"), [({}, "a"), ({"runtimeSelection": "session"}, "b")])
async def test_only_the_session_rule_keeps_the_recorded_runtime_until_reset(rule, runtime):
    async with host_of(Puppet(id="a"), Puppet(id="b"), config=rule) as host:
        session = host.session("s")
        await session.run("one", runtime="b")
        assert (await session.run("two")).runtime == runtime
        await session.reset()
        assert (await session.run("three")).runtime == "a"


async def test_fifty_sessions_with_awkward_keys_stay_apart():
    keys = [f"../{n}'; DROP TABLE --\x00 ü" for n in range(50)]
    async with host_of(Puppet()) as host:
        async with anyio.create_task_group() as group:
            for n, key in enumerate(keys):
                group.start_soon(host.session(key).run, str(n))
        for n, key in enumerate(keys):
            assert texts(await host.session(key).transcript()) == [str(n), f"re: {n}"]


async def test_a_steer_queues_behind_a_turn_that_waits_for_another_process():
    async with host_of(Puppet(hold := Hold())) as elsewhere, host_of(Puppet()) as host:
        await elsewhere.session("s").start("hold")
        await host.session("s").start("two")
        steer = await host.session("s").start("three", if_busy="steer")
        hold.release.set()
        assert (await steer.wait()).text == "re: three"


@pytest.mark.parametrize(
    "options", [{"workspace": 123}, {"workspace": ""}, {"images": 5}, {"images": ["a\0"]}]
)
async def test_a_value_of_the_wrong_kind_is_bad_input(options):
    async with host_of(Puppet()) as host:
        with pytest.raises(errors.InputError):
            await host.session("s").run("hi", **options)
        await host.session("s").set_model(None)
        assert await host.sessions() == []
