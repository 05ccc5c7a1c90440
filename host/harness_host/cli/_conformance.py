"""`harness-host conformance`: test a harness against the protocol."""

from collections import Counter
from functools import partial
from pathlib import Path

import anyio
import click

from harness_host.cli._options import examples, json_option
from harness_host.cli._print import paint, print_json, print_line, safe
from harness_protocol.conformance import (
    CHECK_NAMES,
    CheckResult,
    ConformanceReport,
    Scenarios,
    check_harness,
)
from harness_protocol.errors import InputError

_MARKS = {"passed": ("✓", "green"), "failed": ("✗", "red"), "not_tested": ("-", "yellow")}
_NAME_WIDTH = max(map(len, CHECK_NAMES))
_STATUS_WIDTH = max(map(len, _MARKS))


@click.command(
    context_settings={"allow_interspersed_args": False},
    epilog=examples(
        "harness-host conformance -- node echo_harness.mjs",
        "harness-host conformance --scenarios prompts.json --only interrupt -- ./my-harness",
        "harness-host conformance --junit conformance.xml -- ./my-harness",
    ),
)
@click.option(
    "--scenarios",
    metavar="FILE",
    help="JSON that names the prompts which make the harness stay busy, call a tool and so on.",
)
@click.option(
    "--only",
    metavar="CHECK",
    multiple=True,
    type=click.Choice(CHECK_NAMES),
    help="Run just this check, after handshake and turn. Repeatable.",
)
@click.option(
    "--junit",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write the report to FILE as JUnit XML.",
)
@json_option
@click.argument("program", metavar="-- COMMAND...", nargs=-1, required=True)
def command(
    scenarios: str | None,
    only: tuple[str, ...],
    junit: Path | None,
    as_json: bool,
    program: tuple[str, ...],
) -> None:
    """Start COMMAND as a harness, and check that it keeps to Harness Protocol 1.

    A check that could not be exercised is reported as not tested. Exits 1 if any check fails.
    """
    prompts = Scenarios.load(scenarios) if scenarios else None
    if junit:  # A bad path is found before the checks, and no earlier report outlives a crash.
        _write(junit, "")
    on_result = None if as_json else _print_row
    report = anyio.run(partial(check_harness, program, prompts, only=only, on_result=on_result))
    if junit:
        _write(junit, report.to_junit())
    if as_json:
        print_json(report)
    else:
        _print_summary(report)
    if not report.ok:
        raise SystemExit(1)


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write the JUnit report to {path}: {error.strerror}") from None


def _print_row(check: CheckResult) -> None:
    mark, colour = _MARKS[check.status]
    status = f"{mark} {check.status.replace('_', ' '):{_STATUS_WIDTH}}"
    detail = check.detail.replace("\n", "\n" + " " * (len(status) + _NAME_WIDTH + 4))
    print_line(
        paint(status, fg=colour),
        f"  {check.name:{_NAME_WIDTH}}  ",
        safe(detail) if check.status == "failed" else paint(detail, dim=True),
    )


def _print_summary(report: ConformanceReport) -> None:
    counts = Counter(check.status.replace("_", " ") for check in report.checks)
    tally = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "not tested"))
    who = f"{report.name} {report.version}: " if report.name else ""
    print_line("\n", paint(who + tally, bold=True))
