"""The flags that say where and how a turn runs."""

from collections.abc import Callable
from typing import Any, TypeVar, get_args

import click

from harness_protocol import ACCESS_LEVELS, Thinking

_Function = TypeVar("_Function", bound=Callable[..., Any])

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
_EXECUTION = [
    click.option(
        "--cwd",
        "workspace",
        type=click.Path(exists=True, file_okay=False, resolve_path=True),
        metavar="DIR",
        help="The workspace. Default: the agent's, else this directory.",
    ),
    click.option("--access", type=click.Choice(ACCESS_LEVELS), help="What the agent may change."),
    click.option("--thinking", type=click.Choice(get_args(Thinking)), help="How hard it reasons."),
    click.option(
        "--tools",
        "tool_files",
        type=click.Path(exists=True, dir_okay=False),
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
        help="Write the runtime's wire traffic here, for replay in a test.",
    ),
]


def selection_options(function: _Function) -> _Function:
    return _add(function, *_SELECTION, _SESSION)


def turn_options(function: _Function) -> _Function:
    return _add(function, *_SELECTION, _SESSION, *_EXECUTION, _APPROVE)


def worker_options(function: _Function) -> _Function:
    """The flags of a turn, less those that a worker lacks or has in another form."""
    return _add(function, *_SELECTION, *_EXECUTION)


def _add(function: _Function, *options: Callable[[_Function], _Function]) -> _Function:
    for option in reversed(options):
        function = option(function)
    return function
