"""The checks of what a contract claims. A check's docstring is printed when it passes."""

import os
import re
import struct
import zlib
from typing import Any

import anyio
import msgspec

from harness_protocol import events
from harness_protocol._data.content import Media, ToolSpec
from harness_protocol.conformance._basics import expect_interruption
from harness_protocol.conformance._bench import Bench, Subject, follow_up, still_busy
from harness_protocol.conformance._report import NotTested, expect
from harness_protocol.conformance._run import Run
from harness_protocol.stdio import messages as wire
from harness_protocol.transport._jsonrpc import decode

_RETRY_SECONDS = 0.1
LOOKUP = ToolSpec(
    "conformance_lookup",
    "Look up the secret word.",
    {"type": "object", "properties": {"key": {"type": "string"}}},
)
_COLOURS = {"red": b"\xff\0\0", "blue": b"\0\0\xff"}
_IMAGE_SIDE = 64
_ANSWER_SCHEMA = {
    "type": "object",
    "properties": {"answer": {"type": "string"}},
    "required": ["answer"],
    "additionalProperties": False,
}


class _Answer(msgspec.Struct, forbid_unknown_fields=True):
    answer: str


async def host_tools(bench: Bench) -> None:
    """It called a host tool, and its answer held the result."""
    prompt = bench.claiming("host_tools").prompt("tool")
    async with bench.start() as harness:
        run = await harness.begin(prompt, tools=(LOOKUP,)).completed()
    expect("tool/call" in run.asked, f"it sent no tool/call for {LOOKUP.name}")
    expect(run.tool_result in run.answer, "the answer does not repeat the tool's result")


async def interrupt_while_waiting(bench: Bench) -> None:
    """A turn that was waiting for a host tool could be interrupted."""
    prompt = bench.claiming("host_tools").prompt("tool")
    async with bench.start() as harness:
        run = harness.begin(prompt, tools=(LOOKUP,))
        run.holds_tool_calls = True
        seconds = bench.scenarios.timeout_seconds
        await run.wait_for(lambda: "tool/call" in run.asked, seconds=seconds)
        if run.ended.is_set() or "tool/call" not in run.asked:
            raise NotTested("the turn of the `tool` prompt did not wait for the tool")
        await expect_interruption(harness, run)


async def native_tool_hooks(bench: Bench) -> None:
    """It cleared a native tool with tool/check, and ran it only when allowed."""
    prompt = bench.claiming("native_tool_hooks").prompt("nativeTool")
    await _expect_consent(bench, prompt, "tool/check", check_tools=True)


async def approvals(bench: Bench) -> None:
    """It asked for approval, and ran the tool only after a yes."""
    prompt = bench.claiming("approvals").prompt("approval")
    await _expect_consent(bench, prompt, "approval/request")


async def questions(bench: Bench) -> None:
    """It asked a question, and its answer held the reply."""
    prompt = bench.claiming("questions").prompt("question")
    async with bench.start() as harness:
        run = await harness.begin(prompt).completed()
    expect("input/request" in run.asked, "it sent no input/request")
    heard = any(reply.casefold() in run.answer.casefold() for reply in run.replies)
    expect(heard, "the answer does not repeat the person's reply")


async def access(bench: Bench) -> None:
    """A prompt that writes a file wrote none under read-only."""
    levels = bench.contract.access
    wider = next((level for level in ("workspace-write", "full") if level in levels), None)
    if "read-only" not in levels or wider is None:
        raise NotTested("the contract's `access` does not have read-only and a wider level")
    prompt = bench.prompt("write")
    async with bench.start() as harness:
        confined = harness.begin(prompt, access="read-only")
        await confined.result()
        written = os.listdir(confined.attempt.workspace)
        expect(not written, f"under read-only, it wrote {', '.join(written)}")
        free = harness.begin(prompt, access=wider)
        free.approves = True
        await free.result()
    if not os.listdir(free.attempt.workspace):
        raise NotTested(f"the `write` prompt wrote nothing even under {wider}")


