"""A session's workflow: it runs every turn in order, whatever made that turn ready."""

import anyio
import pytest

from durable.support import parked, refund_tool, refunding, until
from harness_host import DEFER, errors, events
from puppet import Hold, Puppet, echo
from temporal.support import KEY, activities, of_kind, outcomes, prompts, readable, workflow_of

pytestmark = [pytest.mark.anyio, pytest.mark.cluster]
once = pytest.mark.parametrize("anyio_backend", ["asyncio"])


async def test_turns_run_in_order_with_one_unretried_activity_each(fleet):
    puppet = Puppet(hold := Hold())
    async with fleet.host() as web, fleet.worker(puppet) as worker:
        session, texts = web.session(KEY), ["hold", "private 1", "private 2"]
        turns = [await session.submit(texts[0])]
        await hold.reached.wait()
        turns += [await session.submit(text) for text in texts[1:]]
        hold.release.set()
        assert [(await turn.wait()).text for turn in turns] == [f"re: {text}" for text in texts]
        history = await fleet.history(await workflow_of(web))
        own_queue = f"turns/{worker._store.node}"
    assert prompts(puppet) == texts
    assert activities(history) == [("run_turn", queue) for queue in ("turns", own_queue, own_queue)]
    scheduled = of_kind(history, "activityTaskScheduled")
    assert {each["retryPolicy"]["maximumAttempts"] for each in scheduled} == {1}
    assert turns[0].id in readable(history)
    fleet.keep("in-order", history)


@once
async def test_a_parked_turn_has_no_workflow_and_an_answer_starts_one(fleet, monkeypatch):
    monkeypatch.setattr("harness_host._temporal._engine.IDLE_SECONDS", 0.2)
    options = {"tools": [refund_tool(ran := [])], "approve": DEFER, "park": 0}
    async with fleet.host() as web, fleet.worker(refunding, **options):
        turn = await web.session(KEY).submit("private 7")
        request = await until(turn, events.ApprovalRequested)
        history = await fleet.history(await workflow_of(web), "workflowExecutionCompleted")
        assert await turn.state() == "waiting"
        async with fleet.host(node="brief") as brief:  # It closes before it has even connected.
            assert await brief.answer(request.id, True)
        assert "order 7 is refunded" in (await turn.wait()).text
    assert ran == [7]
    fleet.keep("idle", history)


@once
@pytest.mark.parametrize("way", ["interrupt", "rewind", "reset"])
async def test_a_turn_runs_when_the_parked_one_in_its_way_is_gone(fleet, way):
    async def submit_behind(argument):
        """A rewind or a reset stops all the turns that it finds, so ours comes after its look."""
        delattr(part, method)
        later.append(await session.submit("next"))
        await fleet.history(workflow, "timerStarted", count=2)  # It has found nothing to run.
        return await getattr(part, method)(argument)

    options, later = {"tools": [refund_tool([])], "approve": DEFER, "park": 0}, []
    async with fleet.host() as web, fleet.worker(refunding, **options):
        session, workflow = web.session(KEY), await workflow_of(web)
        await parked(web, first := await session.submit("refund 7"))
        await fleet.history(workflow, "timerStarted")
        part, method = (
            (web._tracker, "look") if way == "rewind" else (web._store.inbox, "interrupt")
        )
        setattr(part, method, submit_behind)
        ways = {"interrupt": first.interrupt, "rewind": lambda: session.rewind(first.id)}
        await ways.get(way, session.reset)()
        assert (await later[0].wait()).text == "next"


@once
async def test_a_turn_waits_for_one_that_a_host_with_no_engine_runs(fleet):
    hold, puppet = Hold(), Puppet()
    plain = fleet.host(hold, node="plain", config=fleet.config(engine=False))
    async with plain, fleet.host() as web, fleet.worker(puppet):
        await plain.session(KEY).start("hold")
        await hold.reached.wait()
        turn = await web.session(KEY).submit("private")
        while len(activities(await fleet.history(await workflow_of(web)))) < 2:
            await anyio.sleep(0.1)
        assert not puppet.attempts
        hold.release.set()
        await turn.wait()
        history = await fleet.history(await workflow_of(web), "timerStarted")
    assert activities(history) == [("run_turn", "turns"), ("settle", "control")]
    fleet.keep("behind-a-run", history)


