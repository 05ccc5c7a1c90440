"""Many sessions on the real programs, under interrupts, freezes and kills.

Exits 1 if a promise breaks. It needs Linux, `make natives`, and a network of loopback alone.
"""

import shutil
import sys
import time

from benchmarks.real_soak.checks import judge
from benchmarks.real_soak.command_line import new_folder, new_parser, parse_arguments, show
from benchmarks.real_soak.ledger import Ledger
from benchmarks.real_soak.plan import make_plan
from benchmarks.real_soak.processes import busy_cores
from benchmarks.real_soak.report import describe, figures
from benchmarks.real_soak.supervisor import COMMANDS, Supervisor


def main() -> None:
    parser = new_parser(__package__, __doc__, sessions=150, turns=3000)
    parser.add_argument("--busy", type=int, default=0, metavar="N", help="keep N cores busy")
    args = parse_arguments(parser)
    commands = {name: COMMANDS[name]() for name in args.runtimes if name in COMMANDS}
    ledger = Ledger(make_plan(args.sessions, args.turns, args.runtimes, args.seed))
    folder, began = new_folder(), time.monotonic()
    with busy_cores(args.busy) as spinners:
        Supervisor(ledger, folder, commands, spinners).run()
    findings = judge(ledger)
    show(((finding.check, describe(ledger, finding)) for finding in findings), folder)
    print(*figures(ledger, findings), sep="\n")
    print(f"\nSeed {args.seed}, {args.busy} cores kept busy, {time.monotonic() - began:.0f} s.")
    if findings:
        sys.exit(f"The soak failed. findings.txt, worker.log and the state are in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
