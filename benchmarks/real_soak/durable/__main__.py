"""Submitted turns on the real programs, while their workers are killed, frozen and drained.

Exits 1 if a promise breaks. It needs Linux, `make natives`, and a network of loopback alone.
"""

import time

from benchmarks.real_soak.command_line import new_folder, new_parser, parse_arguments
from benchmarks.real_soak.durable.checks import CHECKS
from benchmarks.real_soak.durable.ledger import Ledger
from benchmarks.real_soak.durable.plan import blows, make_plan
from benchmarks.real_soak.durable.report import conclude, figures
from benchmarks.real_soak.durable.supervisor import Supervisor


def main() -> None:
    parser = new_parser(__package__, __doc__, sessions=24, turns=500)
    parser.add_argument("--workers", type=int, default=3, help="how many run at once")
    parser.add_argument(
        "--gap", type=float, default=6, help="mean turns from one fault to the next"
    )
    args = parse_arguments(parser)
    if args.workers < 1 or not args.gap > 0:
        parser.error("--workers and --gap must be more than 0")
    ledger = Ledger(make_plan(args.sessions, args.turns, args.runtimes, args.seed))
    folder, began = new_folder(), time.monotonic()
    Supervisor(ledger, folder, args.seed).run(args.workers, blows(args.seed, args.gap))
    last_line = f"Seed {args.seed}, {time.monotonic() - began:.0f} s."
    conclude(ledger, CHECKS, figures(ledger), folder, last_line)


if __name__ == "__main__":
    main()