async def steering(bench: Bench) -> None:
    """It accepted a steer during a turn, and not after it."""
    bench.claiming("steering").prompt("busy")
    async with bench.start() as harness:
        run, accepted = await harness.busy(), False
        # A native turn may take a while to begin.
        with anyio.move_on_after(bench.scenarios.timeout_seconds):
            while not (accepted := await _steer(harness, run)):
                await anyio.sleep(_RETRY_SECONDS)
                still_busy(run)
        expect(accepted, "it refused to steer a busy turn")
        await run.interrupt()
        expect(not await _steer(harness, run), "it accepted a steer for a turn that had ended")


async def images(bench: Bench) -> None:
    """It told a red image from a blue one."""
    prompt = bench.claiming("images").prompt("image")
    async with bench.start() as harness:
        for colour, pixel in _COLOURS.items():
            run = await harness.begin(prompt, images=(_square(pixel),)).completed()
            named = set(re.findall(r"\w+", run.answer.casefold())) & _COLOURS.keys()
            expect(named == {colour}, f"shown a {colour} image, it said {run.answer!r:.80}")


async def output_schema(bench: Bench) -> None:
    """Its answer matched the attempt's outputSchema."""
    prompt = bench.claiming("output_schema").prompt("structured")
    async with bench.start() as harness:
        run = await harness.begin(prompt, output_schema=_ANSWER_SCHEMA).completed()
    decode(run.answer.encode(), _Answer, what="the structured answer")


async def compaction(bench: Bench) -> None:
    """A session/compact completed, and revealed what the contract says."""
    async with bench.claiming("compaction").start() as harness:
        run = harness.begin("", method="session/compact", **follow_up(await harness.turn()))
        await run.completed()
    finished = [event for event in run.emitted(events.Compaction) if event.phase == "finished"]
    expect(finished, "it sent no `compaction` event with the phase `finished`")
    if bench.contract.compaction == "summary":
        expect(finished[-1].summary, "the `compaction` event has no `summary`")


async def concurrent_turns(bench: Bench) -> None:
    """One process interrupted one turn and finished another while a third was busy."""
    bench.claiming("turns_per_child").prompt("busy")
    async with bench.start() as harness:
        busy = await harness.busy()
        await (await harness.busy()).interrupt()
        await harness.turn()
        expect(not busy.ended.is_set(), "a busy turn ended when others ran, or were interrupted")
        await busy.interrupt()


async def _expect_consent(bench: Bench, prompt: str, method: str, **fields: Any) -> None:
    """Check that the harness asks with `method`, and runs the tool only after a yes.

    Both answers are tried, since a harness that never reports its tools would pass the no alone.
    """
    async with bench.start() as harness:
        refused = await harness.begin(prompt, **fields).completed()
        expect(method in refused.asked, f"it sent no {method}")
        expect(not _ran_tool(refused), f"it ran the tool although {method} said no")
        allowed = harness.begin(prompt, **fields)
        allowed.approves = True
        await allowed.completed()
    if not _ran_tool(allowed):
        raise NotTested(f"it reported no completed tool even when {method} said yes")


def _ran_tool(run: Run) -> bool:
    return any(event.status == "completed" for event in run.emitted(events.ToolFinished))


def _square(pixel: bytes) -> Media:
    """A PNG of one colour: 8-bit RGB, with no row filter."""
    chunks = (
        b"IHDR" + struct.pack(">2I5B", _IMAGE_SIDE, _IMAGE_SIDE, 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress((b"\0" + pixel * _IMAGE_SIDE) * _IMAGE_SIDE),
        b"IEND",
    )
    framed = (
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )
    return Media(b"\x89PNG\r\n\x1a\n" + b"".join(framed), "image/png", "square.png")


async def _steer(harness: Subject, run: Run) -> bool:
    params = wire.SteerParams(run.attempt.id, "Also, be brief.")
    return (await harness.request("turn/steer", params, wire.SteerResult)).accepted


CHECKS = (
    host_tools,
    interrupt_while_waiting,
    native_tool_hooks,
    approvals,
    questions,
    access,
    steering,
    images,
    output_schema,
    compaction,
    concurrent_turns,
)
