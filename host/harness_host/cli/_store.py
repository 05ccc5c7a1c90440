"""`harness-host store` and its subcommands."""

import sys
from typing import TYPE_CHECKING

import anyio
import click

from harness_host import Host
from harness_host.cli._options import config_path, examples, json_option
from harness_host.cli._print import (
    one_line,
    print_json,
    print_line,
    print_note,
    print_warning,
    safe,
)
from harness_host.doctor._wording import counted
from harness_protocol.errors import ConfigError, InputError

if TYPE_CHECKING:
    from harness_host.store._copy import CopyReport


@click.group("store", epilog=examples("harness-host store copy", "harness-host store forget NODE"))
def command() -> None:
    """Move a SQLite store into PostgreSQL, and forget a machine that is gone."""


@command.command(
    "copy",
    epilog=examples(
        "harness-host store copy --dry-run",
        "harness-host store copy",
        "PGPASSWORD=... harness-host store copy --to postgresql://agents@db/agents --json",
    ),
)
@click.option(
    "--to",
    "url",
    metavar="URL",
    help="The database, with its password in PGPASSWORD or ~/.pgpass. Default: store.url.",
)
@click.option("--skip-existing", is_flag=True, help="Leave out sessions whose keys are taken.")
@click.option("--dry-run", is_flag=True, help="Check and count, but copy nothing.")
@json_option
def copy(url: str | None, skip_existing: bool, dry_run: bool, as_json: bool) -> None:
    """Copy the state directory's SQLite store, whole, into PostgreSQL.

    Stop every host that uses the store first. Its file is not changed, but hosts can only read it
    afterwards, so that no queued turn runs twice. A copy that was cut short can be run again.
    """
    host = Host(config_path())
    url = _require_url(host, "or pass --to") if url is None else _check_given(url)
    from harness_host.store._copy import copy_store

    report = copy_store(
        host.state_dir,
        url,
        lease_seconds=host.config.store.lease_seconds,
        skip_existing=skip_existing,
        dry_run=dry_run,
        on_progress=_show_progress,
    )
    if as_json:
        print_json(report)
    else:
        _print_report(report, is_configured=url == host.config.store.url)


@command.command("forget", epilog=examples("harness-host store forget 3f9a1c0e5b7d2486"))
@click.argument("node")
@json_option
def forget(node: str, as_json: bool) -> None:
    """Forget a machine that is gone for good, by the id of its NODE, which `doctor` shows.

    The store stops waiting for it to erase its files. Nothing erases them if it does come back.
    """
    host = Host(config_path())
    url = _require_url(host, "since only PostgreSQL has nodes")
    from harness_host.store._postgres._admin import forget_node

    unerased = anyio.run(forget_node, url, host.config.store.lease_seconds, node)
    if unerased is None:
        raise InputError(
            f"the store has no record of a node {node!r:.100}; see `harness-host doctor`"
        )
    if as_json:
        print_json({"node": node, "unerased": unerased})
    else:
        print_line(safe(f"Forgot node {node}, which had {counted(unerased, 'session')} to erase."))


def _require_url(host: Host, advice: str) -> str:
    from harness_host.store._open import require_psycopg

    if host.config.store.url is None:
        raise ConfigError(f"the config has no store.url; set it, {advice}")
    require_psycopg()
    return host.config.store.url


def _check_given(url: str) -> str:
    from harness_host.store._open import require_psycopg

    require_psycopg()
    from harness_host.store._postgres._url import parse_url

    try:
        has_password = "password" in parse_url(url)
    except ConfigError as error:
        raise InputError(error.message.replace("store.url", "--to")) from None
    if has_password:
        print_warning("other users can read a command line, so give the password in PGPASSWORD")
    return url


def _show_progress(done: int, total: int) -> None:
    if sys.stderr.isatty():
        click.echo(
            f"\x1b[KCopied {done:,} of {total:,}\r" if done < total else "\x1b[K",
            nl=False,
            err=True,
        )


def _print_report(report: "CopyReport", *, is_configured: bool) -> None:
    verb = "Would copy" if report.dry_run else "Copied"
    what = f"{counted(report.sessions, 'session')} with {counted(report.turns, 'turn')}"
    print_line(safe(f"{verb} {what} from {report.source} to {report.target}."))
    if report.unended_turns:
        print_line(f"Turns that have not ended, and go on there: {report.unended_turns:,}.")
    if report.already_copied:
        print_line(f"Sessions that an earlier run copied: {report.already_copied:,}.")
    for key in report.skipped:
        print_line(f"Left out, since its key is taken there: {one_line(key)}")
    if not report.dry_run:
        if not is_configured:
            print_note("Set store.url in the config to use the copy.")
        print_note(
            "The SQLite store is now read-only. A delete in PostgreSQL does not reach it, so "
            "remove sessions.db and any sessions.db-wal once you no longer need them."
        )
