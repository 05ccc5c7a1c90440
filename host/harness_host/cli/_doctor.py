"""`harness-host doctor`: prints the findings of the checks, and the changes that `--fix` made."""

import click

from harness_host import Host
from harness_host.cli._changes import print_patch
from harness_host.cli._options import config_path, examples, json_option
from harness_host.cli._print import (
    paint,
    print_hanging,
    print_json,
    print_line,
    print_warning,
    safe,
)
from harness_host.cli._query import query
from harness_host.doctor import Finding, Fix, examine, fix_config

_MARKS = {
    "ok": ("✓", "green"),
    "note": ("·", "reset"),
    "warning": ("!", "yellow"),
    "error": ("✗", "red"),
}


@click.command(
    "doctor",
    epilog=examples(
        "harness-host doctor", "harness-host doctor --config ~/.openclaw/openclaw.json --fix"
    ),
)
@click.option("--fix", is_flag=True, help="First rewrite legacy refs and ignored pins in the file.")
@json_option
def command(fix: bool, as_json: bool) -> None:
    """Check the config, each agent's models and options, each runtime, the sandbox and the store.

    Starts each runtime's program, and reaches PostgreSQL and Temporal if the config names them,
    but runs no turn. Exits 1 if a turn would fail.
    """
    fixed = fix_config(Host(config_path())) if fix else None
    if fix and not as_json:
        _print_fix(fixed)
    findings = query(examine)
    errors = sum(finding.status == "error" for finding in findings)
    if as_json:
        print_json({"ok": not errors, "findings": findings, "fix": fixed})
    else:
        for finding in findings:
            _print_finding(finding)
        print_line()
        print_line(f"Problems that would fail a turn: {errors}." if errors else "Ready.")
    if errors:
        raise SystemExit(1)


def _print_fix(fixed: Fix | None) -> None:
    if fixed is None:
        print_line("Nothing to fix.\n")
        return
    print_patch(fixed.diff)
    print_line(safe(f"\nRewrote {fixed.path}. The old file is {fixed.backup}.\n"))
    if fixed.comments_lost:
        print_warning("the file's comments are lost; copy them from the backup")


def _print_finding(finding: Finding) -> None:
    mark, colour = _MARKS[finding.status]
    head = paint(f"{mark} ", fg=colour) + paint(f"{finding.check:<10}", dim=True)
    print_hanging(head + paint(f"{finding.subject}: ", bold=True), finding.message, indent=12)
