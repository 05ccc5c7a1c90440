"""`harness-host acp`: the host as an editor's agent."""

from typing import Any

import click

from harness_host import Host
from harness_host._spec import check_values
from harness_host.cli._options import config_path, examples
from harness_host.cli._python_files import load_code
from harness_host.cli._turn_options import editor_options


@click.command(
    epilog=examples(
        "harness-host acp",
        "harness-host acp --agent coder --access workspace-write --tools mine.py",
        "acpx --agent 'harness-host acp' exec 'What does this repository do?'",
    ),
)
@editor_options
def command(tool_files: tuple[str, ...], credentials_file: str | None, **options: Any) -> None:
    """Be the agent of an editor such as Zed, in the Agent Client Protocol on stdin and stdout.

    The editor starts this command. Each session begins with --model, --access and --thinking, and
    the editor can then choose others. End of input interrupts the running turns and stops it.
    """
    from harness_host._acp._agent import Agent
    from harness_host.server._lifetime import run_on_stdio

    def new_host() -> Host:
        host = Host(config_path(), **options, **load_code(tool_files, credentials_file))
        # The config's own model need not be usable, because the editor may choose another.
        check_values(options)
        host.config.agent(options["agent"])
        if options["model"]:
            host.select()
        return host

    if signal := run_on_stdio(new_host, Agent):
        raise SystemExit(128 + signal)
