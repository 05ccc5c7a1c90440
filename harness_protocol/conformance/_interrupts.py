"""The checks of pings and interrupts during a turn."""

from contextlib import AsyncExitStack, suppress
from typing import Any

import anyio
import anyio.lowlevel

from harness_protocol.conformance._basics import expect_responses
from harness_protocol.conformance._bench import Bench, Subject, follow_up, judging, still_busy
from harness_protocol.conformance._capabilities import LOOKUP
from harness_protocol.conformance._effects import LINGER_SECONDS, FolderWatch
from harness_protocol.conformance._report import NotTested, expect
from harness_protocol.conformance._run import Replies, Run
from harness_protocol.stdio import messages as wire

# For a busy turn to start its command, and for a write that was under way at the end to land.
_SETTLE_SECONDS = 0.3
_HOLD_SECONDS = 5.0
_TICK = "for tick in $(seq 300); do echo $tick >> ticks.txt; sleep 0.1; done"
_NO_WAIT = (
    "no turn waited for the host",
    "give a `tool`, `question`, `approval` or `nativeTool` prompt, with its claim",
)


async def ping_while_busy(bench: Bench) -> None:
    """During a turn, ping was answered and listed the attempt."""
    bench.prompt("busy")
    async with bench.start() as harness:
        run = await harness.busy()
        running = await harness.running()
        if harness.referee.response_of(run.attempt.id) is not None:
            await run.ended.wait()
        still_busy(run)
        expect(run.attempt.id in running, "ping omits the running attempt, so a host would end it")
        await run.interrupt()


async def interrupt(bench: Bench) -> None:
    """A busy turn ended as interrupted in time, even at its start, and the next turn worked."""
    prompt = bench.prompt("busy")
    async with bench.start() as harness:
        run = await harness.busy()
        await _expect_interruption(harness, run)
        with judging("interrupt-answered"):
            await expect_responses(bench, harness, *harness.referee.unanswered)
        await harness.turn(**follow_up(run))
        with judging("early-interrupt"):
            run = harness.act(prompt)
            while run.attempt.id not in harness.attempts and not run.ended.is_set():
                await anyio.lowlevel.checkpoint()
            await _expect_interruption(harness, run)


async def interrupt_stops_work(bench: Bench) -> None:
    """After an interrupt, the workspace stayed as it was and no command was left running."""
    if not (bench.scenarios.busy or bench.scenarios.command):
        bench.prompt("busy")
    own, tried = await bench.own_files(), False
    async with bench.start() as harness:
        if bench.scenarios.command:
            run = harness.act(bench.scenarios.command.replace("{command}", _TICK))
            with anyio.move_on_after(bench.scenarios.timeout_seconds):
                while not (run.workspace.work(own) or run.ended.is_set()):
                    await run.wait_for(lambda: False, seconds=_SETTLE_SECONDS / 10)
            if tried := not run.ended.is_set():
                await _expect_stillness(run, own)
        if bench.scenarios.busy:
            with suppress(NotTested):
                await _stop_busy_turns(harness, own)
                tried = True
    if not tried:
        remedy = "give a `busy` prompt that goes on until it is interrupted"
        raise NotTested("each turn ended by itself", remedy)


async def late_interrupt(bench: Bench) -> None:
    """An interrupt of an ended attempt was answered, and spared the turns after it."""
    async with bench.start() as harness:
        run = await harness.turn()
        late = wire.AttemptParams(run.attempt.id)
        await harness.request("turn/interrupt", late, wire.Empty)
        run = await harness.turn(**follow_up(run))
        if bench.scenarios.busy:
            with suppress(NotTested):
                busy = await harness.busy(**follow_up(run))
                await harness.request("turn/interrupt", late, wire.Empty)
                await busy.wait_for(lambda: False, seconds=_SETTLE_SECONDS)
                if busy.ended.is_set():
                    spared = (await busy.result()).status != "interrupted"
                    expect(spared, "it stopped the turn that was running", line=busy.line())
                await busy.interrupt()


async def interrupt_while_waiting(bench: Bench) -> None:
    """A turn that was waiting for the host answered a ping, and could be interrupted."""
    waited = False
    async with bench.start() as harness:
        for method, prompt, fields in waiting_turns(bench):
            run = harness.act(prompt, replies=Replies(holds=method), **fields)
            if await run.is_held():
                waited = True
                listed = run.attempt.id in await harness.running()
                expect(listed, f"ping omits an attempt that waits for {method}")
                await _expect_interruption(harness, run)
            await run.interrupt()
    if not waited:
        raise NotTested(*_NO_WAIT)


