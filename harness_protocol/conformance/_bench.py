"""Starts the harness under test afresh for each check, through the host's own connection."""

import os
import re
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import msgspec

from harness_protocol import events
from harness_protocol._contract.context import HarnessContext, HarnessSettings
from harness_protocol._contract.harness import Contract
from harness_protocol._data.attempt import ACCESS_LEVELS, Access, Attempt, RuntimePlan
from harness_protocol._data.content import Entry
from harness_protocol._kit.tasks import Tasks
from harness_protocol.conformance._effects import descendants
from harness_protocol.conformance._referee import Findings, Referee
from harness_protocol.conformance._relay import Relay
from harness_protocol.conformance._report import Failed, NotTested, expect
from harness_protocol.conformance._run import CAUTIOUS, WILLING, Replies, Run
from harness_protocol.conformance._scenarios import Scenarios
from harness_protocol.errors import AbortedError, HostError, StalledError
from harness_protocol.stdio import messages as wire
from harness_protocol.stdio._connection import StdioConnection
from harness_protocol.transport._jsonrpc import RpcError, encode

_WARM_UP_SECONDS = 2.0
_WRITE_A_FILE = "touch conformance.txt"
_BETWEEN_PIECES_SECONDS = 0.01
_INSIDE_A_CHARACTER = re.compile(rb"(?<=[\xc2-\xf4])")


class Bench:
    """The state that all checks of a conformance run share, and their way to start the harness.

    `hello` is the harness's response to `initialize`. It is None until the first handshake.
    `model` shows what reaches the model.
    """

    def __init__(
        self,
        command: Sequence[str],
        scenarios: Scenarios,
        scratch: Path,
        model: Relay,
        tasks: Tasks,
    ):
        self.scenarios, self.scratch, self.model = scenarios, scratch, model
        self._own_files: list[str] | None = None
        self.findings = Findings()
        self.hello: wire.InitializeResult | None = None
        self.host_state_dir = scratch / "state"
        (own := self.host_state_dir / "harnesses" / "subject").parent.mkdir(parents=True)
        self.context = HarnessContext(
            state_dir=own,
            host_state_dir=self.host_state_dir,
            private_files=(scratch / "config.json",),
            tasks=tasks,
        )
        self.context.secrets.add(scenarios.route.api_key)
        self.settings = HarnessSettings(
            command=tuple(command),
            env=scenarios.env,
            request_timeout_seconds=scenarios.request_timeout_seconds,
            # Longer than a turn may take, or the host's ping would hide a missing response.
            probe_seconds=2 * scenarios.timeout_seconds,
        )

    @property
    def contract(self) -> Contract:
        assert self.hello is not None
        return self.hello.contract

    @property
    def writing_access(self) -> Access:
        """The lowest level of the contract at which a turn may write, if it has one."""
        levels = sorted(self.contract.access, key=ACCESS_LEVELS.index)
        return next((level for level in levels if level != "read-only"), "read-only")

    def claiming(self, capability: str) -> "Bench":
        """Raise `NotTested` if the contract leaves a field at its default, which claims nothing."""
        if getattr(self.contract, capability) == getattr(Contract(), capability):
            name = Contract.__struct_encode_fields__[Contract.__struct_fields__.index(capability)]
            raise NotTested(f"the contract does not claim `{name}`", "claim that")
        return self

    def prompt(self, scenario: str) -> str:
        """The prompt of a scenario. Raises `NotTested` if the harness's author gave none."""
        prompt: str | None = self.scenarios.to_dict()[scenario]
        if prompt is None:
            raise NotTested(f"the scenarios have no `{scenario}` prompt", "add one")
        return prompt

    def acting_prompts(self, *scenarios: str) -> dict[str, str]:
        """Those of these prompts that the author gave, with `command` made to write a file."""
        given = self.scenarios.to_dict()
        if command := given["command"]:
            given["command"] = command.replace("{command}", _WRITE_A_FILE)
        if prompts := {name: given[name] for name in scenarios if given[name] is not None}:
            return prompts
        raise NotTested(f"the scenarios have no `{scenarios[0]}` prompt", "add one")

    async def own_files(self) -> list[str]:
        """What the harness puts in a workspace even in a plain turn, which is no tool's work."""
        if self._own_files is None:
            async with self.start() as harness:
                run = await harness.turn(access=self.writing_access)
            self._own_files = run.workspace.changes()
        return self._own_files

    @asynccontextmanager
    async def start(self, *, greet: bool = True, pad: bool = False) -> AsyncIterator["Subject"]:
        subject = Subject(self, greet=greet, pad=pad)
        try:
            await subject.start()
            yield subject
            if greet and not subject.referee.input_ended:
                last_line = self.findings.last_line
                await subject.running()  # Whatever it sends too late arrives before this reply.
                self.findings.last_line = last_line
        except Exception:
            subject.fail(AbortedError("the check is over"))
            raise
        finally:
            subject.referee.input_ended = True  # It may abandon any turn that the check has left.
            await subject.aclose()


