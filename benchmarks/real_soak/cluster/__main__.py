"""Submitted turns on several machines, while workers, links and servers fail.

Exits 1 if a promise breaks. It needs Linux, root, `make natives cluster`, and a network of loopback
alone.
"""

import time

from benchmarks.real_soak.cluster.checks import CHECKS
from benchmarks.real_soak.cluster.ledger import ClusterLedger
from benchmarks.real_soak.cluster.plan import KINDS, make_blows, make_jobs
from benchmarks.real_soak.cluster.report import figures
from benchmarks.real_soak.cluster.supervisor import ClusterSupervisor
from benchmarks.real_soak.command_line import new_folder, new_parser, parse_arguments
from benchmarks.real_soak.durable.report import conclude


def main() -> None:
    runtimes = ["codex", "embedded"]
    parser = new_parser(__package__, __doc__, sessions=40, turns=2000, runtimes=runtimes)
    parser.add_argument("--workers", type=int, default=3, help="each has a machine of its own")
    parser.add_argument(
        "--faults", type=int, default=60, help=f"in all; {len(KINDS)} give one of each kind"
    )
    parser.add_argument("--lease", type=float, default=10, help="store.leaseSeconds, from 2 to 15")
    args = parse_arguments(parser)
    # A long call must end within the 30 s that Codex waits for it, and that a drain may last.
    if args.workers < 1 or args.faults < 0 or not 2 <= args.lease <= 15:
        parser.error("--workers must be at least 1, --faults at least 0, and --lease from 2 to 15")
    plan = make_jobs(args.sessions, args.turns, args.runtimes, args.lease, args.seed)
    blows = make_blows(args.faults, args.turns, args.lease, args.seed)
    ledger = ClusterLedger(plan, blows, args.lease)
    folder, began = new_folder(), time.monotonic()
    ClusterSupervisor(ledger, folder, args.seed).run(args.workers, blows)
    last_line = f"Seed {args.seed}, {time.monotonic() - began:.0f} s."
    conclude(ledger, CHECKS, figures(ledger), folder, last_line)


if __name__ == "__main__":
    main()