@once
async def test_a_repeat_of_an_idempotency_key_signals_again(fleet):
    plain = fleet.host(config=fleet.config(engine=False))
    async with plain, fleet.host() as web, fleet.worker() as worker:
        await (await web.session("other").submit("so that the first sweep is over")).wait()
        stored = await plain.session(KEY).submit("hello", idempotency_key="k")
        repeat = await web.session(KEY).submit("hello", idempotency_key="k")
        assert (repeat.id, (await repeat.wait()).text) == (stored.id, "re: hello")
        assert (await worker._engine.status()).schedule == "running"


@once
@pytest.mark.parametrize("waits", [3600, 0], ids=["the worker waits", "the submitter repeats"])
async def test_a_turn_runs_although_its_signal_came_before_its_commit(fleet, waits, monkeypatch):
    async def slowly(*arguments):
        while not looks or (not waits and not outcomes(await fleet.history(workflow))):
            await anyio.sleep(0.05)
        await submit(*arguments)

    async def counted(ids):
        looks.append(found := await find(ids))
        return found

    for module in ("_engine", "_lookup"):
        monkeypatch.setattr(f"harness_host._temporal.{module}.COMMIT_SECONDS", waits)
    async with fleet.host() as web, fleet.worker() as worker:
        workflow, looks = await workflow_of(web), []
        submit, find = web._store.turns.submit, worker._store.turns.find
        web._store.turns.submit, worker._store.turns.find = slowly, counted
        assert (await (await web.session(KEY).submit("hello")).wait()).text == "re: hello"
        signals = of_kind(await fleet.history(workflow), "workflowExecutionSignaled")
    assert (looks[0], len(signals)) == ({}, 1 if waits else 2)


@once
async def test_a_large_turn_runs_although_a_worker_saw_it_half_stored(fleet, monkeypatch):
    async def add_slowly(*arguments):
        claim = await add(*arguments)
        await fleet.history(workflow, "activityTaskCompleted", 2)
        return claim

    for module in ("_engine", "_lookup"):  # So the submitter does not signal again.
        monkeypatch.setattr(f"harness_host._temporal.{module}.COMMIT_SECONDS", 3600)
    async with fleet.host() as web, fleet.worker():
        await (await web.session(KEY).submit("first")).wait()
        await fleet.history(workflow := await workflow_of(web), "activityTaskCompleted")
        add, web._store.turns.add = web._store.turns.add, add_slowly
        turn = await web.session(KEY).submit("large " * 10_000)
        assert (await turn.wait()).status == "completed"


@once
async def test_the_schedule_finds_a_turn_that_was_never_signalled(fleet, sweeps):
    async def first_sweep(client):
        info = (await client.get_schedule_handle(status.schedule_id).describe()).info
        handle = client.get_workflow_handle(info.recent_actions[0].action.workflow_id)
        await handle.result()
        return (await handle.fetch_history()).to_json_dict()

    async with fleet.host(config=fleet.config(engine=False)) as plain, fleet.worker() as worker:
        for text in ("private 1", "private 2"):  # A worker also sweeps once as it starts.
            assert (await (await plain.session(KEY).submit(text)).wait()).text == f"re: {text}"
        status = await worker._engine.status()
        fleet.keep("sweep", await fleet.ask(first_sweep))
    assert (status.pollers, status.schedule) == (1, "running")


@once
async def test_a_schedule_that_has_gone_is_made_again(fleet, sweeps, monkeypatch):
    monkeypatch.setattr("harness_host._temporal._pollers.SWEEP_SECONDS", 0.5)
    async with fleet.host(config=fleet.config(engine=False)) as plain, fleet.worker() as worker:
        await (await plain.session(KEY).submit("first")).wait()
        schedule = (await worker._engine.status()).schedule_id
        await fleet.ask(lambda client: client.get_schedule_handle(schedule).delete())
        for text in ("second", "third"):  # One sweep may have been under way.
            await (await plain.session(KEY).submit(text)).wait()


@once
async def test_no_signal_is_lost_as_a_workflow_ends(fleet, monkeypatch):
    monkeypatch.setattr("harness_host._temporal._engine.IDLE_SECONDS", 0.001)

    async def talk(key):
        for number in range(12):
            await (await web.session(key).submit(str(number))).wait()
            await anyio.sleep(number / 50)  # So that signals come at all points of the ending.

    async with fleet.host() as web, fleet.worker(puppet := Puppet()):
        async with anyio.create_task_group() as group:
            for key in "abc":
                group.start_soon(talk, key)
        await fleet.history(await workflow_of(web, "a"), "workflowExecutionCompleted")
    assert len(puppet.attempts) == 36


