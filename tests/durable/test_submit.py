"""Submitting turns, and the workers that run them."""

import logging
import math

import anyio
import msgspec
import pytest

from durable.support import client, kinds, log_of, on_disk, refund_tool, until, worker
from each_store import ON_EACH_STORE, sqlite_only
from harness_host import DEFER, Media, errors, events
from harness_protocol import AttemptResult
from puppet import Hold, Puppet, echo, emitting, host_of

pytestmark = ON_EACH_STORE

PICTURE = Media(b"\x89PNG a picture", "image/png")


class Verdict(msgspec.Struct):
    ok: bool


async def test_only_a_worker_runs_a_submitted_turn_and_any_host_gets_its_whole_result():
    play = emitting(
        events.ToolFinished("t", output="drawn", media=(PICTURE,)),
        events.Usage(3, 4),
        events.Message("m", '{"ok": true}'),
    )
    async with host_of(idle := Puppet()) as web:
        turn = await web.session("s").submit("hi", output=Verdict)
        status = await turn.status()
        assert (status.state, idle.attempts) == ("queued", [])
        assert "none is running" in status.waits_for
        async with worker(play):
            assert (await turn.wait()).output == Verdict(True)
    async with client() as later:
        result = (await later.turn(turn.id)).result
    assert (result.text, result.output, result.media) == ('{"ok": true}', {"ok": True}, (PICTURE,))
    assert (result.usage.output_tokens, result.runtime) == (4, "puppet")


async def test_the_turns_options_win_and_the_workers_fill_the_gaps(workspace, monkeypatch):
    (workspace / "a.png").write_bytes(PICTURE.data)
    monkeypatch.chdir(workspace)
    async with client(access="full") as web:
        first = await web.session("s").submit(
            "a", workspace=".", images=["a.png"], timeout=math.inf
        )
    async with client() as web:
        second = await web.session("s").submit("b", model="puppet/named")
    (workspace / "a.png").unlink()
    monkeypatch.chdir("/")
    options = {"access": "workspace-write", "workspace": "/usr", "model": "puppet/own"}
    async with worker(puppet := Puppet(), **options) as host:
        for turn in (first, second):
            await (await host.turn(turn.id)).wait()
    assert [(a.access, a.workspace, a.route.model) for a in puppet.attempts] == [
        ("full", str(workspace), "own"),
        ("workspace-write", "/usr", "named"),
    ]
    assert puppet.attempts[0].images[0].data == PICTURE.data


async def test_several_workers_run_each_turn_once_and_each_session_in_order():
    async def play(attempt, host):
        ran.setdefault(attempt.session, []).append(int(attempt.prompt))
        await echo(attempt, host)

    ran = {}
    async with client() as web, worker(play, concurrency=2), worker(play), worker(play):
        turns = [await web.session(f"s{n % 4}").submit(str(n)) for n in range(24)]
        assert [(await turn.wait()).text for turn in turns] == [f"re: {n}" for n in range(24)]
    assert ran == {f"s{k}": list(range(k, 24, 4)) for k in range(4)}


async def test_a_worker_runs_no_more_turns_at_once_than_its_concurrency():
    async with worker(hold := Hold(), concurrency=1) as host:
        first = await host.session("a").submit("hold")
        await hold.reached.wait()
        second = await host.session("b").submit("hi")
        assert (await host.session("c").run("not submitted")).status == "completed"
        assert (await second.status()).waits_for == "a free worker"
        hold.release.set()
        assert [(await turn.wait()).status for turn in (first, second)] == ["completed"] * 2


async def test_one_key_gives_one_turn_from_any_host_and_in_any_way():
    async def submit(host):
        ids.add((await host.session("s").submit("hi", idempotency_key="k")).id)

    ids = set()
    async with client() as one, host_of(own := Puppet()) as two, worker(puppet := Puppet()):
        async with anyio.create_task_group() as group:
            for host in (one, two) * 3:
                group.start_soon(submit, host)
        session = two.session("s")
        assert (await session.run("hi", idempotency_key="k")).text == "re: hi"
        await session.reset()
        ids.add((await session.start("hi", idempotency_key="k", if_busy="reject")).id)
        async with session.stream("hi", idempotency_key="k") as turn:
            assert kinds([event async for event in turn]) == [
                "turn_started",
                "message",
                "turn_ended",
            ]
        again = await session.submit("hi", idempotency_key="k")
        assert ({*ids, turn.id}, again.result.text) == ({again.id}, "re: hi")
        assert (len(puppet.attempts), own.attempts) == (1, [])
        assert (await one.session("other").submit("hi", idempotency_key="k")).id != again.id


@pytest.mark.parametrize("way", ["submit", "run", "start"])
async def test_a_key_with_another_prompt_is_refused_and_stores_nothing(way):
    async with client() as host:
        session = host.session("s")
        await session.run("hi", idempotency_key="k")
        with pytest.raises(errors.InputError, match="another prompt"):
            await getattr(session, way)("bye", idempotency_key="k")
        assert [entry.text for entry in await session.transcript()] == ["hi", "re: hi"]


