"""`harness-host usage`: the tokens and the cost of the stored turns."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from functools import reduce

import click

from harness_host.cli._options import examples, json_option
from harness_host.cli._print import (
    dollars,
    one_line,
    print_json,
    print_line,
    print_note,
    print_table,
)
from harness_host.cli._query import query
from harness_host.cli._times import Past
from harness_protocol import TokenUsage

_HEADER = ("MODEL", "INPUT", "CACHED", "OUTPUT", "REASONING", "TOTAL", "COST")


@click.command(
    "usage",
    epilog=examples(
        "harness-host usage --since 7d",
        "harness-host usage --prefix acme: --since 2026-01-01 --json",
    ),
)
@click.option("--prefix", metavar="TEXT", help="Count only the sessions whose keys begin so.")
@click.option("--since", type=Past(), help="Count only the turns since then: 7d, 12h or a date.")
@json_option
def command(prefix: str | None, since: datetime | timedelta | None, as_json: bool) -> None:
    """Add up the tokens of the stored turns by model, and their cost where it is known.

    A turn counts once it has ended. One-off turns and deleted sessions do not count.
    """
    used = query(lambda host: host.usage(prefix=prefix, since=since))
    (print_json if as_json else print_usage)(used)


def print_usage(used: Mapping[str, TokenUsage]) -> None:
    if not used:
        print_line("There is no usage to report.", err=True)
        return
    rows = [_row(one_line(model), usage) for model, usage in sorted(used.items())]
    if len(rows) > 1:
        rows.append(_row("all", reduce(TokenUsage.plus, used.values())))
    print_table([_HEADER, *rows], numbers_from=1)
    if len({usage.cost_usd is None for usage in used.values()}) > 1:
        print_note("The total cost leaves out the models whose runtime reports none.")


def _row(name: str, usage: TokenUsage) -> tuple[str, ...]:
    counts = (
        usage.input_tokens,
        usage.cached_input_tokens,
        usage.output_tokens,
        usage.reasoning_tokens,
        usage.total_tokens,
    )
    cost = "-" if usage.cost_usd is None else dollars(usage.cost_usd)
    return name, *("-" if count is None else f"{count:,}" for count in counts), cost