async def patience(bench: Bench) -> None:
    """Its turns still waited for the host after 5 s without an answer."""
    held = []
    async with AsyncExitStack() as stack:
        for method, prompt, fields in waiting_turns(bench):
            harness = await stack.enter_async_context(bench.start())
            run = harness.act(prompt, replies=Replies(holds=method), **fields)
            if await run.is_held():
                held.append((method, run))
        if not held:
            raise NotTested(*_NO_WAIT)
        await held[0][1].wait_for(lambda: False, seconds=_HOLD_SECONDS)
        for method, run in held:
            what = f"the turn ended while {method} had no answer"
            expect(not run.ended.is_set(), what, line=run.line())
            run.release()
            await run.result()


def waiting_turns(bench: Bench) -> list[tuple[str, str, dict[str, Any]]]:
    """The method, the prompt and the fields of each turn that should send the host a request."""
    claims, given = bench.contract, bench.scenarios
    turns: list[tuple[bool, str, str | None, dict[str, Any]]] = [
        (claims.host_tools, "tool/call", given.tool, {"tools": (LOOKUP,)}),
        (claims.questions, "input/request", given.question, {}),
        (claims.approvals, "approval/request", given.approval, {}),
        (claims.native_tool_hooks, "tool/check", given.native_tool, {"check_tools": True}),
    ]
    return [(method, text, fields) for claim, method, text, fields in turns if claim and text]


async def _expect_interruption(harness: Subject, run: Run) -> None:
    await run.interrupt()
    seconds = wire.INTERRUPT_GRACE_SECONDS
    expect(
        not harness.ignored_interrupt,
        f"the turn had no response within {seconds:g} s of turn/interrupt",
    )
    harness.check()
    result = (harness.referee.response_of(run.attempt.id) or {}).get("result")
    expect(isinstance(result, dict), "the interrupted turn had no result", line=run.line())
    status = (result or {}).get("status", "completed")
    what = f"the interrupted turn's `status` is {status!r}"
    expect(status == "interrupted", what, line=run.line())


async def _expect_stillness(run: Run, own: list[str]) -> None:
    await run.interrupt()
    await anyio.sleep(_SETTLE_SECONDS)
    watch = FolderWatch(run.attempt.workspace)
    await anyio.sleep(LINGER_SECONDS)
    work = watch.work(own)
    expect(not work, f"after the turn had ended, it wrote {', '.join(work)}", line=run.line())


async def _stop_busy_turns(harness: Subject, own: list[str]) -> None:
    """Fail if two interrupted turns of one session each leave a process or make a last write.

    One alone proves nothing. The process may be a helper that the next turn uses again, and the
    write may have crossed with the interrupt, which is why the second turn runs for longer.
    """
    run = await harness.turn()
    left: dict[int, str] = {}
    wrote: list[str] = []
    for seconds in (_SETTLE_SECONDS, _SETTLE_SECONDS + LINGER_SECONDS):
        before = harness.processes()
        run = await harness.busy(**follow_up(run))
        await anyio.sleep(seconds)
        still_busy(run)
        during, was_quiet = harness.processes(), not run.workspace.work(own)
        await _expect_stillness(run, own)
        wrote_before, wrote = wrote, run.workspace.work(own) if was_quiet else []
        what = f"once it was interrupted, it wrote {', '.join(wrote)}"
        expect(not (wrote and wrote_before), what, line=run.line())
        after = harness.processes()
        earlier = {command for pid, command in left.items() if pid in after}
        left = {pid: after[pid] for pid in during if pid in after and pid not in before}
        leaked = sorted(earlier & set(left.values()))
        what = f"each interrupted turn left a process running: {', '.join(leaked)}"
        expect(not leaked, what, "commands-stop", run.line())
        if not (left or wrote):
            return
        if left:  # If it is the turn's command, it may yet write.
            await _expect_stillness(run, own)
        run.workspace.undo(own)


CHECKS = (
    ping_while_busy,
    interrupt,
    interrupt_stops_work,
    late_interrupt,
    interrupt_while_waiting,
    patience,
)
