"""The checks that apply to every harness. A check's docstring is printed when it passes."""

from msgspec import Raw

from harness_protocol.conformance._bench import Bench, Subject, follow_up, still_busy
from harness_protocol.conformance._report import Failed, expect
from harness_protocol.conformance._run import Run
from harness_protocol.stdio import messages as wire
from harness_protocol.transport._jsonrpc import METHOD_NOT_FOUND, RpcError
from harness_protocol.transport._programs import version_key

BIG_PROMPT_BYTES = 4 << 20
EXIT_SECONDS = 5.0
_FUTURE_VERSION = 999
_AWKWARD_TEXT = "é漢🦀\u2028\u2029\u0085"


async def handshake(bench: Bench) -> None:
    """It chose protocol version 1, and gave its name and version."""
    async with bench.start() as harness:
        hello = harness.hello
    expect(hello.name.strip(), "its `name` is empty")
    expect(version_key(hello.version), f"its `version` is {hello.version!r}; write it like 1.2.0")
    expect(hello.contract.access, "its contract's `access` is empty, so no turn could run")


async def turn(bench: Bench) -> None:
    """Two turns in a row each completed with a final message."""
    async with bench.start() as harness:
        await harness.turn()
        await harness.turn(session=None)


async def versions(bench: Bench) -> None:
    """Offered a later protocol version, it did not pretend to speak it."""
    chosen = await _offer(bench, _FUTURE_VERSION, wire.PROTOCOL_VERSION)
    expect(chosen == wire.PROTOCOL_VERSION, f"offered {_FUTURE_VERSION} and 1, it chose {chosen}")
    chosen = await _offer(bench, _FUTURE_VERSION)
    expect(chosen != _FUTURE_VERSION, f"it claims to speak protocol version {_FUTURE_VERSION}")


async def ping(bench: Bench) -> None:
    """A ping listed no attempt that had ended."""
    async with bench.start() as harness:
        await harness.turn()
        running = await harness.running()
        expect(not running, f"with nothing running, ping lists {[*running]}")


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
    """A busy turn ended as interrupted in time, and the next turn worked."""
    bench.prompt("busy")
    async with bench.start() as harness:
        run = await harness.busy()
        await expect_interruption(harness, run)
        await harness.turn(**follow_up(run))


async def late_interrupt(bench: Bench) -> None:
    """An interrupt of an ended attempt was answered, and spared the next turn."""
    async with bench.start() as harness:
        run = await harness.turn()
        await harness.request("turn/interrupt", wire.AttemptParams(run.attempt.id), wire.Empty)
        await harness.turn(**follow_up(run))


async def unknown_methods(bench: Bench) -> None:
    """An unknown request got error -32601, and unknown notifications were ignored."""
    async with bench.start() as harness:
        harness.notify("future/notification", wire.Empty())
        harness.notify("request/cancel", wire.CancelParams("no-such-request"))
        try:
            await harness.request("future/request", wire.Empty(), Raw)
        except RpcError as error:
            expect(error.code == METHOD_NOT_FOUND, f"it got error {error.code}, not -32601")
        else:
            raise Failed("an unknown request got a result, not error -32601")
        await harness.turn()


async def unknown_fields(bench: Bench) -> None:
    """Unknown fields were ignored."""
    async with bench.start(pad=True) as harness:
        await harness.turn()


async def big_input(bench: Bench) -> None:
    """A prompt of 4 MiB got a proper response, and the next turn worked."""
    async with bench.start() as harness:
        filler = "\nIgnore this line."
        run = harness.begin(bench.scenarios.prompt + filler * (BIG_PROMPT_BYTES // len(filler)))
        error = (await run.result()).error  # No model need accept it, but the harness must cope.
        if error and error.kind == "crashed":
            raise Failed(f"it crashed: {error.message}")
        await harness.turn()


async def non_ascii_input(bench: Bench) -> None:
    """Text that was cut in mid-character, or held U+2028, arrived whole."""
    async with bench.start() as harness:
        harness.splits_next_message = True
        # The id is the one text that a harness must send back unchanged.
        run = harness.begin(f"{bench.scenarios.prompt} {_AWKWARD_TEXT}", id=_AWKWARD_TEXT)
        await run.completed()
        expect(run.answer, "no final message came back with the attempt's non-ASCII id")
        expect("\ufffd" not in run.answer, "the answer holds U+FFFD: a character was damaged")


async def end_of_input(bench: Bench) -> None:
    """It exited with status 0 at end of input."""
    async with bench.start() as harness:
        await (harness.busy() if bench.scenarios.busy else harness.turn())
        within = min(EXIT_SECONDS, bench.scenarios.timeout_seconds)
        status = await harness.exit_status(within=within)
        expect(status is not None, f"it was still running {within:g} s after end of input")
        expect(status == 0, f"at end of input, it exited with status {status}")


async def expect_interruption(harness: Subject, run: Run) -> None:
    await run.interrupt()
    seconds = wire.INTERRUPT_GRACE_SECONDS
    expect(
        not harness.ignored_interrupt,
        f"the turn had no response within {seconds:g} s of turn/interrupt",
    )
    harness.check()
    response = harness.referee.response_of(run.attempt.id) or {}
    expect("result" in response, "the interrupted turn had no result")
    status = response["result"].get("status", "completed")
    expect(status == "interrupted", f"the interrupted turn's `status` is {status!r}")


async def _offer(bench: Bench, *offered: int) -> int | None:
    params = wire.InitializeParams(
        protocol_versions=offered,
        host=wire.Program("conformance", "1.0.0"),
        state_dir=str(bench.context.state_dir),
    )
    async with bench.start(greet=False) as harness:
        try:
            hello = await harness.request("initialize", params, wire.InitializeResult)
        except RpcError:
            return None
    return hello.protocol_version


CHECKS = (
    handshake,
    turn,
    versions,
    ping,
    ping_while_busy,
    interrupt,
    late_interrupt,
    unknown_methods,
    unknown_fields,
    big_input,
    non_ascii_input,
    end_of_input,
)
