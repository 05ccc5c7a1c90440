"""The live turns of a replay: started, steered and stopped as the recorded ones were."""

import math
from collections import defaultdict, deque
from pathlib import Path
from typing import Any

import anyio
from msgspec.structs import replace

from harness_host._api.host import Host
from harness_host._api.turn import OwnTurn, Turn
from harness_host._spec import make_spec, narrow
from harness_host.telemetry._notes import (
    Answered,
    AttemptBegan,
    Steered,
    Stopped,
    current_attempt,
    turn_of,
)
from harness_host.telemetry._recorded import HarnessWrapper, Work
from harness_host.testing._replay._answers import RecordedAnswers, UserCode
from harness_host.testing._replay._config import SERVER, agent_of
from harness_host.testing._replay._file import Noted, Step, attempts_in
from harness_host.testing._replay._names import Names
from harness_host.turns._runner import Runner
from harness_protocol import Attempt, AttemptResult, Harness, HostLink
from harness_protocol.errors import HostError, ProtocolError


class Turns:
    """Runs the recorded turns on `host`, and puts each into `started` as it begins.

    `failure` is the first error of the replay itself. `was_stopped` says that the recording has
    stopped the latest turn.
    """

    host: Host

    def __init__(self, path: Path, steps: list[Step], names: Names, code: UserCode) -> None:
        self._path, self._names, self._code = path, names, code
        self.recorded = defaultdict[str, list[AttemptBegan]](list)
        self._lines: dict[str, int] = {}
        for attempt, line in attempts_in(steps):
            self.recorded[attempt.turn].append(attempt)
            self._lines[attempt.turn] = line
        self._answers = defaultdict[str, list[tuple[Answered, str]]](list)
        for step in steps:
            if isinstance(step, Noted) and isinstance(step.note, Answered):
                self._answers[step.note.attempt].append((step.note, f"{path}:{step.line}"))
        self.failure: HostError | None = None
        self.was_stopped = False
        self.runners: dict[str, Runner] = {}
        self._untried: dict[str, tuple[int, deque[AttemptBegan]]] = {}
        self.announce, self.started = anyio.create_memory_object_stream[Turn](math.inf)

    @property
    def user_calls(self) -> int:
        return self._code.running

    def have_ended(self) -> bool:
        return all(runner.result is not None for runner in self.runners.values())

    def is_new_turn(self, note: object) -> bool:
        return isinstance(note, AttemptBegan) and note.turn not in self.runners

    def begin(self, attempt: AttemptBegan) -> None:
        """Start the attempt's turn, unless an earlier attempt has."""
        if not self.is_new_turn(attempt):
            return
        attempts = self.recorded[attempt.turn]
        options: dict[str, Any] = {
            "agent": agent_of(list(self.recorded).index(attempt.turn)),
            "workspace": self._names.folder(attempt.workspace),
            "writable": [self._names.folder(folder) for folder in attempt.writable] or None,
            "access": attempt.access,
            "thinking": attempt.thinking,
            "output": attempt.output_schema,
            "max_tokens": attempt.max_tokens,
            "max_tool_calls": attempt.max_tool_calls,
        }
        spec, handlers = make_spec(
            narrow({}, options | self._code.options(attempts), turn=True),
            kind="compact" if attempt.compacts else "prompt",
            session=attempt.session,
            prompt="" if attempt.compacts else attempt.prompt.strip() or "(no text)",
        )
        runner = self.host._open_scheduler().accept(spec, handlers, stream=True)
        self.runners[attempt.turn], self.was_stopped = runner, False
        self._untried[runner.id] = self._lines[attempt.turn], deque(attempts)
        self.announce.send_nowait(OwnTurn(runner, self.host._open_tracker()))

    def act(self, note: Stopped | Steered) -> None:
        if (runner := self.runners.get(turn_of(note.attempt))) is None:
            return
        if isinstance(note, Steered):
            self.host._tasks.spawn(runner.steer, note.text)
        else:
            self.was_stopped = True
            runner.stopper.stop(HostError.from_info(note.error) if note.error else None)

    def fail(self, error: HostError) -> None:
        """End every turn with this error, unless the replay has failed before."""
        self.failure = self.failure or error
        for runner in self.runners.values():
            if runner.result is None:
                runner.stopper.stop(self.failure)

    async def run(
        self, work: Work, attempt: Attempt, host: HostLink, *, may_sandbox: bool
    ) -> AttemptResult:
        """Give a harness its attempt as the recorded one had it."""
        line, untried = self._untried[turn_of(attempt.id)]
        if not untried:
            problem = "the host departs from the recording: it tried the turn once more"
            self.fail(error := ProtocolError(f"{self._path}:{line}: {problem}"))
            raise error
        recorded = untried.popleft()
        current_attempt.set(recorded.id)
        self._names.show_as(SERVER, recorded.server or SERVER)
        attempt = replace(
            attempt,
            check_tools=attempt.check_tools or recorded.check_tools,
            denied_tools=recorded.denied_tools,
            os_sandbox=recorded.os_sandbox and may_sandbox,
        )
        link = RecordedAnswers(host, self._answers[recorded.id], self._names, self._code, self.fail)
        try:
            result = await work(attempt, link)
            return replace(result, error=result.error and self._names.recorded(result.error))
        except HostError as error:
            raise HostError.from_info(self._names.recorded(error.info)) from None


class ReplayedHarness(HarnessWrapper):
    def __init__(self, harness: Harness, turns: Turns, *, may_sandbox: bool) -> None:
        super().__init__(harness)
        self._turns, self._may_sandbox = turns, may_sandbox

    async def around(self, work: Work, attempt: Attempt, host: HostLink) -> AttemptResult:
        return await self._turns.run(work, attempt, host, may_sandbox=self._may_sandbox)