async def test_leaving_the_stream_of_a_repeat_does_not_stop_the_first():
    async with host_of(Puppet(hold := Hold())) as host:
        first = await host.session("s").start("hold", idempotency_key="k")
        async with host.session("s").stream("hold", idempotency_key="k") as repeat:
            assert (await anext(repeat)).turn_id == first.id
        hold.release.set()
        assert (await first.wait()).status == "completed"


@pytest.mark.parametrize("way", ["submit", "start"])
async def test_a_turn_that_is_rejected_as_busy_keeps_its_key_free(way):
    async with worker(hold := Hold()) as host:
        first, send = await host.session("s").submit("hold"), getattr(host.session("s"), way)
        await hold.reached.wait()
        with pytest.raises(errors.BusyError):
            await send("hi", idempotency_key="k", if_busy="reject")
        hold.release.set()
        await first.wait()
        turn = await send("hi", idempotency_key="k", if_busy="reject")
        assert (await turn.wait()).text == "re: hi"


async def test_a_submit_that_steers_does_so_once_for_its_key():
    async with client() as web, worker(puppet := Puppet(hold := Hold())):
        session = web.session("s")
        first = await session.submit("hold")
        await hold.reached.wait()
        for _ in range(2):
            joined = await session.submit("also", if_busy="steer", idempotency_key="k")
            assert joined.result.steered
        apart = await session.submit("apart", if_busy="steer", access="full")
        hold.release.set()
        assert ((await apart.wait()).text, await first.state()) == ("re: apart", "ended")
        texts = [entry.text for entry in await session.transcript()]
    assert (puppet.steers, texts) == (["also"], ["hold", "also", "re: hold", "apart", "re: apart"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": [refund_tool([])]}, "cannot take tools"),
        ({"approve": lambda request: True}, "cannot take approve"),
        ({"ask": DEFER}, "cannot take ask"),
        ({"instructions": print}, "must be a string"),
        ({"output": print}, "output must be"),
        ({"idempotency_key": 7}, "must be a string"),
        ({"idempotency_key": ""}, "is empty"),
    ],
)
async def test_a_submit_that_is_not_sound_data_is_refused_and_stores_nothing(options, cause):
    async with client() as host:
        with pytest.raises(errors.InputError, match=cause):
            await host.session("s").submit("hi", **options)
        assert await host.sessions() == []


@sqlite_only  # If machines share the store, only the worker needs to have it.
async def test_a_submit_with_no_such_workspace_is_refused_and_stores_nothing():
    async with client() as host:
        with pytest.raises(errors.InputError, match="not a directory"):
            await host.session("s").submit("hi", workspace="/no/such/place")
        assert await host.sessions() == []


async def test_code_given_to_the_session_is_refused_but_the_hosts_own_is_the_workers():
    async with client(tools=[refund_tool([])], approve=DEFER) as host:
        assert await (await host.session("s").submit("hi")).state() == "queued"
        with pytest.raises(errors.InputError, match="cannot take approve"):
            await host.session("s", approve=DEFER).submit("hi")


async def test_bad_arguments_are_input_errors():
    async with client() as host:
        turn = await host.session("s").start("hi")
        for call in (
            lambda: host.turn("nope"),
            lambda: host.turn(7),
            lambda: host.work(0),
            lambda: host.aclose(drain=-1),
            lambda: host.run("hi", idempotency_key="k"),
            lambda: anext(turn.events(after="3")),
        ):
            with pytest.raises(errors.InputError):
                await call()


async def test_a_turn_that_the_worker_refuses_ends_and_the_next_one_runs():
    async with worker(echo) as host:
        refused = await host.session("s").submit("a", runtime="absent")
        following = await host.session("s").submit("b")
        with pytest.raises(errors.SelectionError, match="absent"):
            await refused.wait()
        assert kinds(await log_of(refused)) == ["turn_started", "turn_ended"]
        assert (await following.wait()).text == "re: b"


async def test_a_direct_turn_waits_behind_submitted_ones_unless_no_worker_would_run_them():
    async with client() as web:
        session = web.session("s")
        early = await session.submit("hold")
        await session.run("overtakes")
        async with worker(hold := Hold()):
            await hold.reached.wait()
            await session.submit("second")
            last = await session.start("last")
            assert (await last.status()).waits_for.startswith(f"turn {early.id}")
            hold.release.set()
            await last.wait()
        said = [entry.text for entry in await session.transcript() if entry.role == "user"]
    assert said == ["overtakes", "hold", "second", "last"]


