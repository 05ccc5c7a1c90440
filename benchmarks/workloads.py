"""One sample on a stand-in: `python workloads.py WORKLOAD CLIENT URL COMMAND...` prints it.

Little is imported up here, since start-up time and memory are among the things measured.
"""

import json
import sys
import time
from functools import partial

import clients

BEGAN = time.perf_counter()


def resident_mib():
    with open("/proc/self/status") as status:
        return next(int(row.split()[1]) for row in status if row.startswith("VmRSS")) / 1024


async def seconds_for(turn, prompt="hi"):
    began = time.perf_counter()
    await turn(prompt)
    return time.perf_counter() - began


async def median_ms(turn, count):
    times = sorted([await seconds_for(turn) for _ in range(count)])
    return times[count // 2] * 1000


async def warm(converse):
    turn = await converse()
    await turn("hi")
    return turn


async def cpu_per_event(client, prompt, count):
    async with client() as converse:
        turn = await warm(converse)
        began = time.process_time()
        read = await turn(prompt.format(count))
        spent = time.process_time() - began
    assert read == count, f"{read} of {count} deltas were delivered one by one"
    return {"value": spent / count * 1e6}


async def flood(client):
    # At its speed the async client would take half a minute over the full flood.
    count = 20_000 if client.func is clients.sdk_async else 200_000
    return await cpu_per_event(client, "deltas {}", count)


async def paced(client):
    return await cpu_per_event(client, "paced {} 1", 2000)


async def start(client):
    async with client() as converse:
        await warm(converse)
        return {"value": (time.perf_counter() - BEGAN) * 1000, "memory": resident_mib()}


async def crowd(client):
    import asyncio

    async with client() as converse:
        turns = [await warm(converse) for _ in range(100)]
        began = time.perf_counter()
        read = await asyncio.gather(*(turn("deltas 1000") for turn in turns))
        return {"value": sum(read) / (time.perf_counter() - began)}


async def beside_waiting(client):
    import asyncio
    import threading

    async with client() as converse:
        turn = await warm(converse)
        alone, threads = await median_ms(turn, 101), threading.active_count()
        waiting = [asyncio.create_task((await converse())("sleep 600")) for _ in range(499)]
        await warm(converse)  # It starts behind them all.
        await asyncio.sleep(1)
        assert not any(task.done() for task in waiting)
        beside = await median_ms(turn, 101)
        grown = threading.active_count() - threads
        for task in waiting:
            task.cancel()
        await asyncio.wait(waiting)
    return {"value": beside, "base": alone, "threads": grown}


async def stalled(client):
    import asyncio

    async def stall():
        await asyncio.sleep(5)
        grown.append(resident_mib() - before)
        raise TimeoutError  # Reading the rest would only take time.

    async with client() as converse:
        turn, grown = await warm(converse), []
        before = resident_mib()
        await asyncio.gather(turn("deltas 200000", stall), return_exceptions=True)
    return {"value": grown[0]}


async def tool(client):
    async with client(with_tool=True) as converse:
        return {"value": await seconds_for(await warm(converse), "tools 2000") / 2000 * 1e6}


async def long_session(client):
    async with client() as converse:
        short, long = await converse(), await converse()
        for turn, count in ((long, 10_000), (short, 10)):
            for _ in range(count):
                await turn("hi")
        return {"base": await median_ms(short, 21), "value": await median_ms(long, 21)}


async def search(_):
    import random

    from harness_host import Host, Manifest, Plugin, events
    from harness_protocol import AttemptResult, Contract, Harness, Support

    words, chance = [f"word{n}" for n in range(20_000)], random.Random(1)

    class Talker(Harness):
        id, contract = "talker", Contract(access=("read-only",))

        def supports(self, route, *, pinned):
            return Support(pinned)

        async def run(self, attempt, host):
            for n in range(99):
                text = " ".join(["the", "order", *chance.choices(words, k=20)])
                host.emit(events.Message(str(n), text, "commentary"))
            return AttemptResult()

    async def look(_):
        for query in ("order", "word17", "the word4242", "word1 word2", "absent"):
            await host.search(query)

    plugin = Plugin("talker", Manifest(), lambda api: api.register_harness(Talker()))
    times = []
    async with Host({}, plugins=[plugin], runtime="talker") as host:
        for turns in (100, 900):
            for n in range(turns):
                await host.session(str(n % 50)).run("talk")
            times.append(await median_ms(look, 21) / 5)
    return {"base": times[0], "value": times[1]}


async def idle_worker(_):
    import asyncio

    from harness_host import DEFER, Host, Manifest, Plugin, events
    from harness_protocol import Approval, AttemptResult, Contract, Harness, Support

    ended, parked, seconds = 3000, 300, 10

    class Asker(Harness):
        id, contract = "asker", Contract(access=("read-only",))

        def supports(self, route, *, pinned):
            return Support(pinned)

        async def run(self, attempt, host):
            if attempt.prompt == "ask":
                await host.approve(Approval(tool="exec", arguments={"command": "git push"}))
            host.emit(events.Message("answer", "done"))
            return AttemptResult()

    async def talk(session):
        for _ in range(ended // parked):
            await (await session.submit("talk")).wait()
        async for _, event in (await session.submit("ask")).events():
            if isinstance(event, events.ApprovalRequested):
                return

    plugin = Plugin("asker", Manifest(), lambda api: api.register_harness(Asker()))
    new_host = partial(Host, {}, plugins=[plugin], runtime="asker", approve=DEFER)
    async with new_host() as host:  # Closing it parks the turns that wait.
        working = asyncio.create_task(host.work())
        await asyncio.gather(*(talk(host.session(str(n))) for n in range(parked)))
    await working
    async with new_host() as host:
        working = asyncio.create_task(host.work())
        await asyncio.sleep(2)
        began = time.process_time()
        await asyncio.sleep(seconds)
        spent = time.process_time() - began
        assert len(await host.requests()) == parked
        await (await host.session("last").submit("talk")).wait()  # So it was still at work.
    await working
    return {"value": spent / seconds * 100}


def main(workload, client, url, *command):
    work = globals()[workload](partial(getattr(clients, client), list(command), url))
    if client == "sdk_sync":
        try:
            work.send(None)
        except StopIteration as end:
            return end.value
    import asyncio

    return asyncio.run(work)


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
