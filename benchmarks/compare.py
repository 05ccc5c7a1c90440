"""Measure harness-host beside the vendors' own clients, and print the tables as Markdown."""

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

from clients import HARNESS_HOST
from rows import ON_REAL_PROGRAMS, ON_THE_STAND_IN, SLOW

from harness_host.testing import ScriptedModel, fail, say

HERE = Path(__file__).parent
COMMANDS = {
    "help": [HARNESS_HOST, "--help"],
    "status": [HARNESS_HOST, "status"],
    "floor": [sys.executable, "-c", "import asyncio, msgspec, click"],
}
HEADING = "| Work; compared with | Server | Ours | Other | Ratio | Target | Met |"


def scripted_model():
    def reply(request):
        model.requests.clear()  # A thousand ever longer histories would fill the memory.
        word, _, expected = request.prompt.partition(" ")
        prompts = sum(role == "user" for role, _ in request.messages)
        if word == "prompts" and prompts < int(expected):
            return fail(400, message="a part of the history is missing")
        return say("done")

    model = ScriptedModel(default=reply)
    return model


def sample(workload, client, url, server):
    if client == "both":
        command = [sys.executable, str(HERE / "real_programs.py"), workload, url]
    else:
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


def cells(row, samples):
    judged = mine = figure(samples, row.ours)
    beside = ["", ""]
    if row.other:
        judged = mine / (theirs := figure(samples, row.other))
        beside = [f"{number(theirs)} {row.unit}", f"{judged:#.3g}x"]
    met = judged <= row.target if row.sense == "≤" else judged >= row.target
    goal = f"{row.sense} {number(row.target)}{'x' if row.other else f' {row.unit}'}"
    verdict = "yes" if met else "**no**"
    return [row.work, row.server, f"{number(mine)} {row.unit}", *beside, goal, verdict]


def main():
    tables = (ON_REAL_PROGRAMS, ON_THE_STAND_IN)
    rows = [row for table in tables for row in table]
    known = list(dict.fromkeys(row.workload for row in rows))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"only some of: {', '.join(known)}")
    parser.add_argument("--samples", type=int, help="by default 5, or 3 of a slow workload")
    parser.add_argument("--server", help="the command line of another stand-in server")
    args = parser.parse_args()
    if unknown := set(args.workloads).difference(known):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    server = shlex.split(args.server or "") or [sys.executable, "-IS", str(HERE / "stand_in.py")]

    @cache
    def measure(workload):
        names = {name for row in rows if row.workload == workload for name in (row.ours, row.other)}
        clients = sorted({name.partition(".")[0] for name in names if name})
        # In turns, so that a change in the machine's load falls on all alike.
        return [
            {client: sample(workload, client, model.url, server) for client in clients}
            for _ in range(args.samples or (3 if workload in SLOW else 5))
        ]

    with scripted_model() as model:
        for table in tables:
            if chosen := [row for row in table if row.workload in (args.workloads or known)]:
                print(f"\n{HEADING}\n|---|---|--:|--:|--:|--:|---|")
            for row in chosen:
                line = " | ".join(cell.strip() for cell in cells(row, measure(row.workload)))
                print(f"| {line} |", flush=True)


if __name__ == "__main__":
    main()
