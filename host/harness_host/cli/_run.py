"""`harness-host run`: runs one turn and prints its result."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import anyio
import click
import msgspec

from harness_host import Host
from harness_host.cli._exit import turn_exit_code
from harness_host.cli._input_files import read_limited
from harness_host.cli._interrupts import Interrupts
from harness_host.cli._options import config_path, examples
from harness_host.cli._stage import Stage
from harness_host.cli._stdin import read_prompt, warn_of_unread_input
from harness_host.cli._streams import divert_stdout
from harness_host.cli._tool_files import load_tools
from harness_host.cli._turn_options import turn_options
from harness_protocol import TurnResult
from harness_protocol.errors import InputError

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(
    "run",
    epilog=examples(
        'harness-host run "What does this repository do?"',
        'git diff | harness-host run "Review this change" -',
        'harness-host run --session work --access workspace-write "Fix the failing test"',
        'harness-host run --json --output-schema schema.json "List the open TODOs"',
    ),
)
@click.argument("words", nargs=-1, metavar="PROMPT | - | PROMPT -")
@turn_options
@click.option("--image", "images", type=_FILE, multiple=True, help="Attach this image. Repeatable.")
@click.option("--output-schema", type=_FILE, help="The answer must match this JSON Schema.")
@click.option("--json", "as_json", is_flag=True, help="Print one result object, on failure too.")
@click.option("--jsonl", is_flag=True, help="Print each event as a line of JSON.")
def command(
    words: tuple[str, ...],
    session: str | None,
    approve: str,
    tool_files: tuple[str, ...],
    record: str | None,
    output_schema: Path | None,
    as_json: bool,
    jsonl: bool,
    **options: Any,
) -> None:
    """Run one turn. The answer goes to stdout, and progress to stderr.

    With -, the prompt is read from stdin, or stdin is added to it. Without --session, nothing is
    stored.
    """
    if as_json and jsonl:
        raise click.UsageError("Choose one of --json and --jsonl.")
    options["output"] = _read_schema(output_schema) if output_schema else None
    stage = Stage("json" if as_json else "jsonl" if jsonl else "text", approve=approve)
    with divert_stdout():
        host = Host(config_path(), record=record, tools=load_tools(tool_files), **stage.handlers)
    prompt = read_prompt(words)
    warned = warn_of_unread_input()
    result = run_turn(host, stage, prompt, options, session=session)
    if not warned:  # A slow command may have written since.
        warn_of_unread_input()
    sys.exit(turn_exit_code(result))


def run_turn(
    host: Host, stage: Stage, prompt: str, options: Mapping[str, Any], *, session: str | None = None
) -> TurnResult:
    """Open the host, play one turn and close the host, which waits for `agent_end` hooks."""

    async def play() -> TurnResult:
        async with host:
            owner = host if session is None else host.session(session)
            return await stage.play(owner.stream(prompt, **options), interrupts)

    with Interrupts(stage.abandon) as interrupts, divert_stdout():
        return anyio.run(play)


def _read_schema(path: Path) -> dict[str, Any] | bool:
    from harness_host.tools._output import MAX_SCHEMA_BYTES  # Most turns want plain text.

    try:
        text = read_limited(path, MAX_SCHEMA_BYTES).decode("utf-8-sig")
        schema: dict[str, Any] | bool = msgspec.json.decode(text, type=dict[str, Any] | bool)
        return schema
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} must hold a JSON Schema object: {error}") from None
