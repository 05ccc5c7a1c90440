"""The checks of what a contract claims. A check's docstring is printed when it passes."""

import re
import struct
import zlib
from typing import Any

import msgspec

from harness_protocol import events
from harness_protocol._data.content import Entry, Media, ToolSpec
from harness_protocol.conformance._bench import Bench, Subject, follow_up, judging
from harness_protocol.conformance._report import Failed, expect
from harness_protocol.conformance._run import Replies
from harness_protocol.errors import ProtocolError
from harness_protocol.transport._jsonrpc import decode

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
    """Its answer held a host tool's result, in a later turn too, and it outlived a failed call."""
    prompt = bench.claiming("host_tools").prompt("tool")
    async with bench.start() as harness:
        await _expect_lookup(harness, prompt)
        with judging("tool-error"):
            replies = Replies(fails="tool/call")
            await harness.begin(prompt, tools=(LOOKUP,), replies=replies).completed()
    async with bench.start() as harness:  # A process that has never been given the tool.
        with judging("tools-change"):
            await _expect_lookup(harness, prompt, **follow_up(await harness.turn()))


async def questions(bench: Bench) -> None:
    """It asked a question, and its answer held the reply."""
    prompt = bench.claiming("questions").prompt("question")
    async with bench.start() as harness:
        run = await harness.begin(prompt).completed()
    expect("input/request" in run.asked, "it sent no input/request")
    heard = any(reply.casefold() in run.answer.casefold() for reply in run.answers)
    expect(heard, "the answer does not repeat the person's reply", line=run.line("message"))


async def images(bench: Bench) -> None:
    """It told a red image from a blue one."""
    prompt = bench.claiming("images").prompt("image")
    async with bench.start() as harness:
        for colour, pixel in _COLOURS.items():
            run = await harness.begin(prompt, images=(_square(pixel),)).completed()
            named = set(re.findall(r"\w+", run.answer.casefold())) & _COLOURS.keys()
            expect(
                named == {colour},
                f"it did not call a {colour} image {colour}",
                line=run.line("message"),
            )


async def output_schema(bench: Bench) -> None:
    """Its answer matched the attempt's outputSchema."""
    prompt = bench.claiming("output_schema").prompt("structured")
    async with bench.start() as harness:
        run = await harness.begin(prompt, output_schema=_ANSWER_SCHEMA).completed()
    try:
        decode(run.answer.encode(), _Answer, what="the structured answer")
    except ProtocolError as error:
        raise Failed(str(error), line=run.line("message")) from None


async def compaction(bench: Bench) -> None:
    """A session/compact completed, and revealed what the contract says."""
    async with bench.claiming("compaction").start() as harness:
        first = await harness.turn()
        past = (
            Entry("user", first.attempt.prompt),
            Entry("assistant", first.answer, phase="final"),
        )
        run = harness.begin("", method="session/compact", past=past, **follow_up(first))
        await run.completed()
        await harness.turn(past=past, **follow_up(run))
    finished = [event for event in run.emitted(events.Compaction) if event.phase == "finished"]
    expect(finished, "it sent no `compaction` event with the phase `finished`", line=run.line())
    if bench.contract.compaction == "summary":
        expect(
            finished[-1].summary,
            "the `compaction` event has no `summary`",
            line=run.line("compaction"),
        )


async def concurrent_turns(bench: Bench) -> None:
    """One process interrupted one turn and finished another while a third was busy."""
    bench.claiming("turns_per_child").prompt("busy")
    async with bench.start() as harness:
        busy = await harness.busy()
        await (await harness.busy()).interrupt()
        await harness.turn()
        expect(
            not busy.ended.is_set(),
            "a busy turn ended when others ran, or were interrupted",
            line=busy.line(),
        )
        await busy.interrupt()
        if bench.contract.host_tools and bench.scenarios.tool:
            with judging("responses-by-id"):
                await _cross_responses(harness, bench.scenarios.tool)


async def _expect_lookup(harness: Subject, prompt: str, **fields: Any) -> None:
    run = await harness.begin(prompt, tools=(LOOKUP,), **fields).completed()
    expect("tool/call" in run.asked, f"it sent no tool/call for {LOOKUP.name}", line=run.line())
    run.expect_said(run.tool_result, "the answer does not repeat the tool's result")


async def _cross_responses(harness: Subject, prompt: str) -> None:
    """Answer the calls of two turns in the reverse order."""
    first = harness.begin(prompt, tools=(LOOKUP,), replies=Replies(holds="tool/call"))
    await first.is_held()
    second = harness.begin(prompt, tools=(LOOKUP,))
    await second.completed()
    first.release()
    await first.completed()
    for run, other in ((first, second), (second, first)):
        run.expect_not_said(other.tool_result, "a turn got the result of another turn's call")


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


CHECKS = (host_tools, questions, images, output_schema, compaction, concurrent_turns)