class Subject(StdioConnection):
    """A connection to one process of the harness under test, with a `Referee` on its traffic.

    With `pad`, the messages sent to it carry unknown fields, as if from a future protocol version.
    Without `greet`, the handshake is left to the check. `logged` holds the lines of its stderr.
    """

    def __init__(self, bench: Bench, *, greet: bool, pad: bool) -> None:
        super().__init__("the harness", bench.context, bench.settings)
        self._bench, self._greet, self._pad = bench, greet, pad
        self.referee = Referee(bench.findings)
        self.tap = self.referee.see
        self.splits_next_message = False
        self.logged: list[str] = []

    async def handshake(self) -> None:
        if not self._greet:
            return
        try:
            await super().handshake()
        except StalledError as error:
            remedy = "flush each line, or raise `requestTimeoutSeconds` in the scenarios"
            raise StalledError(f"{error}; {remedy}") from None
        self._bench.hello = self.hello

    def on_stderr(self, line: bytes) -> None:
        self.logged.append(line.decode(errors="backslashreplace"))
        super().on_stderr(line)

    def send(self, message: object) -> None:
        if self._pad:
            message = _padded(msgspec.json.decode(encode(message)))
        if self.splits_next_message:
            self.splits_next_message = False
            self.referee.see(True, line := encode(message))
            self.tasks.spawn(self._send_in_pieces, line + b"\n")
        else:
            super().send(message)

    def begin(
        self,
        prompt: str,
        *,
        method: str = "turn/run",
        past: Sequence[Entry] = (),
        replies: Replies = CAUTIOUS,
        **fields: Any,
    ) -> Run:
        """Start an attempt in a new session and workspace, at the contract's lowest access."""
        bench, name = self._bench, uuid.uuid4().hex
        route, levels = bench.model.route, bench.contract.access
        (workspace := bench.scratch / name).mkdir()
        usual: dict[str, Any] = {
            "id": f"attempt-{name}",
            "session": f"session-{name}",
            "route": route,
            "workspace": str(workspace),
            "access": min(levels, key=ACCESS_LEVELS.index, default="full"),
        }
        plan = RuntimePlan(
            provider=route.provider,
            model=route.model,
            harness="conformance",
            context_tokens=100_000,
        )
        attempt = Attempt(prompt=prompt, plan=plan, **(usual | fields))
        timeout = bench.scenarios.timeout_seconds
        run = Run(attempt, past=past, replies=replies, referee=self.referee, timeout=timeout)
        self.tasks.spawn(run.follow, partial(self.run, method))
        return run

    async def turn(self, **fields: Any) -> Run:
        """Run the plain prompt to its answer."""
        run = await self.begin(self._bench.scenarios.prompt, **fields).completed()
        expect(run.answer, "the turn completed with no final `message` event", line=run.line())
        return run

    def act(self, prompt: str, **fields: Any) -> Run:
        """Start an attempt that may write, and whose approvals are given."""
        usual: dict[str, Any] = {"access": self._bench.writing_access, "replies": WILLING}
        return self.begin(prompt, **(usual | fields))

    async def busy(self, **fields: Any) -> Run:
        """Start the busy prompt, and give it time to get going."""
        run = self.act(self._bench.prompt("busy"), **fields)
        await run.wait_for(lambda: run.emitted(events.Event), seconds=_WARM_UP_SECONDS)
        await self.running()
        if run.answer:  # The turn may be about to end, which would race with the check's interrupt.
            await run.wait_for(lambda: False, seconds=_WARM_UP_SECONDS)
        still_busy(run)
        return run

    async def running(self) -> tuple[str, ...]:
        return (await self.request("ping", wire.Empty(), wire.PingResult)).running

    def processes(self) -> dict[int, str]:
        """The harness's process and all under it, with those that have lost their parent."""
        assert self._child is not None
        return descendants(self._child._guardian.pid)

    async def exit_status(self, *, within: float) -> int | None:
        """Close the harness's input and return its exit status, or None if it keeps running."""
        assert self._child is not None
        self.referee.input_ended = True
        self.pipe.close_sink()
        with anyio.move_on_after(within):
            await self._child.exited.wait()
        return self._child.status

    async def _send_in_pieces(self, line: bytes) -> None:
        assert self._child is not None
        # If the harness has exited, the turn fails and reports that.
        with suppress(BrokenPipeError, ValueError):
            for piece in _INSIDE_A_CHARACTER.split(line):
                while piece:
                    await anyio.wait_writable(self._child.stdin)
                    piece = piece[os.write(self._child.stdin.fileno(), piece) :]
                await anyio.sleep(_BETWEEN_PIECES_SECONDS)


def still_busy(run: Run) -> None:
    """Raise `NotTested` if the turn of the `busy` prompt has already ended."""
    if run.ended.is_set():
        raise NotTested(
            "the turn of the `busy` prompt ended by itself",
            "give one that goes on until it is interrupted",
        )


def follow_up(run: Run) -> dict[str, Any]:
    """The fields that put another attempt in the same session."""
    attempt = run.attempt
    return {"session": attempt.session, "workspace": attempt.workspace, "binding": run.binding}


@contextmanager
def judging(rule: str) -> Iterator[None]:
    """Count a crash, a stall or a failure that names no rule against this one."""
    try:
        yield
    except Failed as failure:
        failure.rule = failure.rule or rule
        raise
    except HostError as error:
        raise as_failure(error, rule) from None


def as_failure(error: HostError, rule: str | None = None) -> Failed:
    prefix = f"a request got error {error.code}: " if isinstance(error, RpcError) else ""
    return Failed(f"{prefix}{error}", rule)


def _padded(message: dict[str, Any]) -> dict[str, Any]:
    future = {"fromTheFuture": {"list": [1, None]}}
    for member in {"params", "result"} & message.keys():
        message[member] |= future
        if "route" in message[member]:
            message[member]["route"] |= future
    return message
