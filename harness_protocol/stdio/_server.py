"""The harness's end of Harness Protocol 1: any `Harness`, served on stdin and stdout."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any, TypeVar

import anyio
import anyio.lowlevel
from msgspec import Raw
from msgspec.structs import replace

from harness_protocol._contract.context import HarnessContext
from harness_protocol._contract.harness import Harness, HostLink
from harness_protocol._data.attempt import Attempt, Binding
from harness_protocol._data.content import (
    Answers,
    Approval,
    Entry,
    Question,
    ToolCall,
    ToolResult,
    Verdict,
)
from harness_protocol._data.record import Record
from harness_protocol._data.result import AttemptResult
from harness_protocol._kit.secrets import Secrets
from harness_protocol._kit.tasks import Tasks, log, open_tasks
from harness_protocol._kit.waits import Waits
from harness_protocol.errors import AbortedError, CrashedError, HostError, SelectionError
from harness_protocol.events import HarnessEvent, Notice
from harness_protocol.stdio import messages as wire
from harness_protocol.stdio.endpoint import Endpoint, claim_stdio
from harness_protocol.transport._jsonrpc import INVALID_PARAMS, RequestId, RpcError

T = TypeVar("T")
Work = Callable[[Attempt, HostLink], Awaitable[AttemptResult]]
Served = Harness | Callable[[dict[str, Any]], Harness]

_UNVERSIONED = "0.0.0"
_FLUSH_SECONDS = 1.0


def serve_harness(harness: Served) -> None:
    with claim_stdio() as (source, sink):
        anyio.run(_serve, harness, source, sink)


async def _serve(harness: Served, source: IO[bytes], sink: IO[bytes]) -> None:
    async with open_tasks() as tasks:
        await HarnessServer(harness, tasks).serve(source, sink)


class WireLink:
    """A `HostLink` whose host is at the other end of the wire."""

    knows_waits = False

    def __init__(self, host: Endpoint, attempt_id: str) -> None:
        self._host, self._id = host, attempt_id
        self.scope, self.ended = anyio.CancelScope(), anyio.Event()
        self.underway = anyio.Event()  # The harness has been given the attempt, or never will be.
        self.waits = Waits(lambda message: self.emit(Notice(message)))

    def emit(self, event: HarnessEvent, /) -> None:
        if not self.ended.is_set():
            self._host.notify("turn/event", wire.EventParams(self._id, event))

    async def bind(self, binding: Binding, /) -> None:
        await self._ask("session/bind", wire.BindParams(self._id, binding), wire.Empty)

    async def history(self) -> Sequence[Entry]:
        params = wire.AttemptParams(self._id)
        return (await self._ask("session/history", params, wire.HistoryResult)).entries

    async def call_tool(self, call: ToolCall, /) -> ToolResult:
        return await self._ask("tool/call", wire.ToolParams(self._id, call), ToolResult)

    async def check_tool(self, call: ToolCall, /) -> Verdict:
        return await self._ask("tool/check", wire.ToolParams(self._id, call), Verdict)

    async def approve(self, approval: Approval, /) -> bool:
        params = wire.ApprovalParams(self._id, approval)
        return (await self._ask("approval/request", params, wire.ApprovalResult)).approved

    async def ask(self, questions: Sequence[Question], /) -> Answers:
        params = wire.InputParams(self._id, tuple(questions))
        return (await self._ask("input/request", params, wire.InputResult)).answers

    async def _ask(self, method: str, params: Record, result: type[T]) -> T:
        # The plain protocol does not say which of the host's answers wait for a person.
        may_be_long = not (self.knows_waits or method.startswith("session/"))
        try:
            with self.waits.stepping_aside() if may_be_long else nullcontext():
                return await self._host.call(method, params, result, lane="waiting")
        except HostError:
            # The host refuses open requests as it interrupts. Let the harness see the interrupt.
            await anyio.lowlevel.checkpoint()
            raise


class HarnessServer(Endpoint):
    """Serves one `Harness` to the host, turning each request into a call of its methods."""

    other_side = "host"

    def __init__(self, served: Served, tasks: Tasks) -> None:
        super().__init__("the host", tasks)
        self._served = served
        self._secrets = Secrets()
        self._links: dict[str, WireLink] = {}
        self._opened = False

    async def serve(self, source: IO[bytes], sink: IO[bytes]) -> None:
        """Serve until the end of input, and then close the harness."""
        self.attach(source, sink)
        self.pipe.write(b"")  # Ends any half line that was printed before we took over.
        try:
            await self.read()
        finally:
            with anyio.CancelScope(shield=True):
                await self.aclose()

    async def aclose(self) -> None:
        await anyio.lowlevel.checkpoint()  # Let the tasks of the last requests start.
        self.fail(AbortedError("the host has closed its end"))
        await self.close_harness()
        with anyio.move_on_after(_FLUSH_SECONDS):
            await self.pipe.drain()

    async def close_harness(self) -> None:
        links = list(self._links.values())
        for link in links:
            link.scope.cancel()
        with anyio.move_on_after(wire.INTERRUPT_GRACE_SECONDS):
            for link in links:
                await link.ended.wait()
        if self._opened:
            self._opened = False
            await self._harness.aclose()

    async def on_request(self, method: str, params: Raw, id: RequestId) -> object:
        request: Any = self.parse(method, params)
        if self._opened == (method == "initialize"):
            raise wire.out_of_order(method)
        match method:
            case "initialize":
                return await self._initialize(request)
            case "turn/run":
                return await self._attempt(self._harness.run, request)
            case "session/compact":
                return await self._attempt(self._harness.compact, request)
            case "turn/steer":
                if link := self._links.get(request.attempt_id):
                    await link.underway.wait()  # It may have been right behind `turn/run`.
                running = request.attempt_id in self._links
                return wire.SteerResult(
                    running and await self._harness.steer(request.attempt_id, request.text)
                )
            case "ping":
                return wire.PingResult(tuple(self._links))
            case "harness/inspect":
                return await self._harness.inspect(request.route)
            case "session/reset":
                await self._harness.reset(request.session, request.binding)
            case "turn/interrupt" if link := self._links.get(request.attempt_id):
                link.waits.is_stopping = True
                link.scope.cancel()
        return wire.Empty()

    async def _initialize(self, params: wire.InitializeParams) -> wire.InitializeResult:
        served = self._served
        self._harness = harness = served if isinstance(served, Harness) else served(params.config)
        chosen = wire.choose_version(params.protocol_versions, speaker=harness.id)
        await harness.open(self._context(params))
        self._opened = True
        await self._negotiate_at_start()
        # A harness that was made before the greeting has not seen the host's `config`.
        takes_config = harness.contract.config and harness is not served
        return wire.InitializeResult(
            protocol_version=chosen,
            name=harness.label or harness.id,
            version=harness.version or _UNVERSIONED,
            contract=replace(harness.contract, config=takes_config),
        )

    def _context(self, params: wire.InitializeParams) -> HarnessContext:
        return HarnessContext(
            state_dir=Path(params.state_dir),
            host_state_dir=Path(params.host_state_dir) if params.host_state_dir else None,
            private_files=tuple(map(Path, params.private_files)),
            tasks=self.tasks,
            secrets=self._secrets,
        )

    async def _negotiate_at_start(self) -> None:
        await self._harness.negotiate()

    def _new_link(self, attempt_id: str) -> WireLink:
        return WireLink(self, attempt_id)

    def _on_stopped_early(self, attempt_id: str) -> None:
        """Called for an attempt that was interrupted before its prompt was sent."""

    async def _attempt(self, work: Work, attempt: Attempt) -> AttemptResult:
        if attempt.id in self._links:
            raise RpcError(INVALID_PARAMS, f"attempt {attempt.id} is already running")
        link = self._links[attempt.id] = self._new_link(attempt.id)
        self._secrets.add(attempt.route.api_key, of_tenant=attempt.credentials)
        self._secrets.add_named(attempt.env, of_tenant=True)
        self._secrets.add_named(attempt.route.headers)
        try:
            with link.scope, link.waits.as_current():
                # If we were slow to read, the interrupt is right behind. Let it be served first.
                with link.waits.before_prompt():
                    await anyio.lowlevel.checkpoint()
                    await anyio.lowlevel.checkpoint_if_cancelled()
                return await self._settle(work, attempt, link)
            if link.waits.was_stopped_early:
                self._on_stopped_early(attempt.id)
            return AttemptResult(status="interrupted")
        finally:
            del self._links[attempt.id]
            link.underway.set()
            link.ended.set()

    async def _settle(self, work: Work, attempt: Attempt, link: WireLink) -> AttemptResult:
        """Run the attempt, and turn an exception into a failed result, as the protocol requires."""
        try:
            support = self._harness.supports(attempt.route, pinned=True)
            if not support.supported or support.missing:
                why = support.missing or support.reason or "the route is not supported"
                raise SelectionError(f"{self._harness.id} cannot run {attempt.route.ref}: {why}")
            await self._harness.negotiate()
            link.underway.set()
            result: object = await work(attempt, link)
            if not isinstance(result, AttemptResult):
                raise TypeError(f"it must return an AttemptResult, not {type(result).__name__}")
            return result
        except HostError as error:
            return error.as_result(replay_safe=error.info.never_began)
        except Exception as error:
            log.exception("harness %s failed", self._harness.id)
            crash = CrashedError(self._secrets.redact(f"{self._harness.id} raised {error!r}"))
            return crash.as_result(replay_safe=False)
