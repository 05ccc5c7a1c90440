"""Measure harness-host beside the official Codex SDK, and print medians and ratios as Markdown."""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

from codex_cli_bin import bundled_codex_path

from harness_host.testing import ScriptedModel, say

HERE = Path(__file__).parent
HARNESS_HOST = str(Path(sys.executable).with_name("harness-host"))
COMMANDS = {
    "help": [HARNESS_HOST, "--help"],
    "status": [HARNESS_HOST, "status"],
    "floor": [sys.executable, "-c", "import asyncio, msgspec, click"],
}

# Work, unit, workload, our figure, the figure beside it, and the most or least their ratio may be.
ROWS = [
    ("CPU per event, flood; SDK sync", "µs", "flood", "ours", "sdk_sync", "<=", 1 / 6),
    ("CPU per event, flood; SDK async", "µs", "flood", "ours", "sdk_async", "<=", 1 / 40),
    ("CPU per event, one a ms; SDK async", "µs", "paced", "ours", "sdk_async", "<=", 1 / 1.5),
    ("Import, spawn and first turn; SDK sync", "ms", "start", "ours", "sdk_sync", "<=", 1 / 4),
    ("`--help`; bare imports", "ms", "command", "help", "floor", "<=", 2),
    ("`status`; bare imports", "ms", "command", "status", "floor", "<=", 2),
    ("Memory after a turn; SDK sync", "MiB", "start", "ours.memory", "sdk_sync.memory", "<=", 0.65),
    ("100 turns at once; SDK async", "events/s", "crowd", "ours", "sdk_async", ">=", 15),
    ("A turn beside 499 waiting; alone", "ms", "beside_waiting", "ours", "ours.base", "<=", 2),
    ("Threads added by those 499", "", "beside_waiting", "ours.threads", None, "<=", 0),
    ("Memory growth, reader stalled", "MiB", "stalled", "ours", None, "<=", 16),
    ("Warm turn on real Codex; SDK sync", "ms", "warm_turn", "ours", "sdk_sync", "<=", 1.1),
    ("Submitted turn on real Codex; direct", "ms", "warm_turn", "submitted", "ours", "<=", 1.3),
    ("An idle worker's share of one CPU", "%", "idle_worker", "ours", None, "<=", 1),
    ("Host tool round trip; SDK sync", "µs", "tool", "ours", "sdk_sync", "<=", 2.5),
    ("A turn after 10,000; after 10", "ms", "long_session", "ours", "ours.base", "<=", 1.5),
    ("Search in 100,000 messages; in 10,000", "ms", "search", "ours", "ours.base", "<=", 10),
]


def sample(workload, client, url, server):
    if workload == "warm_turn":
        server = [str(bundled_codex_path()), "app-server"]
    command = [sys.executable, str(HERE / "workloads.py"), workload, client, url, *server]
    # Not under /tmp, where Codex drops features and the store's writes may never reach a disk.
    with tempfile.TemporaryDirectory(dir="/var/tmp", ignore_cleanup_errors=True) as home:
        env = {"HOME": home, "PATH": os.defpath, "LANG": "C.UTF-8"}
        began = time.perf_counter()
        output = subprocess.check_output(COMMANDS.get(client, command), env=env, cwd=home)
        elapsed = time.perf_counter() - began
    return {"value": elapsed * 1000} if workload == "command" else json.loads(output)


def figure(samples, name):
    client, _, field = name.partition(".")
    return statistics.median(round[client][field or "value"] for round in samples)


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="only these, such as flood or start")
    parser.add_argument("--samples", type=int, default=5)
    parser.add_argument("--server", help="the command line of another stand-in server")
    args = parser.parse_args()
    server = shlex.split(args.server or "") or [sys.executable, "-IS", str(HERE / "stand_in.py")]

    @cache
    def measure(workload):
        names = {name for row in ROWS if row[2] == workload for name in row[3:5] if name}
        clients = sorted({name.partition(".")[0] for name in names})
        # In turns, so that a change in the machine's load falls on all alike.
        return [
            {client: sample(workload, client, f"{model.url}/v1", server) for client in clients}
            for _ in range(args.samples)
        ]

    print(
        "| Work; compared with | Ours | Other | Ratio | Target | Met |\n|---|--:|--:|--:|--:|---|"
    )
    with ScriptedModel(default=say("done")) as model:
        for work, unit, workload, ours, other, sense, target in ROWS:
            if args.workloads and workload not in args.workloads:
                continue
            judged = mine = figure(measure(workload), ours)
            beside = ["", ""]
            if other:
                judged = mine / (theirs := figure(measure(workload), other))
                beside = [f"{number(theirs)} {unit}", f"{number(judged)}x"]
            met = judged <= target if sense == "<=" else judged >= target
            goal = f"{'≤' if sense == '<=' else '≥'} {number(target)}{'x' if other else f' {unit}'}"
            cells = [work, f"{number(mine)} {unit}", *beside, goal, "yes" if met else "**no**"]
            print("|", " | ".join(cell.strip() for cell in cells), "|", flush=True)


if __name__ == "__main__":
    main()
