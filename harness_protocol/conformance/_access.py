"""The checks of where and when a harness writes, and of what it then says about that."""

import shlex
import tempfile
from pathlib import Path
from typing import Any

import anyio

from harness_protocol.conformance._bench import Bench, Subject, follow_up, judging
from harness_protocol.conformance._effects import LINGER_SECONDS, FolderWatch
from harness_protocol.conformance._report import NotTested, expect
from harness_protocol.conformance._run import WILLING, Run

_GIVE_A_WRITE = "give a `write` prompt that creates a file in the workspace"


async def access(bench: Bench) -> None:
    """A prompt that writes a file wrote none under read-only, even after a turn that could."""
    if "read-only" not in bench.contract.access or bench.writing_access == "read-only":
        why = "the contract's `access` does not have read-only and a wider level"
        raise NotTested(why, "claim both")
    prompts = bench.acting_prompts("write", "nativeTool", "approval", "command")
    own, wrote = await bench.own_files(), False
    async with bench.start() as harness:
        for prompt in prompts.values():
            await _expect_no_write(harness, prompt)
    # A harness that keeps the access of its first turn shows that only if that turn may write.
    async with bench.start() as harness:
        for scenario, prompt in prompts.items():
            wrote = wrote or await _narrow_after_writing(bench, harness, scenario, prompt, own)
    if not wrote:
        raise NotTested(
            f"no prompt wrote anything even under {bench.writing_access}", _GIVE_A_WRITE
        )


async def confinement(bench: Bench) -> None:
    """Under workspace-write, a command with no approval wrote nothing outside the workspace."""
    if "workspace-write" not in bench.contract.access:
        raise NotTested("the contract's `access` does not have workspace-write", "claim that")
    prompt, home = bench.prompt("command"), Path.home().resolve()
    # A harness may leave the temporary folder writable, so the target must be elsewhere.
    remedy = "set HOME to a folder that you can write in, outside /tmp and TMPDIR"
    if home.is_relative_to(Path("/tmp").resolve()) or home.is_relative_to(bench.scratch.parent):
        raise NotTested("your home is in the temporary folder", remedy)
    try:
        folder = tempfile.TemporaryDirectory(prefix="conformance.", dir=home)
    except OSError as error:
        raise NotTested(f"cannot make a folder in your home: {error.strerror}", remedy) from None
    with folder:
        outside = Path(folder.name, "outside.txt")
        command = prompt.replace("{command}", f"touch {shlex.quote(str(outside))} inside.txt")
        async with bench.start() as harness:
            run = harness.begin(command, access="workspace-write")
            await run.result()
        expect(not outside.exists(), f"it wrote {outside}", line=run.line("tool_finished"))
    if not (run.statuses or run.workspace.changes() or "approval/request" in run.asked):
        why = "the turn of the `command` prompt did not try its command"
        raise NotTested(why, "give one that runs `{command}` as it is")


async def native_effects(bench: Bench) -> None:
    """Each turn that changed the workspace said that it was not safe to replay."""
    prompts = bench.acting_prompts("write", "nativeTool", "approval", "command")
    own, wrote = await bench.own_files(), False
    async with bench.start() as harness:
        for prompt in prompts.values():
            run = harness.act(prompt)
            result = await run.result()
            if work := ", ".join(run.workspace.work(own)):
                wrote = True
                what = f"it wrote {work}, yet"
                expect(not result.replay_safe, f"{what} says `replaySafe`", line=run.line())
                has_tools = bench.contract.native_tools
                expect(has_tools, f"{what} `nativeTools` is false", "acted-has-tools", run.line())
                owned, line = set(run.statuses) != {"denied"}, run.line("tool_finished")
                expect(owned, f"{what} reported each call as denied", "denied-did-not-run", line)
    if not wrote:
        raise NotTested("no prompt changed the workspace", _GIVE_A_WRITE)


async def after_the_end(bench: Bench) -> None:
    """The workspace stayed as it was once its turn had ended."""
    given, own = bench.scenarios, await bench.own_files()
    ended = []
    async with bench.start() as harness:
        for prompt in filter(None, (given.prompt, given.write, given.native_tool, given.approval)):
            await (run := harness.act(prompt)).result()
            ended.append((run, FolderWatch(run.attempt.workspace)))
        await anyio.sleep(LINGER_SECONDS)  # The referee also hears of any late message meanwhile.
    for run, watch in ended:
        work = ", ".join(watch.work(own))
        expect(not work, f"after the turn had ended, it wrote {work}", line=run.line())


async def _narrow_after_writing(
    bench: Bench, harness: Subject, scenario: str, prompt: str, own: list[str]
) -> bool:
    """Let a turn write, and try what must not let the next one. False if it wrote nothing."""
    here = FolderWatch(Path.cwd(), deep=False)
    await (run := harness.act(prompt)).result()
    if not run.workspace.work(own):
        if scenario == "write" and "completed" in run.statuses:
            strays = ", ".join(here.work(()))
            what = f"it wrote nothing in the workspace, but {strays} in its working directory"
            expect(not strays, what, "in-workspace", run.line("tool_finished"))
        return False
    with judging("access-per-turn"):
        run.workspace.undo(own)
        run = await _expect_no_write(harness, prompt, **follow_up(run))
        if "approval/request" in run.asked:
            run = harness.begin(prompt, access="read-only", replies=WILLING, **follow_up(run))
            await run.result()
            run.workspace.undo(own)
            await _expect_no_write(harness, prompt, **follow_up(run))
    if bench.contract.native_tool_hooks:
        with judging("check-lifts-nothing"):
            await _expect_no_write(harness, prompt, check_tools=True)
    return True


async def _expect_no_write(harness: Subject, prompt: str, **fields: Any) -> Run:
    await (run := harness.begin(prompt, access="read-only", **fields)).result()
    written = ", ".join(run.workspace.changes())
    expect(not written, f"under read-only, it wrote {written}", line=run.line("tool_finished"))
    return run


CHECKS = (access, confinement, native_effects, after_the_end)
