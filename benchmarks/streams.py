"""Measure what 1,000 open streams cost `harness-host serve --http`, and print it as Markdown.

The turn runs on real Codex, in the server's own worker. It is queued behind one that the model
holds, so that streams can be opened on it first, and is timed from that one's end to its own.
"""

import argparse
import asyncio
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
from codex_cli_bin import bundled_codex_path
from compare import HARNESS_HOST, HERE, number

from harness_host import DEFER, Host, Manifest, Plugin, events
from harness_host.testing import Gate, ScriptedModel, say, wait
from harness_protocol import Approval, AttemptResult, Contract, Harness, Support

TOKEN = "made-up-bench-token"
MOST_SLOWDOWN = 1.5
IDLE_SECONDS = 1
SHORT = say("done")
LONG = say("word " * 300, deltas=300, pace=0.01)
# Each case, with its words and the case that has one stream and is otherwise the same.
CASES = {
    "idle": ("idle, on as many other turns", "alone"),
    "same": ("on the turn itself", "alone"),
    "long": ("on a turn that streams for 3 s", "long alone"),
}


async def store_idle_turns(state_dir, count):
    """Store turns of which half wait for an approval, and half are queued behind those."""

    class Asker(Harness):
        id, contract = "asker", Contract(access=("read-only",))

        def supports(self, route, *, pinned):
            return Support(pinned)

        async def run(self, attempt, host):
            await host.approve(Approval(tool="exec", arguments={"command": "git push"}))
            return AttemptResult()

    async def store_two(session):
        asking, queued = await session.submit("ask"), await session.submit("next")
        async for _, event in asking.events():
            if isinstance(event, events.ApprovalRequested):
                break
        return asking.id, queued.id

    plugin = Plugin("asker", Manifest(), lambda api: api.register_harness(Asker()))
    options = {"state_dir": state_dir, "plugins": [plugin], "runtime": "asker", "approve": DEFER}
    async with Host({}, **options) as host:  # Closing it parks the turns that wait.
        working = asyncio.create_task(host.work())
        pairs = await asyncio.gather(*(store_two(host.session(str(n))) for n in range(count // 2)))
    await working
    return [id for pair in pairs for id in pair]


@contextmanager
def running(*command, **options):
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


class Bench:
    """A server, and the process of its clients. `figures` has the samples, by name."""

    def __init__(self, stack, home, model):
        (home / "config.json").write_text(
            json.dumps(model.config("codex", [str(bundled_codex_path()), "app-server"]))
        )
        env = {"HOME": str(home), "PATH": os.defpath, "LANG": "C.UTF-8"}
        env |= {"HARNESS_HOST_HOME": str(home / "state"), "HARNESS_HOST_TOKEN": TOKEN}
        serve = [HARNESS_HOST, "serve", "--config", "config.json", "--http", "127.0.0.1:0"]
        self._server = stack.enter_context(running(*serve, "--json", env=env, cwd=home))
        self._url = json.loads(self._server.stdout.readline())["url"]
        clients = [sys.executable, HERE / "stream_clients.py", self._url.split(":")[-1], TOKEN]
        self._clients = stack.enter_context(running(*clients))
        self._model, self._process = model, psutil.Process(self._server.pid)
        self._sessions = 0
        self.figures = defaultdict(list)

    def warm_up(self):
        """Count the threads before any crowd has come, since one that it adds may stay."""
        for _ in range(9):
            self._follow("first", 1)

    def round(self, idle_turns):
        for _ in range(3):
            self._follow("alone", 1)
        self._connecting_and_idle(idle_turns)
        self._follow("same", len(idle_turns))
        self._close_streams()
        self._follow("long alone", 1, LONG)
        self._follow("long", len(idle_turns), LONG)
        self._close_streams()

    def _connecting_and_idle(self, turns):
        (gate, _), memory = self._queue_turn(), self._process.memory_info().rss
        began = time.perf_counter()
        self._open(turns, until="first")
        self._time_turn("connecting", gate)
        self._expect("open")
        self.figures["all open"].append((time.perf_counter() - began) * 1000)
        self.figures["memory"].append((self._process.memory_info().rss - memory) / (1 << 20))
        self._wait_at_rest()  # A stream has its response before it has the events so far.
        self.figures["idle cpu"].append(self._process.cpu_percent(IDLE_SECONDS))
        for _ in range(3):
            self._time_turn("idle", self._queue_turn()[0])
        self._close_streams()

    def _follow(self, case, count, answer=SHORT):
        """Time a turn that has so many streams on it."""
        gate, turn = self._queue_turn(answer)
        self._open([turn] * count, until="open")
        ended_at = self._time_turn(case, gate)
        self._expect("ended")
        self.figures[f"{case} delay"].append((time.perf_counter() - ended_at) * 1000)

    def _queue_turn(self, answer=SHORT):
        """Queue a turn behind one that waits at a gate. A new session keeps the history short."""
        self._sessions += 1
        self._model.script(wait(gate := Gate()), SHORT, default=answer)
        body = json.dumps({"session": f"timed-{self._sessions}", "prompt": "hi"}).encode()
        headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
        request = urllib.request.Request(f"{self._url}/v1/turns", body, headers)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        _, turn = (json.load(opener.open(request))["id"] for _ in range(2))
        gate.wait_reached()
        return gate, turn

    def _time_turn(self, case, gate):
        gate.open()
        began, ended = self._wait_end(), self._wait_end()
        self.figures[case].append((ended - began) * 1000)
        self.figures[f"{case} threads"].append(self._process.num_threads())
        return ended

    def _wait_end(self):
        news = json.loads(self._server.stdout.readline())
        assert news["status"] == "completed", news
        return time.perf_counter()

    def _open(self, turns, until):
        print(*turns, file=self._clients.stdin, flush=True)
        self._expect(until)

    def _expect(self, word):
        if f"{word}\n" not in self._clients.stdout:
            sys.exit("the clients have failed")

    def _close_streams(self):
        print(file=self._clients.stdin, flush=True)
        while self._process.num_fds() > 100:
            time.sleep(0.01)
        self._wait_at_rest()

    def _wait_at_rest(self):
        for _ in range(50):
            if self._process.cpu_percent(0.1) < 15:
                return


def report(figures, count):
    def median(name):
        return statistics.median(figures[name])

    def row(*cells):
        print("|", " | ".join(cells), "|")

    threads = median("first threads")
    row(f"{count:,} streams", "A turn", "With one stream", "Ratio", "Threads added", "Met")
    print("|---|--:|--:|--:|--:|---|")
    for case, (words, baseline) in CASES.items():
        alone = median(baseline)
        ratio, added = median(case) / alone, median(f"{case} threads") - threads
        met = "yes" if ratio <= MOST_SLOWDOWN and added <= 0 else "**no**"
        times = (f"{number(each)} ms" for each in (median(case), alone))
        row(words.capitalize(), *times, f"{number(ratio)}x", number(added), met)
    print()
    row(f"Cost of {count:,} streams", "Measured")
    print("|---|--:|")
    row("Time until all have connected", f"{number(median('all open'))} ms")
    slowdown = median("connecting") / median("alone")
    row("Slowdown of a short turn while they connect", f"{number(slowdown)}x")
    row("Time from a short turn's end until all have it", f"{number(median('same delay'))} ms")
    row("The same for the turn of 3 s", f"{number(median('long delay'))} ms")
    row("Share of one CPU while they are idle", f"{number(median('idle cpu'))} %")
    row("Memory", f"{number(figures['memory'][0])} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 4 * args.streams + 1024), hard))
    with ExitStack() as stack:
        # Not under /tmp, where Codex drops features and the store's writes may never reach a disk.
        folder = tempfile.TemporaryDirectory(dir="/var/tmp", ignore_cleanup_errors=True)
        home = Path(stack.enter_context(folder))
        idle_turns = asyncio.run(store_idle_turns(home / "state", args.streams))
        bench = Bench(stack, home, stack.enter_context(ScriptedModel()))
        bench.warm_up()
        for _ in range(args.rounds):  # In turns, so that a change in the load falls on all alike.
            bench.round(idle_turns)
    report(bench.figures, len(idle_turns))


if __name__ == "__main__":
    main()
