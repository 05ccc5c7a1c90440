"""What the commands of the soaks have in common."""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import psutil

from benchmarks.real_soak.plan import RUNTIMES

SHOWN_OF_EACH_CHECK = 3
OFFLINE = """unshare -n sh -c 'ip link set lo up && exec "$@"' offline"""


def new_parser(
    module: str, about: str, *, sessions: int, turns: int, runtimes: Iterable[str] = RUNTIMES
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=about)
    parser.add_argument("--sessions", type=int, default=sessions, help="how many run at once")
    parser.add_argument("--turns", type=int, default=turns, help="in all the sessions together")
    parser.add_argument("--runtimes", nargs="+", choices=RUNTIMES, default=list(runtimes))
    parser.add_argument("--seed", type=int, default=1, help="fixes the plan, but not the timing")
    return parser


def parse_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    args = parser.parse_args()
    args.runtimes = list(dict.fromkeys(args.runtimes))
    if not len(args.runtimes) <= args.sessions <= args.turns:
        parser.error("each runtime needs a session, and each session needs a turn")
    require_loopback(parser)
    return args


def require_loopback(parser: argparse.ArgumentParser) -> None:
    if [name for name, link in psutil.net_if_stats().items() if link.isup] != ["lo"]:
        parser.error(
            "agent programs call home, so only loopback may be up. As root, run:\n"
            f"  {OFFLINE} {sys.executable} {parser.prog.removeprefix('python ')}"
        )


def new_folder() -> Path:
    # Codex drops features when its home is under the temp directory.
    return Path(tempfile.mkdtemp(prefix="harness-host-soak.", dir="/var/tmp")).resolve()


def show(findings: Iterable[tuple[str, str]], folder: Path) -> None:
    """Print the first texts of each check, and write all of them to a file."""
    shown: Counter[str] = Counter()
    with (folder / "findings.txt").open("w") as file:
        for check, text in findings:
            print(text, file=file)
            shown[check] += 1
            if shown[check] <= SHOWN_OF_EACH_CHECK:
                print(text, end="\n\n")
