"""`harness-host adapter`: one runtime over Harness Protocol 1."""

import sys

import click

from harness_host.cli._options import config_path, examples


@click.command(
    epilog=examples("harness-host conformance -- ssh build-box harness-host adapter codex")
)
@click.argument("runtime", metavar="ID")
def command(runtime: str) -> None:
    """Serve the runtime ID in Harness Protocol 1, on stdin and stdout.

    A host starts this through the runtime's launcher, and sends it the runtime's settings. Any
    other client gets the runtime as this machine's config has it. End of input stops it.
    """
    from harness_host._adapter import serve_adapter

    if sys.stdin.isatty():
        raise click.UsageError(
            "Its input is a terminal, but only a program can talk to it. A host starts it through "
            "harnesses.<id>.launcher; if yours did, take -t out of the launcher."
        )
    sys.exit(serve_adapter(runtime.strip().lower(), config_path()))
