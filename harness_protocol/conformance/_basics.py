"""The checks that apply to every harness. A check's docstring is printed when it passes."""

import anyio
from msgspec import Raw

from harness_protocol.conformance._bench import Bench, Subject, judging
from harness_protocol.conformance._report import Failed, NotTested, expect
from harness_protocol.stdio import messages as wire
from harness_protocol.transport._jsonrpc import METHOD_NOT_FOUND, RequestId, RpcError, encode
from harness_protocol.transport._programs import version_key

BIG_PROMPT_BYTES = 4 << 20
EXIT_SECONDS = 5.0
_POLL_SECONDS = 0.01
_FUTURE_VERSION = 999
_AWKWARD_TEXT = "é漢🦀\u2028\u2029\u0085"


async def handshake(bench: Bench) -> None:
    """It chose protocol version 1, and gave its name and version."""
    async with bench.start() as harness:
        hello = harness.hello
    expect(hello.name.strip(), "its `name` is empty")
    expect(version_key(hello.version), f"its `version` is {hello.version!r}; write it like 1.2.0")
    expect(
        hello.contract.access,
        "its contract's `access` is empty, so no turn could run",
        "some-access",
    )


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


async def unknown_methods(bench: Bench) -> None:
    """An unknown request got error -32601, and unknown notifications were ignored."""
    async with bench.start() as harness:
        with judging("unknown-notification"):
            harness.notify("future/notification", wire.Empty())
            harness.notify("request/cancel", wire.CancelParams("no-such-request"))
            heard = len(harness.referee.said)
            await harness.running()
            reply, *more = harness.referee.said[heard:]
            expect(not more, "it answered a notification", line=reply)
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


async def framing(bench: Bench) -> None:
    """It took a string as an id, a blank line, and two messages in one write."""
    async with bench.start() as harness:
        for rule, before, ids in (
            ("string-id", b"", ["7"]),
            ("blank-line", b"\n", [1001]),
            ("joined-lines", b"", [1002, 1003]),
        ):
            lines = [
                encode({"jsonrpc": "2.0", "id": id, "method": "ping", "params": {}}) for id in ids
            ]
            for line in lines:
                harness.referee.see(True, line)
            harness.pipe.write(before + b"\n".join(lines))
            with judging(rule):
                await expect_responses(bench, harness, *ids)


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
        run.expect_not_said("\ufffd", "the answer holds U+FFFD: a character was damaged")


async def inspect(bench: Bench) -> None:
    """It answered harness/inspect, and the next turn worked."""
    async with bench.start() as harness:
        # It may have to start its program, so it gets as long as a turn does.
        harness.request_timeout = bench.scenarios.timeout_seconds
        try:
            await harness.request("harness/inspect", wire.InspectParams(bench.model.route), Raw)
        except RpcError as error:
            why = f"harness/inspect, which is optional, got error {error.code}"
            raise NotTested(why, "answer it with a report") from None
        await harness.turn()


async def end_of_input(bench: Bench) -> None:
    """It exited with status 0 at end of input."""
    async with bench.start() as harness:
        try:
            await harness.busy()
        except NotTested:
            await harness.turn()
        within = min(EXIT_SECONDS, bench.scenarios.timeout_seconds)
        status = await harness.exit_status(within=within)
        expect(status is not None, f"it was still running {within:g} s after end of input")
        expect(status == 0, f"at end of input, it exited with status {status}")


async def expect_responses(bench: Bench, harness: Subject, *ids: RequestId) -> None:
    """Wait until these requests, which no task waits for, have had their responses."""
    open_requests = harness.referee.unanswered
    with anyio.move_on_after(bench.scenarios.request_timeout_seconds):
        while open_requests.keys() & ids:
            harness.check()
            await anyio.sleep(_POLL_SECONDS)
    for request in (open_requests[id] for id in ids if id in open_requests):
        what = f"{request['method']} got no response with its id"
        raise Failed(what, line=f"> {encode(request).decode()}")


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
    unknown_methods,
    unknown_fields,
    framing,
    big_input,
    non_ascii_input,
    inspect,
    end_of_input,
)
