"""Many sessions on the real programs, under interrupts, freezes and kills.

Exits 1 if a promise breaks. It needs Linux, `make natives`, and a network of loopback alone.
"""

import argparse
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks.real_soak.checks import Finding, judge
from benchmarks.real_soak.ledger import Ledger
from benchmarks.real_soak.plan import RUNTIMES, make_plan
from benchmarks.real_soak.processes import busy_cores
from benchmarks.real_soak.report import describe, figures
from benchmarks.real_soak.supervisor import COMMANDS, Supervisor

SHOWN_OF_EACH_CHECK = 3
OFFLINE = """unshare -n sh -c 'ip link set lo up && exec "$@"' offline"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.real_soak", description=__doc__)
    parser.add_argument("--sessions", type=int, default=150, help="how many run at once")
    parser.add_argument("--turns", type=int, default=3000, help="in all the sessions together")
    parser.add_argument("--runtimes", nargs="+", choices=RUNTIMES, default=list(RUNTIMES))
    parser.add_argument("--busy", type=int, default=0, metavar="N", help="keep N cores busy")
    parser.add_argument("--seed", type=int, default=1, help="fixes the plan, but not the timing")
    args = parser.parse_args()
    args.runtimes = list(dict.fromkeys(args.runtimes))
    if not len(args.runtimes) <= args.sessions <= args.turns:
        parser.error("each runtime needs a session, and each session needs a turn")
    if [name for name, link in psutil.net_if_stats().items() if link.isup] != ["lo"]:
        parser.error(
            "agent programs call home, so only loopback may be up. As root, run:\n"
            f"  {OFFLINE} {sys.executable} -m benchmarks.real_soak"
        )
    return args


def show(ledger: Ledger, findings: list[Finding], folder: Path) -> None:
    """Print the first findings of each check, and write all of them to a file."""
    shown: Counter[str] = Counter()
    with (folder / "findings.txt").open("w") as file:
        for finding in findings:
            print(text := describe(ledger, finding), file=file)
            shown[finding.check] += 1
            if shown[finding.check] <= SHOWN_OF_EACH_CHECK:
                print(text, end="\n\n")


def main() -> None:
    args = parse_arguments()
    commands = {name: COMMANDS[name]() for name in args.runtimes if name in COMMANDS}
    ledger = Ledger(make_plan(args.sessions, args.turns, args.runtimes, args.seed))
    # Codex drops features when its home is under the temp directory.
    folder = Path(tempfile.mkdtemp(prefix="harness-host-soak.", dir="/var/tmp")).resolve()
    began = time.monotonic()
    with busy_cores(args.busy) as spinners:
        Supervisor(ledger, folder, commands, spinners).run()
    findings = judge(ledger)
    show(ledger, findings, folder)
    print(*figures(ledger, findings), sep="\n")
    print(f"\nSeed {args.seed}, {args.busy} cores kept busy, {time.monotonic() - began:.0f} s.")
    if findings:
        sys.exit(f"The soak failed. findings.txt, worker.log and the state are in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
