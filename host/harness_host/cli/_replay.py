"""`harness-host run --replay`: shows the turns of a recording."""

from contextlib import nullcontext

import anyio
import click
from click.core import ParameterSource

from harness_host.cli._exit import turn_exit_code
from harness_host.cli._interrupts import Interrupts
from harness_host.cli._python_files import load_code
from harness_host.cli._stage import Form, Stage
from harness_host.cli._streams import divert_stdout
from harness_host.testing._replay import Replay

# The recording decides everything else about its turns. A prompt is allowed and ignored, so that
# the recorded command works with --replay in the place of --record.
_USED = ("replay", "runtime", "tool_files", "approve", "as_json", "jsonl", "words")


def replay_turns(
    path: str, form: Form, *, runtime: str | None, tool_files: tuple[str, ...], approve: str
) -> int:
    """Show each turn as `run` would, and return the exit code of the last."""
    given = _given_flags()
    if unused := [flag for name, flag in given.items() if name not in _USED]:
        raise click.UsageError(f"With --replay, the recording sets up the turn. Drop {unused[0]}.")
    if approve == "defer":
        raise click.UsageError("A replay stores no request, so it cannot use --approve defer.")
    stage = Stage(form, approve=approve)
    handler = (stage.handlers["approve"] or (lambda _: False)) if "approve" in given else None

    async def play(replay: Replay) -> int:
        code = 0
        async with replay:
            async for turn in replay:
                code = turn_exit_code(await stage.play(replay._host, nullcontext(turn), interrupts))
                if interrupts.received:
                    break
        return code

    with divert_stdout():
        tools = load_code(tool_files, None).get("tools") or ()
        replay = Replay(path, runtime=runtime, tools=tools, approve=handler)
        with Interrupts(stage.abandon) as interrupts:
            return anyio.run(play, replay)


def _given_flags() -> dict[str, str]:
    """The flags on the command line, by their parameters' names. Those of every command are not."""
    context = click.get_current_context()
    return {
        parameter.name: parameter.opts[0]
        for parameter in context.command.params
        if parameter.name and parameter.name in context.params
        if context.get_parameter_source(parameter.name) is ParameterSource.COMMANDLINE
    }
