"""The checks of what a contract claims. Each one's docstring is its promise."""

import base64
import os

import anyio
import msgspec

from harness_protocol import events
from harness_protocol._content import Media, ToolSpec
from harness_protocol._harness import Contract
from harness_protocol._jsonrpc import decode
from harness_protocol.conformance._basics import expect_interruption
from harness_protocol.conformance._bench import Bench, Subject, follow_up, still_busy
from harness_protocol.conformance._report import NotTested, expect
from harness_protocol.conformance._run import Run
from harness_protocol.stdio import messages as wire

_RETRY_SECONDS = 0.1
_LOOKUP = ToolSpec(
    "conformance_lookup",
    "Look up the secret word.",
    {"type": "object", "properties": {"key": {"type": "string"}}},
)
_PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
)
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
    prompt = _claimed(bench, "host_tools").prompt("tool")
    async with bench.start() as harness:
        run = await harness.begin(prompt, tools=(_LOOKUP,)).completed()
    expect("tool/call" in run.asked, f"it sent no tool/call for {_LOOKUP.name}")
    expect(run.tool_result in run.answer, "the answer does not repeat the tool's result")


async def interrupt_while_waiting(bench: Bench) -> None:
    """A turn that was waiting for a host tool could be interrupted."""
    prompt = _claimed(bench, "host_tools").prompt("tool")
    async with bench.start() as harness:
        run = harness.begin(prompt, tools=(_LOOKUP,))
        run.holds_tool_calls = True
        seconds = bench.scenarios.timeout_seconds
        await run.wait_for(lambda: "tool/call" in run.asked, seconds=seconds)
        if run.ended.is_set() or "tool/call" not in run.asked:
            raise NotTested("the turn of the `tool` prompt did not wait for the tool")
        await expect_interruption(harness, run)


async def native_tool_hooks(bench: Bench) -> None:
    """It cleared a native tool with tool/check, and did not run it when denied."""
    prompt = _claimed(bench, "native_tool_hooks").prompt("nativeTool")
    async with bench.start() as harness:
        run = harness.begin(prompt, check_tools=True)
        await run.completed()
    expect("tool/check" in run.asked, "with `checkTools` set, it sent no tool/check")
    expect(not _ran_native_tool(run), "it ran the tool although tool/check denied it")


async def approvals(bench: Bench) -> None:
    """It asked for approval, and took no for an answer."""
    prompt = _claimed(bench, "approvals").prompt("approval")
    async with bench.start() as harness:
        run = await harness.begin(prompt).completed()
    expect("approval/request" in run.asked, "it sent no approval/request")
    expect(not _ran_native_tool(run), "it ran the tool although approval was refused")


async def questions(bench: Bench) -> None:
    """It asked a question, and then completed the turn."""
    prompt = _claimed(bench, "questions").prompt("question")
    async with bench.start() as harness:
        run = await harness.begin(prompt).completed()
    expect("input/request" in run.asked, "it sent no input/request")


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
    _claimed(bench, "steering").prompt("busy")
    async with bench.start() as harness:
        run, accepted = await harness.busy(), False
        # A native turn may take a while to begin.
        with anyio.move_on_after(bench.settings.request_timeout_seconds):
            while not (accepted := await _steer(harness, run)):
                await anyio.sleep(_RETRY_SECONDS)
                still_busy(run)
        expect(accepted, "it refused to steer a busy turn")
        await run.interrupt()
        expect(not await _steer(harness, run), "it accepted a steer for a turn that had ended")


async def images(bench: Bench) -> None:
    """A turn with an image completed."""
    async with _claimed(bench, "images").start() as harness:
        await harness.turn(images=(Media(_PIXEL, "image/png", "pixel.png"),))


async def output_schema(bench: Bench) -> None:
    """Its answer matched the attempt's outputSchema."""
    prompt = _claimed(bench, "output_schema").prompt("structured")
    async with bench.start() as harness:
        run = await harness.begin(prompt, output_schema=_ANSWER_SCHEMA).completed()
    decode(run.answer.encode(), _Answer, what="the structured answer")


async def compaction(bench: Bench) -> None:
    """A session/compact completed, and revealed what the contract says."""
    async with _claimed(bench, "compaction").start() as harness:
        run = harness.begin("", method="session/compact", **follow_up(await harness.turn()))
        await run.completed()
    finished = [event for event in run.emitted(events.Compaction) if event.phase == "finished"]
    expect(finished, "it sent no `compaction` event with the phase `finished`")
    if bench.contract.compaction == "summary":
        expect(finished[-1].summary, "the `compaction` event has no `summary`")


async def concurrent_turns(bench: Bench) -> None:
    """One process finished a turn while another was busy."""
    _claimed(bench, "turns_per_child").prompt("busy")
    async with bench.start() as harness:
        busy = await harness.busy()
        await harness.turn()
        expect(not busy.ended.is_set(), "the busy turn ended when another one ran")
        await busy.interrupt()


def _claimed(bench: Bench, capability: str) -> Bench:
    """Go on only if the contract differs from the default, which claims nothing."""
    if getattr(bench.contract, capability) == getattr(Contract(), capability):
        names = dict(
            zip(Contract.__struct_fields__, Contract.__struct_encode_fields__, strict=True)
        )
        raise NotTested(f"the contract does not claim `{names[capability]}`")
    return bench


def _ran_native_tool(run: Run) -> bool:
    native = {event.item_id for event in run.emitted(events.ToolStarted) if event.native}
    finished = run.emitted(events.ToolFinished)
    return any(event.item_id in native and event.status == "completed" for event in finished)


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
