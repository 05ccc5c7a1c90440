"""The flags that say where and how a turn runs."""

import os
from collections.abc import Callable
from typing import Any, TypeVar, get_args

import click

from harness_host.cli._options import config_path
from harness_protocol import ACCESS_LEVELS, Thinking

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _or_none(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> object:
    """A repeatable flag that is left out must leave the agent's own list in force."""
    return given or None


def _variables(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> object:
    if not all("=" in pair for pair in given):  # It is not quoted, since it may be a secret.
        raise click.BadParameter("Give NAME=VALUE.")
    return dict(pair.split("=", 1) for pair in given) or None


class _Folder(click.Path):
    """A folder of this machine. If the turn may run on another, it is left to be checked there."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if _may_run_elsewhere(is_detached=bool(ctx and ctx.params.get("detach") is True)):
            return value
        return super().convert(value, param, ctx)


def _may_run_elsewhere(*, is_detached: bool) -> bool:
    from harness_host._spec import launched_ids
    from harness_host.config import load_config
    from harness_host.config._document import find_config

    if (path := find_config(config_path())) is None:
        return False
    if not os.path.isfile(path):  # A pipe can be read only once, and the host needs it.
        return True
    config = load_config(path)
    return bool(launched_ids(config) or (is_detached and config.store.url))


_FOLDER = _Folder(exists=True, file_okay=False, resolve_path=True)
_PYTHON_FILE = click.Path(exists=True, dir_okay=False)
_SELECTION = [
    click.option("--model", metavar="PROVIDER/MODEL", help="Use this model, and no fallback."),
    click.option("--agent", metavar="ID", help="Use this agent of the config."),
    click.option("--runtime", metavar="ID", help="Pin the runtime: there, or nowhere."),
]
_SESSION = click.option("--session", metavar="KEY", help="The stored conversation to continue.")
_APPROVE = click.option(
    "--approve",
    type=click.Choice(["ask", "always", "never", "defer"]),
    default="ask",
    help="How to answer requests for approval. Default: ask; with no terminal, that denies. defer"
    " leaves them, and questions, to `requests`.",
)
_WORKSPACE = click.option(
    "--cwd",
    "workspace",
    type=_FOLDER,
    metavar="DIR",
    help="The workspace. Default: the agent's, else this directory.",
)
_EXECUTION = [
    click.option("--access", type=click.Choice(ACCESS_LEVELS), help="What the agent may change."),
    click.option("--thinking", type=click.Choice(get_args(Thinking)), help="How hard it reasons."),
    click.option(
        "--tools",
        "tool_files",
        type=_PYTHON_FILE,
        multiple=True,
        metavar="FILE.py",
        help="Offer this file's @tool functions. Repeatable.",
    ),
    click.option(
        "--timeout", type=float, metavar="SECONDS", help="Limit a turn. Default: 3600; 0 is none."
    ),
    click.option(
        "--record",
        type=click.Path(dir_okay=False),
        metavar="FILE",
        help="Write the runtime's traffic here, for `run --replay`.",
    ),
]
_FEATURES = [
    click.option(
        "--project-instructions/--no-project-instructions",
        default=None,
        help="Give the model the workspace's AGENTS.md or CLAUDE.md. Default: yes.",
    ),
    click.option(
        "--os-sandbox/--no-os-sandbox",
        default=None,
        help="Run commands in an OS sandbox, where they need no approval.",
    ),
    click.option(
        "--network/--no-network", default=None, help="Let sandboxed commands use the network."
    ),
    click.option(
        "--writable",
        type=_FOLDER,
        multiple=True,
        callback=_or_none,
        metavar="DIR",
        help="Let the agent write here too, at --access workspace-write. Repeatable.",
    ),
    click.option(
        "--env",
        multiple=True,
        callback=_variables,
        metavar="NAME=VALUE",
        help="Set this variable for the agent's commands. Repeatable.",
    ),
    click.option(
        "--skills",
        type=_FOLDER,
        multiple=True,
        callback=_or_none,
        metavar="DIR",
        help="Offer the skills in this folder. Repeatable.",
    ),
    click.option(
        "--max-tokens",
        type=click.IntRange(min=0),
        metavar="N",
        help="Stop a turn that has used more tokens.",
    ),
    click.option(
        "--max-tool-calls",
        type=click.IntRange(min=0),
        metavar="N",
        help="Stop a turn that wants more tool calls.",
    ),
    click.option(
        "--credentials",
        "credentials_file",
        type=_PYTHON_FILE,
        metavar="FILE.py",
        help="Get each turn's API key from this file's function `credentials`.",
    ),
]


def selection_options(function: _Function) -> _Function:
    return add_options(function, *_SELECTION, _SESSION)


def turn_options(function: _Function) -> _Function:
    return add_options(
        function, *_SELECTION, _SESSION, _WORKSPACE, *_EXECUTION, *_FEATURES, _APPROVE
    )


def worker_options(function: _Function) -> _Function:
    """The flags of a turn, less those that a worker lacks or has in another form."""
    return add_options(function, *_SELECTION, _WORKSPACE, *_EXECUTION, *_FEATURES)


def editor_options(function: _Function) -> _Function:
    """The flags of a turn, less what an editor gives: the session, its folder and answers."""
    return add_options(function, *_SELECTION, *_EXECUTION, *_FEATURES)


def add_options(function: _Function, *options: Callable[[_Function], _Function]) -> _Function:
    for option in reversed(options):
        function = option(function)
    return function