async def test_a_large_message_and_a_large_result_arrive_whole():
    prompt, picture = "é\0 " * 700_000, Media(PICTURE.data * 100_000, "image/png")
    async with client() as web, worker(puppet := Puppet()):
        turn = await web.session("s").submit(prompt, images=[picture])
        is_whole = (await turn.wait()).text == f"re: {prompt}"
    assert (is_whole, puppet.attempts[0].images == (picture,)) == (True, True)


async def test_a_key_in_a_submitted_turn_is_not_stored(home):
    config = {"models": {"providers": {"puppet": {"apiKey": "sk-very-secret"}}}}
    async with client(config=config) as web:
        await web.session("s").submit("sk-very-secret", instructions="use sk-very-secret")
        assert b"sk-very-secret" not in on_disk(home)


async def test_time_in_line_does_not_count_against_a_submitted_turns_timeout():
    async with worker(hold := Hold()) as host:
        slow = await host.session("s").submit("hold", timeout=0.3)
        quick = await host.session("s").submit("hold", timeout=0.2)
        with pytest.raises(errors.TurnTimeoutError):
            await slow.wait()
        await until(quick, events.TurnStarted)
        with pytest.raises(errors.TurnTimeoutError):
            await quick.wait()
    assert (hold.reached.is_set(), quick.result.runtime) == (True, "puppet")


async def test_a_drain_lets_running_turns_finish_and_leaves_the_queued_ones():
    async with client() as web:
        async with worker(hold := Hold()) as host, anyio.create_task_group() as group:
            running, queued = [await web.session("s").submit(text) for text in ("hold", "next")]
            await hold.reached.wait()
            group.start_soon(host.aclose, 60)
            await anyio.wait_all_tasks_blocked()
            with pytest.raises(RuntimeError, match="closed"):
                await host.run("too late")
            hold.release.set()
        assert ((await running.wait()).status, await queued.state()) == ("completed", "queued")
        async with worker(echo):
            assert (await queued.wait()).text == "re: next"


async def test_readers_in_a_closing_host_see_the_ends_of_its_last_turns():
    async def read():
        ends.append((await log_of(await host.turn(turn.id)))[-1].result.status)

    ends = []
    async with worker(hold := Hold()) as host, anyio.create_task_group() as group:
        turn = await host.session("s").submit("hold")
        await hold.reached.wait()
        for _ in range(20):
            group.start_soon(read)
        while sum(1 + len(call.waiting) for call in host._tracker._pages._open.values()) < 20:
            await turn.state()
        await host.aclose()
    assert ends == ["interrupted"] * 20


async def test_a_turn_that_outlasts_the_drain_is_interrupted():
    async with client() as web, worker(hold := Hold()) as host:
        turn = await web.session("s").submit("hold")
        await hold.reached.wait()
        await host.aclose(drain=0.05)
        assert (await turn.wait()).status == "interrupted"


async def test_a_turn_whose_prompt_never_went_out_stays_for_the_next_worker():
    class Slow(Puppet):
        async def negotiate(self):
            reached.set()
            await anyio.sleep_forever()

    reached = anyio.Event()
    async with client() as web:
        async with worker(Slow()):
            turn = await web.session("s").submit("hi")
            await reached.wait()
        assert await turn.state() == "queued"
        async with worker(echo):
            assert (await turn.wait()).text == "re: hi"
        assert kinds(await log_of(turn)).count("turn_started") == 1
        assert (await web.session("s").status()).turns == 1


async def test_work_returns_when_the_host_has_closed_and_a_wait_then_raises():
    async def wait():
        with pytest.raises(RuntimeError, match="closed"):
            await elsewhere.wait()

    async with host_of(Puppet(Hold())) as other, client() as host:
        elsewhere = await host.turn((await other.session("s").start("hold")).id)
        async with anyio.create_task_group() as group:
            group.start_soon(host.work)
            group.start_soon(wait)
            await anyio.wait_all_tasks_blocked()
            await host.aclose()


async def test_a_worker_with_a_store_that_it_cannot_use_says_so():
    async with client(state_dir="/dev/null/state") as host:
        with pytest.raises(errors.StorageError, match="HARNESS_HOST_HOME"):
            await host.work()


async def test_usage_goes_to_each_model_that_was_tried(caplog):
    async def play(attempt, host):
        host.emit(events.Usage(input_tokens=10, cost_usd=0.25))
        if attempt.route.model == "m1":
            return errors.OverloadedError("busy").as_result(replay_safe=True)
        await echo(attempt, host)
        return AttemptResult()

    model = {"primary": "puppet/m1", "fallbacks": ["puppet/m2"]}
    with caplog.at_level(logging.ERROR):
        async with worker(play, defaults={"model": model}) as host:
            result = await (await host.session("s").submit("hi")).wait()
            used = await host.usage()
    assert (result.usage.cost_usd, caplog.text) == (0.5, "")
    assert {model: each.input_tokens for model, each in used.items()} == {
        "puppet/m1": 10,
        "puppet/m2": 10,
    }
