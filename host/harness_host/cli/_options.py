"""What all commands share: `--config`, the logging flags, `--json` and examples in the help."""

from typing import TypeVar

import click

from harness_host.cli._logs import show_logs

_Command = TypeVar("_Command", bound=click.Command)
_PREFIX = "harness_host."  # `Context.meta` is shared by a command and all that it nests in.

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def examples(*lines: str) -> str:
    """An `epilog` that shows command lines as they are written."""
    return "\n  ".join(("\b\nExamples:", *lines))


def config_path() -> str | None:
    """The value of `--config`, wherever on the command line it was given."""
    return click.get_current_context().meta.get(_PREFIX + "config")


def add_shared_options(command: _Command) -> _Command:
    """Add `--config` and the logging flags to `command` and its subcommands.

    The values are not passed to the commands' functions. Read `--config` with `config_path`.
    """
    shared = [
        click.Option(
            ["--config"],
            type=click.Path(readable=False),
            metavar="FILE",
            is_eager=True,  # It says whether the folders of other flags are on this machine.
            help="The config. Default: $HARNESS_HOST_CONFIG, else the user's own.",
        ),
        click.Option(["--verbose"], is_flag=True, help="Log the selection and the child's stderr."),
        click.Option(["--log-json"], is_flag=True, help="Log the same, as JSON lines."),
    ]
    for option in shared:
        option.expose_value, option.callback = False, _remember
    command.params += shared
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            add_shared_options(subcommand)
    return command


def _remember(ctx: click.Context, option: click.Parameter, value: str | bool | None) -> None:
    if value is None or value is False:
        return
    ctx.meta[f"{_PREFIX}{option.name}"] = value
    if option.name != "config":
        show_logs(verbose=True, as_json=_PREFIX + "log_json" in ctx.meta)
