"""Restarts of each server, an outage for one worker, and a rolling deploy."""

import signal

import anyio
import pytest

import servers
from cluster.machine import until
from cluster.support import (
    MARKS,
    TAKEOVER_SECONDS,
    completed,
    conversation,
    crashed,
    next_request,
    only,
    open_service,
    ran_on,
    restarts,
    stop,
    whole_log,
)
from harness_host import HostError, events
from harness_host.testing import Gate, call, pause, wait

pytestmark = MARKS


@pytest.fixture
def own_server(server):
    with {"postgres": servers.Postgres, "temporal": servers.Temporal}[server]() as started:
        yield started


@pytest.mark.parametrize(
    ("server", "how"),
    [("postgres", signal.SIGINT), ("postgres", signal.SIGQUIT), ("temporal", signal.SIGKILL)],
    ids=["postgres-stopped", "postgres-crashed", "temporal-killed"],
)
async def test_a_restart_of_a_server_ends_no_turn_and_loses_none(
    home, postgres_url, temporal, server, own_server, how
):
    url = own_server.url() if server == "postgres" else postgres_url
    address = (own_server if server == "temporal" else temporal).address
    async with open_service(home, url, address) as service:
        await service.worker("ann")
        end = Gate()
        running = await service.submit_ticking("running", "Tick", wait(end))
        queued = await service.submit("running", "Next", call("mark", name="queued"))
        await service.worker("bob")
        waiting = await service.submit("waiting", "Refund", call("refund", order=7))
        request = await next_request(waiting)
        ending, gate = await service.submit_gated("ending", "End", call("mark", name="ending"))
        behind = await service.submit("ending", "Behind", call("mark", name="behind"))

        own_server.stop(how)
        gate.open()  # This turn wants to act, and to end, while the server is away.
        await anyio.sleep(2)
        own_server.start()

        new = await service.submit("new", "New", call("mark", name="new"))
        for turn in (ending, behind, new):
            await completed(turn)
        # Any time limit that the outage set off has passed by then.
        await service.wait_ticking(TAKEOVER_SECONDS)
        assert (await running.state(), await queued.state()) == ("running", "queued")
        assert await service.host.answer(request.id, True)
        end.open()
        for turn in (running, queued, waiting, ending, behind, new):
            await completed(turn)
            assert restarts(await whole_log(turn)) == 0
        marks = sorted(name for name, _ in service.ledger())
        assert marks == ["behind", "ending", "new", "queued", "refund-7"]


@pytest.mark.parametrize("server", ["postgres"])
async def test_an_outage_longer_than_the_lease_loses_no_turn(home, temporal, own_server):
    async with open_service(home, own_server.url(), temporal.address) as service:
        worker = await service.worker("ann")
        acted = await service.submit_ticking("acted", "Tick", wait(Gate()))
        queued = await service.submit("acted", "Next", call("mark", name="queued"))
        unbegun = await service.submit_held("unbegun", "Go", "ann", call("mark", name="unbegun"))
        waiting = await service.submit("waiting", "Refund", call("refund", order=7))
        request = await next_request(waiting)

        own_server.stop()
        with pytest.raises(HostError, match=own_server.address) as refusal:
            await service.submit("new", "Refused")
        assert refusal.value.kind == "storage"
        await until(lambda: "lost its lease" in worker.stderr)
        service.release("ann")
        own_server.start()

        await crashed(acted)
        assert await service.host.answer(request.id, True)
        for turn in (queued, unbegun, waiting):
            await ran_on(worker, turn)
        assert sorted(name for name, _ in service.ledger()) == ["queued", "refund-7", "unbegun"]
        assert await service.host.session("new").transcript() == []
        assert servers.PASSWORD not in f"{refusal.value}{service.cluster.report()}"


async def test_a_turn_outlasts_a_short_freeze_a_short_cut_and_a_long_one_from_temporal(service):
    worker, end = await service.worker("ann"), Gate()
    turn = await service.submit_ticking("s", "Tick", wait(end), call("mark", name="first"))
    queued = await service.submit("s", "Next", call("mark", name="next"))
    await service.worker("bob")

    worker.freeze()
    await service.wait_ticking(4)
    worker.thaw()
    await service.wait_ticking(2)
    service.machine("ann").cut("postgres", "temporal")
    await service.wait_ticking(3)
    service.machine("ann").mend("postgres")
    await service.wait_ticking(TAKEOVER_SECONDS)
    assert (await turn.state(), await queued.state()) == ("running", "queued")
    end.open()

    await ran_on(worker, turn)
    await completed(queued)
    assert restarts(await whole_log(turn)) == 0
    assert service.ledger() == [("first", "ann"), ("next", "bob")]


@pytest.mark.parametrize("engine", ["temporal", "postgres"])
async def test_a_rolling_deploy_loses_no_turn(service):
    workers = {name: await service.worker(name) for name in ("ann", "bob")}
    waiting = await service.submit("waiting", "Refund", call("refund", order=7))
    request = await next_request(waiting)
    prompts, deployed = {"a": [], "b": [], "c": []}, anyio.Event()

    async def submit(key):
        prompts[key].append(prompt := f"{key}-{len(prompts[key])}")
        return await service.submit(key, prompt, pause(0.3), call("mark", name=prompt))

    async def chat(key):
        """Always has one turn queued behind the one that runs."""
        turn = await submit(key)
        while turn:
            following = None if deployed.is_set() else await submit(key)
            await completed(turn)
            assert len(only(events.ToolStarted, await whole_log(turn))) == 1
            turn = following

    async def more_turns():
        count = len(service.ledger())
        await until(lambda: len(service.ledger()) >= count + len(prompts))

    async with anyio.create_task_group() as users:
        for key in prompts:
            users.start_soon(chat, key)
        await more_turns()
        # One is replaced where it stands, and the other by a new machine.
        for old, new in (("ann", "ann"), ("bob", "cat")):
            await stop(workers[old])
            await service.worker(new)
            await more_turns()
        deployed.set()

    assert await service.host.answer(request.id, True)
    await completed(waiting)
    marks = [name for name, _ in service.ledger()]
    assert marks.count("refund-7") == 1
    for key, sent in prompts.items():
        assert [name for name in marks if name.startswith(f"{key}-")] == sent
        assert service.requests_for(sent[-1])[-1].texts == conversation(*sent)
