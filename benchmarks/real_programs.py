"""One sample on the real programs: `python real_programs.py WORKLOAD URL` prints it.

Both sides run in this one process and take turns, because the targets are narrower than the
difference between one minute and the next on a shared machine. `value` is our figure, and `base`
the other side's.
"""

import asyncio
import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

import clients
from workloads import seconds_for, warm

QUESTION = "Where is order 7? It was due on Monday, and the tracking page has not changed since."


def codex_command():
    from codex_cli_bin import bundled_codex_path

    return [str(bundled_codex_path()), "app-server"]


def claude_command():
    import claude_agent_sdk

    return [str(Path(claude_agent_sdk.__file__).with_name("_bundled") / "claude")]


def in_turns(sides, round):
    """The sides, with another one first in each round."""
    return sides if round % 2 else sides[::-1]


def medians(sides, figures, scale=1000):
    ours, theirs = (median(figures[side]) * scale for side in sides)
    return {"value": ours, "base": theirs}


async def run_command(url):
    codex = codex_command()
    Path("config.json").write_text(json.dumps(clients.our_config(codex, url)))
    Path("repository").mkdir()
    Path("repository/README.md").write_text("A workspace.\n")
    run = partial(
        subprocess.run, cwd="repository", stdin=subprocess.DEVNULL, capture_output=True, check=True
    )
    run(["git", "init"])
    sides = [
        (clients.HARNESS_HOST, "--config", "../config.json", "run", "hi"),
        (codex[0], "exec", *clients.codex_flags(url), "hi"),
    ]
    times = {side: [] for side in sides}
    for round in range(10):
        for side in in_turns(sides, round):
            began = time.perf_counter()
            answer = run(side).stdout
            times[side].append(time.perf_counter() - began)
            assert answer.split() == [b"done"], answer
    return medians(sides, {side: times[side][1:] for side in sides})  # The first fills the home.


async def next_turn(ours, theirs):
    """Turns back to back, so that what one leaves to do in the background delays the next."""
    async with ours as our_side, theirs as their_side:
        sides = [await warm(our_side), await warm(their_side)]
        times = {side: [] for side in sides}
        for round in range(6):
            for turn in in_turns(sides, round):
                times[turn] += [await seconds_for(turn) for _ in range(8)][1:]
    return medians(sides, times)


async def after_pause(ours, theirs, *, pause, sessions, rounds):
    """Each turn comes at least `pause` seconds after its session's last, on an idle machine."""
    async with ours as our_side, theirs as their_side:
        sides = [our_side, their_side]
        pairs = [{side: await warm(side) for side in sides} for _ in range(sessions)]
        times = {side: [] for side in sides}
        for round in range(rounds):
            await asyncio.sleep(pause)
            for number, pair in enumerate(pairs):
                for side in in_turns(sides, round + number):
                    await asyncio.sleep(0.25)
                    times[side].append(await seconds_for(pair[side]))
    return medians(sides, times)


def on_codex(url, other=clients.sdk_sync):
    return clients.ours(codex_command(), url), other(codex_command(), url)


def on_claude(url):
    command = claude_command()
    return clients.ours(command, url, runtime="claude-cli"), clients.claude_sdk(command, url)


async def codex_next(url):
    return await next_turn(*on_codex(url))


async def codex_2s(url):
    return await after_pause(*on_codex(url), pause=2, sessions=1, rounds=10)


async def codex_60s(url):
    return await after_pause(*on_codex(url), pause=60, sessions=16, rounds=1)


async def claude_next(url):
    return await next_turn(*on_claude(url))


async def submitted(url):
    return await next_turn(*reversed(on_codex(url, clients.submitted)))


async def codex_crowd(url):
    async def talk(turn):
        for _ in range(2):
            await turn("hi")

    ours, theirs = on_codex(url, clients.sdk_async)
    async with ours as our_side, theirs as their_side:
        sides = [our_side, their_side]
        crowds = {side: [await warm(side) for _ in range(100)] for side in sides}
        rates = {side: [] for side in sides}
        for round in range(6):  # Codex's own time moves much from round to round.
            for side in in_turns(sides, round):
                began = time.perf_counter()
                await asyncio.gather(*map(talk, crowds[side]))
                rates[side].append(200 / (time.perf_counter() - began))
    return medians(sides, rates, scale=1)


async def embedded_long(url):
    """The median CPU time of the eleven turns around the 1,000th."""
    before = 994
    ours = clients.ours(None, url, runtime="embedded")
    async with ours as our_side, clients.bare_loop(url) as their_side:
        sides = [await our_side(), await their_side([(QUESTION, "done")] * before)]
        for _ in range(before):
            await sides[0](QUESTION)
        times = {side: [] for side in sides}
        for round in range(11):
            for turn in in_turns(sides, round):
                began = time.process_time()
                await turn(QUESTION)
                times[turn].append(time.process_time() - began)
        for turn in sides:  # The model refuses this unless it gets the whole history.
            await turn(f"prompts {before + 12}")
    return medians(sides, times)


if __name__ == "__main__":
    print(json.dumps(asyncio.run(globals()[sys.argv[1]](sys.argv[2]))))
