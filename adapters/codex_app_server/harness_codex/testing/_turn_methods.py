"""The fake's methods that start, compact, interrupt and steer turns."""

import threading
from contextlib import suppress

from harness_codex.testing._control import Director
from harness_codex.testing._player import play
from harness_codex.testing._steps import Compaction, Fault, Json
from harness_codex.testing._threads import Thread, is_before
from harness_codex.testing._turn import Interrupted, Turn, prompt_of
from harness_codex.testing._wire import Refusal, Wire
from harness_protocol.script import Empty

_MAX_INPUT = 1_048_576


class Turns:
    """Handles the requests about turns, and keeps the latest turn of each thread.

    Each method sends the reply to its request itself, at once or later, or raises `Refusal`.
    """

    def __init__(self, wire: Wire, director: Director) -> None:
        self._wire, self._director = wire, director
        self._latest: dict[str, Turn] = {}
        self._starting = threading.Lock()  # A goal starts turns from the thread of the last one.

    def _active(self, thread: Thread) -> Turn | None:
        turn = self._latest.get(thread.id)
        return turn if turn and not turn.ended else None

    def start(self, request: Json, thread: Thread) -> None:
        if len(prompt_of(request["params"])) > _MAX_INPUT:
            message = f"Input exceeds the maximum length of {_MAX_INPUT} characters."
            raise Refusal(message, -32602, {"input_error_code": "input_too_large"})
        with self._starting:
            if active := self._active(thread):
                self._join(request, active)
                return
            thread.configure(request["params"])
            self._launch(request, thread, prompt_of(request["params"]))

    def pursue_goal(self, thread: Thread) -> None:
        """Start a turn that nobody asked for, if the thread is idle and has an active goal."""
        with self._starting:
            goal = thread.goal
            if (
                goal
                and goal["status"] == "active"
                and thread.is_loaded
                and not self._active(thread)
            ):
                self._launch(None, thread, goal["objective"])

    def stop(self, thread: Thread) -> None:
        if turn := self._active(thread):
            turn.change(interrupted=True)

    def _launch(self, request: Json | None, thread: Thread, prompt: str) -> None:
        previous = self._latest.get(thread.id)
        turn = self._latest[thread.id] = Turn(self._wire, thread)
        arguments = (request, turn, previous, prompt)
        threading.Thread(target=self._run, args=arguments, daemon=True).start()

    def _join(self, request: Json, active: Turn) -> None:
        old = active.thread.old
        if active.compacting and not old:
            raise Refusal("cannot steer a compact turn", -32603)
        if not active.compacting:
            active.steers.append(request["params"])
        named = Turn(self._wire, active.thread) if old else active
        self._wire.reply(request, {"turn": named.describe()})

    def _run(self, request: Json | None, turn: Turn, previous: Turn | None, prompt: str) -> None:
        steps = self._director.steps(turn.thread.as_request(prompt))
        turn.faults = {step.name for step in steps if isinstance(step, Fault)}

        def name_turn() -> None:
            if request:
                self._wire.reply(request, {"turn": turn.describe()})

        if "early-events" in turn.faults:
            turn.afterwards.append(name_turn)
        else:
            name_turn()
        if "late-start" in turn.faults:
            with suppress(Interrupted):  # A second interrupt ends it as soon as it has begun.
                turn.wait_until(lambda: turn.refused_interrupt)
        turn.begin()
        for announce in previous.held_back if previous else ():
            announce()
        if request:
            turn.hear(request["params"])
        if play(turn, steps):
            self.pursue_goal(turn.thread)

    def compact(self, request: Json, thread: Thread) -> None:
        turn = self._latest[thread.id] = Turn(self._wire, thread, compacting=True)
        self._wire.reply(request, {})
        turn.begin()
        threading.Thread(target=play, args=(turn, [Compaction(), Empty()]), daemon=True).start()

    def interrupt(self, request: Json, thread: Thread) -> None:
        turn, wanted = self._active(thread), request["params"]["turnId"]
        if turn is None and not wanted:
            self._wire.reply(request, {})
            return
        if turn is None and is_before(self._director.settings.version, 168):
            return  # These releases do not answer.
        if turn and "late-start" in turn.faults and not turn.refused_interrupt:
            self._wire.refuse(request, Refusal("no active turn to interrupt"))
            turn.change(refused_interrupt=True)
        elif turn is None:
            raise Refusal("no active turn to interrupt")
        elif wanted not in (turn.id, "") and not thread.old:
            raise Refusal(f"expected active turn id {wanted} but found {turn.id}")
        elif "deaf" not in turn.faults:
            self._wire.reply(request, {})
            turn.change(interrupted=True)

    def steer(self, request: Json, thread: Thread) -> None:
        turn, wanted = self._active(thread), request["params"]["expectedTurnId"]
        too_late = Refusal("no active turn to steer")
        if turn is None:
            raise too_late
        if wanted != turn.id:
            raise Refusal(f"expected active turn id `{wanted}` but found `{turn.id}`")
        if "late-steer" in turn.faults:
            turn.afterwards.append(lambda: self._wire.refuse(request, too_late))
            turn.change(refused_steer=True)
        else:
            turn.steers.append({"input": request["params"]["input"]})
            self._wire.reply(request, {"turnId": turn.id})