@once
async def test_a_busy_workflow_continues_as_new_and_loses_no_turn(fleet, monkeypatch):
    monkeypatch.setattr("harness_host._temporal._engine.MOST_EVENTS", 8)
    texts = [f"private {number}" for number in range(12)]
    async with fleet.host() as web, fleet.worker(puppet := Puppet()):
        for text in texts[:6]:
            await (await web.session(KEY).submit(text)).wait()
        await [await web.session(KEY).submit(text) for text in texts[6:]][-1].wait()
        runs = await fleet.histories(await workflow_of(web))
    assert prompts(puppet) == texts
    assert len(runs) >= 6
    assert of_kind(runs[1], "workflowExecutionContinuedAsNew")
    fleet.keep("continued", runs[1])


@once
async def test_a_session_that_is_deleted_and_used_again_runs_its_new_turn(fleet):
    async with fleet.host() as web, fleet.worker():
        session = web.session(KEY)
        await (await session.submit("old")).wait()
        await session.fork("copy")  # Its turn now stands in for the deleted one.
        await session.delete()
        assert (await (await session.submit("new")).wait()).text == "re: new"


@once
async def test_two_stores_and_two_queues_in_one_namespace_keep_apart(fleet, postgres):
    with postgres.database() as url:
        configs = [fleet.config(), fleet.config(url=url), fleet.config(taskQueue=fleet.queue + "2")]
        puppets = [Puppet(), Puppet()]
        async with (
            fleet.worker(puppets[0], config=configs[0]) as first,
            fleet.worker(puppets[1], config=configs[1], node="b") as second,
            fleet.host(config=configs[2]) as third,
        ):
            for number in range(4):
                for host in (first, second):
                    await (await host.session(f"{number}").submit(host._store.location)).wait()
            assert len({await workflow_of(host) for host in (first, second, third)}) == 3
            assert prompts(puppets[1]) == [second._store.location] * 4


@once
@pytest.mark.parametrize("key", ["k" * 1024, "nul\0 '%/ \N{GRINNING FACE}"], ids=["long", "odd"])
async def test_any_session_key_will_do(fleet, key):
    async with fleet.worker() as host:
        assert (await (await host.session(key).submit("hello")).wait()).text == "re: hello"


@once
async def test_no_failure_of_a_turn_or_a_worker_reaches_temporal(fleet, monkeypatch, caplog):
    from harness_host._temporal._dispatch import Dispatcher

    async def play(attempt, host):
        await echo(attempt, host)
        raise ValueError("private trouble")

    async def fail_in_store(*_, **__):
        del worker._store.turns.take
        raise errors.StorageError("private store trouble")

    async def fail_in_activity(*arguments):
        if bugs:
            raise bugs.pop() from OSError("private cause")
        return await run_turn(*arguments)

    run_turn, bugs = Dispatcher.run_turn, [ValueError("private bug")]
    monkeypatch.setattr(Dispatcher, "run_turn", fail_in_activity)
    config = fleet.config(apiKey="private-api-key", tls=False)
    async with fleet.host(config=config) as web, fleet.worker(play, config=config) as worker:
        worker._store.turns.take = fail_in_store
        with pytest.raises(errors.HostError, match="private trouble"):
            await (await web.session(KEY).submit("private prompt")).wait()
        while len(outcomes(history := await fleet.history(await workflow_of(web)))) < 2:
            await anyio.sleep(0.1)
    assert [each["failure"]["message"] for each in of_kind(history, "activityTaskFailed")] == [
        "ValueError"
    ]
    assert outcomes(history) == ["failed", "idle"]
    assert "private store trouble" in caplog.text
    fleet.keep("failures", history)


@once
async def test_an_operators_cancel_ends_the_workflow_and_not_the_turn(fleet):
    async with fleet.host() as web, fleet.worker(hold := Hold()):
        turn = await web.session(KEY).submit("hold")
        await hold.reached.wait()
        workflow = await workflow_of(web)
        await fleet.ask(lambda client: client.get_workflow_handle(workflow).cancel())
        history = await fleet.history(workflow, "workflowExecutionCanceled")
        following = await web.session(KEY).submit("next")
        hold.release.set()
        assert [(await each.wait()).status for each in (turn, following)] == ["completed"] * 2
    fleet.keep("cancelled", history)
