"""`harness-host run`: runs one turn and prints its result, or submits it to a worker."""

import hashlib
import os
import sys
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import anyio
import click
import msgspec
from click.core import ParameterSource

from harness_host import Host
from harness_host._spec import TurnSpec, is_launched
from harness_host.cli._exit import turn_exit_code
from harness_host.cli._input_files import read_limited
from harness_host.cli._interrupts import Interrupts
from harness_host.cli._options import config_path, examples
from harness_host.cli._print import print_data, print_json, print_note
from harness_host.cli._python_files import load_code
from harness_host.cli._stage import Form, Stage, choose_form
from harness_host.cli._stdin import read_prompt, warn_of_unread_input
from harness_host.cli._streams import divert_stdout
from harness_host.cli._turn_options import turn_options
from harness_host.cli._waits import warn_if_no_worker
from harness_protocol import TurnResult
from harness_protocol.errors import InputError

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_WORKERS_OWN = {
    "approve": "--approve",
    "tool_files": "--tools",
    "credentials_file": "--credentials",
    "record": "--record",
}


@click.command(
    "run",
    epilog=examples(
        'harness-host run "What does this repository do?"',
        'git diff | harness-host run "Review this change" -',
        'harness-host run --session work --access workspace-write "Fix the failing test"',
        'harness-host run --os-sandbox --max-tool-calls 20 --file sales.csv "Sum it by month"',
        'harness-host run --json --output-schema schema.json "List the open TODOs"',
        'harness-host run --detach --session acme:42 --idempotency-key hook-9 "Refund order 7"',
    ),
)
@click.argument("words", nargs=-1, metavar="PROMPT | - | PROMPT -")
@turn_options
@click.option("--image", "images", type=_FILE, multiple=True, help="Attach this image. Repeatable.")
@click.option(
    "--file",
    "files",
    type=_FILE,
    multiple=True,
    help="Attach this PDF, CSV or the like. Repeatable.",
)
@click.option("--output-schema", type=_FILE, help="The answer must match this JSON Schema.")
@click.option(
    "--replay",
    type=click.Path(dir_okay=False),
    metavar="FILE",
    help="Play what --record wrote. Needs no prompt, program, key or config.",
)
@click.option(
    "--detach", is_flag=True, is_eager=True, help="Leave the turn to a worker, and print its id."
)
@click.option(
    "--idempotency-key", metavar="KEY", help="The same key gives the same turn, not a second one."
)
@click.option("--json", "as_json", is_flag=True, help="Print one result object, on failure too.")
@click.option("--jsonl", is_flag=True, help="Print each event as a line of JSON.")
def command(
    words: tuple[str, ...],
    session: str | None,
    approve: str,
    tool_files: tuple[str, ...],
    credentials_file: str | None,
    record: str | None,
    replay: str | None,
    output_schema: Path | None,
    detach: bool,
    as_json: bool,
    jsonl: bool,
    **options: Any,
) -> None:
    """Run one turn. The answer goes to stdout, and progress to stderr.

    With -, the prompt is read from stdin, or stdin is added to it. Without --session, nothing is
    stored, except that --detach and --approve defer give the turn a session of its own.
    """
    form = choose_form(as_json, jsonl)
    if replay is not None:
        from harness_host.cli._replay import replay_turns

        runtime = options["runtime"]
        sys.exit(
            replay_turns(replay, form, runtime=runtime, tool_files=tool_files, approve=approve)
        )
    options["output"] = _read_schema(output_schema) if output_schema else None
    if session is None and (detach or approve == "defer"):
        # Another process can reach a turn and its requests only if they are stored.
        session = _new_session(options["idempotency_key"])
        if not detach:
            print_note(f"So that its requests can be answered, this turn is in session {session}.")
    if detach:
        assert session is not None
        _submit(words, session, options, form)
        return
    stage = Stage(form, approve=approve)
    with divert_stdout():
        code = load_code(tool_files, credentials_file)
        host = Host(config_path(), record=record, **code, **stage.handlers)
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
            return await stage.play(host, owner.stream(prompt, **options), interrupts)

    with Interrupts(stage.abandon) as interrupts, divert_stdout():
        return anyio.run(play)


def _submit(words: tuple[str, ...], session: str, options: dict[str, Any], form: Form) -> None:
    context = click.get_current_context()
    for name, flag in _WORKERS_OWN.items():
        if context.get_parameter_source(name) is not ParameterSource.DEFAULT:
            raise click.UsageError(
                f"With --detach, a worker runs the turn, so give {flag} to `harness-host worker`."
            )
    if form == "jsonl":
        raise click.UsageError("--detach prints no events. Use `turns attach --jsonl` for those.")
    with divert_stdout():
        host = Host(config_path())
    agent = host.config.agent(options["agent"])
    prompt = read_prompt(words)
    warn_of_unread_input()

    async def agents_workspace() -> str | None:
        pins = {name: options[name] for name in ("model", "runtime")}
        spec = TurnSpec(session=host.session(session).key, agent=agent.id, **pins)
        is_far = await is_launched(host.config, host._selector, host._open_store(), spec)
        return agent.written.workspace if is_far else agent.workspace

    async def submit() -> None:
        async with host:
            # Left out, the workspace would be the worker's, and not the one that `run` uses.
            options["workspace"] = options["workspace"] or await agents_workspace() or os.curdir
            turn = await host.session(session).submit(prompt, **options)
            if form == "json":
                print_json(await turn.status())
            else:
                print_data(turn.id)
            await warn_if_no_worker(host, turn.id)

    anyio.run(submit)


def _new_session(idempotency_key: str | None) -> str:
    """A turn's own session. It follows from any idempotency key, or a retry would get another."""
    if idempotency_key is None:
        return f"run-{datetime.now():%Y%m%d}-{os.urandom(6).hex()}"
    return f"run-{hashlib.sha256(os.fsencode(idempotency_key)).hexdigest()[:20]}"


def _read_schema(path: Path) -> dict[str, Any] | bool:
    from harness_host.tools._output import MAX_SCHEMA_BYTES  # Most turns want plain text.

    try:
        text = read_limited(path, MAX_SCHEMA_BYTES).decode("utf-8-sig")
        schema: dict[str, Any] | bool = msgspec.json.decode(text, type=dict[str, Any] | bool)
        return schema
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} must hold a JSON Schema object: {error}") from None
