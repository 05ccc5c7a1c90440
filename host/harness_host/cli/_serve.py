"""`harness-host serve`: the host over JSON-RPC."""

import click

from harness_host.cli._options import config_path, examples


@click.command(epilog=examples("harness-host serve --config config.json5"))
@click.option("--record", metavar="FILE", help="Write the harnesses' wire traffic to FILE.")
def command(record: str | None) -> None:
    """Serve sessions, selection and policy to one client, in JSON-RPC on stdin and stdout.

    Start it from your own program, and send `initialize` first. End of input interrupts the
    running turns and stops it.
    """
    from harness_host.server import serve_stdio

    if signal := serve_stdio(config_path(), record=record):
        raise SystemExit(128 + signal)
