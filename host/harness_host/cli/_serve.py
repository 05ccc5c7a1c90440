"""`harness-host serve`: the host over JSON-RPC, or over HTTP."""

import os
import re
from collections.abc import Collection
from typing import Any

import click
from click.core import ParameterSource

from harness_host.cli._options import config_path, examples
from harness_host.cli._worker import run_worker, worker_flags
from harness_protocol.errors import ConfigError

_TOKEN_VARIABLE = "HARNESS_HOST_TOKEN"
_TOKEN = re.compile(r"[!-~]{1,4096}")
_ADDRESS = re.compile(r"(?:\[([^\s\[\]]*:[^\s\[\]]*)\]|([\w.-]+)):([0-9]{1,5})")
_APP_FLAGS = ("cors_origins", "max_streams", "max_body_bytes", "keep_alive_seconds")


def _parse_address(_: click.Context, __: click.Parameter, given: str | None) -> object:
    if given is None:
        return None
    if not (match := _ADDRESS.fullmatch(given)) or int(match[3]) > 65535:
        raise click.BadParameter(
            "Give a host and a port up to 65535, such as 127.0.0.1:8000, [::1]:8000, or"
            " 0.0.0.0:8000 for every address of this machine."
        )
    return match[1] or match[2], int(match[3])


@click.command(
    epilog=examples(
        "harness-host serve --config config.json5",
        "export HARNESS_HOST_TOKEN=$(openssl rand -hex 32)",
        "harness-host serve --http 127.0.0.1:8000 --tools shop.py",
        "harness-host serve --http 0.0.0.0:8000 --no-worker --cors-origin https://shop.example",
    )
)
@click.option(
    "--http",
    "address",
    callback=_parse_address,
    metavar="HOST:PORT",
    help=f"Serve HTTP here, to callers that have ${_TOKEN_VARIABLE}. Port 0 takes a free one.",
)
@click.option("--no-worker", is_flag=True, help="Leave the turns to workers in other processes.")
@click.option(
    "--cors-origin",
    "cors_origins",
    multiple=True,
    metavar="ORIGIN",
    help="Let this origin's pages call from a browser. Repeatable.",
)
@click.option(
    "--max-streams",
    type=click.IntRange(min=1),
    metavar="N",
    help="The most event streams to have open at once. Default: 4096.",
)
@click.option(
    "--max-body-bytes",
    type=click.IntRange(min=1),
    metavar="N",
    help="The largest body of a request. Default: 16 MiB.",
)
@click.option(
    "--keep-alive",
    "keep_alive_seconds",
    type=click.FloatRange(min=0, min_open=True),
    metavar="SECONDS",
    help="Send a comment on a stream that has been silent for so long. Default: 15.",
)
@worker_flags
def command(address: tuple[str, int] | None, no_worker: bool, **flags: Any) -> None:
    """Serve sessions, selection and policy to one client, in JSON-RPC on stdin and stdout.

    Start it from your own program, and send `initialize` first. End of input interrupts the
    running turns and stops it. Of the flags from --no-worker to --json, it takes only --record.

    With --http, serve REST, event streams and AG-UI to any number of clients instead, and run
    their turns as `worker` does. SIGTERM or Ctrl-C drains it in the same way.
    """
    if address is None:
        _refuse({"no_worker", *flags} - {"record"}, "needs --http")
        from harness_host.server import serve_stdio

        if signal := serve_stdio(config_path(), record=flags["record"]):
            raise SystemExit(128 + signal)
        return
    given = {name: value for name in _APP_FLAGS if (value := flags.pop(name)) is not None}
    if no_worker:
        _refuse(
            flags.keys() - {"agent", "as_json"}, "is for a worker, so it cannot go with --no-worker"
        )
    token = _take_token()
    try:
        from harness_host.http._serving import Server
    except ModuleNotFoundError as error:
        raise ConfigError(str(error)) from None
    run_worker(front=Server(*address, token, **given), takes_turns=not no_worker, **flags)


def _refuse(names: Collection[str], reason: str) -> None:
    """Raise if the command line has the flag of any of these parameters."""
    context = click.get_current_context()
    for flag in context.command.params:
        source = context.get_parameter_source(flag.name or "")
        if flag.name in names and source is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{'/'.join([*flag.opts, *flag.secondary_opts])} {reason}.")


def _take_token() -> str:
    """Take the token out of our environment, so that no tool or program inherits it."""
    if not (token := os.environ.pop(_TOKEN_VARIABLE, "")):
        raise ConfigError(
            f"serving HTTP needs a token, even on loopback; set {_TOKEN_VARIABLE} to a long random"
            " one, such as `openssl rand -hex 32` prints, and have clients send it in the header"
            " `Authorization: Bearer TOKEN`"
        )
    if not _TOKEN.fullmatch(token):
        raise ConfigError(
            f"{_TOKEN_VARIABLE} cannot be sent in a header; use at most 4096 printable ASCII"
            " characters, with no space or line break"
        )
    return token
