"""Time our dispatch beside a bare Temporal activity, and measure what turns and sessions cost.

It needs Linux, `make cluster`, and a network of loopback alone.
"""

import argparse
import json
import shutil

import anyio

from benchmarks.cluster import costs, dispatch, report, sizing
from benchmarks.cluster.bench import Servers, open_bench, open_servers
from benchmarks.real_soak.command_line import new_folder, require_loopback

PARTS = ("dispatch", "costs")


async def measure(servers: Servers, parts: list[str], samples: int) -> dict[str, dict]:
    found = {}
    if "costs" in parts:  # These come first, so that they include no other workflow's work.
        async with open_bench(servers, "costs") as bench:
            found["costs"] = await costs.measure(bench)
        found["sizing"] = {
            load.name: [line._asdict() for line in sizing.work_out(found["costs"], load)]
            for load in sizing.LOADS
        }
    if "dispatch" in parts:
        async with open_bench(servers, "dispatch") as bench:
            found["dispatch"] = await dispatch.measure(bench, samples)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("--only", choices=PARTS, help="measure one part")
    parser.add_argument("--samples", type=int, default=50, help="of each kind of dispatch")
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")
    args = parser.parse_args()
    if args.samples < 2:
        parser.error("--samples must be at least 2")
    require_loopback(parser)
    folder = new_folder()
    try:
        with open_servers(folder) as servers:
            found = anyio.run(measure, servers, [args.only] if args.only else PARTS, args.samples)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    if args.json:
        print(json.dumps(found, indent=2))
        return
    if "dispatch" in found:
        print(*report.dispatch_table(found["dispatch"]), sep="\n")
    if "costs" in found:
        print(*report.cost_tables(found["costs"]), *report.sizing_tables(found["costs"]), sep="\n")


if __name__ == "__main__":
    main()
