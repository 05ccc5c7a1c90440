"""The top-level command. It imports a subcommand only to run it."""

import atexit
import gc
import importlib
from itertools import takewhile
from typing import Any

import click

from harness_host.cli._exit import INTERRUPTED, exit_code, print_failure
from harness_host.cli._logs import show_logs
from harness_host.cli._options import add_shared_options, examples
from harness_host.cli._print import print_error
from harness_host.cli._streams import prepare_streams
from harness_protocol import __version__
from harness_protocol.errors import HostError, InputError

# Each subcommand is `command` in the module `_NAME`. The summaries are here so that --help need not
# import those modules.
_COMMANDS = {
    "run": "Run one turn and print the answer.",
    "chat": "Hold a conversation in the terminal.",
    "worker": "Run submitted turns until stopped.",
    "turns": "Show, attach to and interrupt a turn of any process.",
    "requests": "List, approve, deny and answer what waits for a person.",
    "demo": "Watch a scripted turn. Needs no account.",
    "status": "Show which model and runtime a turn would use.",
    "harnesses": "List the runtimes, with version, login and contract.",
    "doctor": "Check the config, the programs and the store.",
    "sessions": "List, read, search, export, fork, rewind and clear sessions.",
    "store": "Copy the SQLite store to PostgreSQL, or forget a machine.",
    "usage": "Add up tokens and cost, by model.",
    "conformance": "Test a harness against the protocol.",
    "scripted-model": "Serve a model that plays a script, for tests.",
    "serve": "Serve the host in JSON-RPC on stdin and stdout.",
    "acp": "Be an editor's agent, in the Agent Client Protocol.",
    "adapter": "Serve one runtime to a host at the other end of a launcher.",
}
_OBJECTS_BEFORE_COLLECTING = 150_000  # More than a command's start makes, of which few are garbage.
_OBJECTS_BETWEEN_COLLECTIONS = 10_000


def _collect_more_often(*_: object) -> None:
    """A command that lasts until its first collection must keep its memory and its pauses small."""
    # A callback that stayed would swallow each Ctrl-C that comes during a collection.
    gc.callbacks.remove(_collect_more_often)
    if gc.get_threshold()[0] == _OBJECTS_BEFORE_COLLECTING:
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


class _Main(click.Group):
    """The top-level click group, which loads subcommands lazily and maps errors to exit codes."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the command as the process's entry point, with garbage collection tuned for that."""
        # By default, garbage collection during imports and at exit takes a fifth of a quick
        # command's time.
        gc.set_threshold(_OBJECTS_BEFORE_COLLECTING)
        gc.callbacks.append(_collect_more_often)
        atexit.register(gc.freeze)
        return super().__call__(*args, **kwargs)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _COMMANDS and cmd_name not in self.commands:
            module = cmd_name.replace("-", "_")
            command = importlib.import_module(f"harness_host.cli._{module}").command
            command.name, command.short_help = cmd_name, _COMMANDS[cmd_name]
            self.add_command(add_shared_options(command))
        return self.commands.get(cmd_name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        try:
            return super().resolve_command(ctx, args)
        except click.NoSuchCommand:  # Click would suggest only the commands that are loaded.
            raise click.NoSuchCommand(args[0], possibilities=_COMMANDS, ctx=ctx) from None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        """Run the subcommand, and turn whatever stops it into a message and an exit code."""
        # Read the flags from the raw arguments, since a usage error leaves no parsed options.
        flags = set(takewhile("--".__ne__, ctx.args))
        prepare_streams()
        show_logs()
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            print_failure(InputError(error.format_message()), ctx.invoked_subcommand, flags)
            raise
        except HostError as error:
            print_failure(error, ctx.invoked_subcommand, flags)
            print_error(error.message)
            ctx.exit(exit_code(error.kind))
        except KeyboardInterrupt:
            print_failure(None, ctx.invoked_subcommand, flags)
            ctx.exit(INTERRUPTED)


@add_shared_options
@click.group(
    "harness-host",
    cls=_Main,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=examples(
        "harness-host demo",
        'harness-host run "What does this repository do?"',
        "harness-host run --help",
        'eval "$(_HARNESS_HOST_COMPLETE=bash_source harness-host)"  # completion; or zsh_source',
    ),
)
@click.version_option(__version__, message="%(prog)s %(version)s")
def main() -> None:
    """Run agent turns on Codex, the Claude CLI, ACP agents or your own harness."""
