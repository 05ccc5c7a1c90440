"""A running turn: its state, and the messages that tell the host about it."""

import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

from harness_codex.testing._steps import Json
from harness_codex.testing._threads import Thread, text_of
from harness_codex.testing._wire import Wire, encode
from harness_protocol.script import Text, Usage

_DELTAS_PER_WRITE = 256
_CONTEXT_WINDOW = 258_400


class Interrupted(Exception):
    pass


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


def now_ms() -> int:
    return time.time_ns() // 1_000_000


class Turn:
    """One running turn of the fake, with the methods that report its progress to the host.

    One Python thread plays the turn. Other threads wake it through `change`, which sets attributes
    under the lock that `wait_until` waits on.
    """

    def __init__(self, wire: Wire, thread: Thread, *, compacting: bool = False) -> None:
        self.wire, self.thread, self.compacting = wire, thread, compacting
        self.id = str(uuid.uuid4())
        self.faults: set[str] = set()
        self.copies = 1
        self.interrupted = self.ended = False
        self.refused_interrupt = self.refused_steer = False
        self.steers: list[Json] = []  # The params of each request that joined the turn.
        self.message: Json | None = None  # The assistant message that is being streamed.
        self.items: list[Json] = []
        self.afterwards: list[Callable[[], None]] = []
        self.held_back: list[Callable[[], None]] = []
        self._changed = threading.Condition()
        self._started_ms = now_ms()

    def change(self, **state: Any) -> None:
        with self._changed:
            vars(self).update(state)
            self._changed.notify_all()

    def wait_until(self, ready: Callable[[], object], timeout: float | None = None) -> None:
        """Block until `ready()` is true or the time is up. Raises `Interrupted` on an interrupt."""
        with self._changed:
            self._changed.wait_for(lambda: self.interrupted or ready(), timeout)
        if self.interrupted:
            raise Interrupted

    def sleep(self, seconds: float | None) -> None:
        self.wait_until(lambda: False, seconds)

    def describe(self, status: str = "inProgress", error: Json | None = None) -> Json:
        described: Json = {"id": self.id, "items": [], "status": status, "error": error}
        times = {"startedAt": self._started_ms // 1000}
        if status != "inProgress":
            times |= {"completedAt": now_ms() // 1000, "durationMs": now_ms() - self._started_ms}
        return described | times

    def addressed(self, params: Json) -> Json:
        return {"threadId": self.thread.id, "turnId": self.id, **params}

    def notify(self, method: str, /, **params: Any) -> None:
        self.wire.notify(method, self.addressed(params), times=self.copies)

    def stamp(self, key: str) -> Json:
        return {} if self.thread.old else {key: now_ms()}

    def set_status(self, kind: str, *flags: str) -> None:
        flagged = {"activeFlags": list(flags)} if kind == "active" else {}
        self.thread.status = {"type": kind, **flagged}
        params = {"threadId": self.thread.id, "status": self.thread.status}
        if self.thread.is_loaded:
            self.wire.notify("thread/status/changed", params)

    def begin(self) -> None:
        self.thread.record(turn=self.describe())
        self.set_status("active")
        params = {"threadId": self.thread.id, "turn": self.describe()}
        self.wire.notify("turn/started", params, times=self.copies)

    def start_item(self, kind: str, prefix: str, /, **fields: Any) -> Json:
        item = {"type": kind, "id": new_id(prefix), **fields}
        self.notify("item/started", item=item, **self.stamp("startedAtMs"))
        return item

    def complete_item(self, item: Json, /, **fields: Any) -> None:
        item = {**item, **fields}
        if item["type"] in ("userMessage", "agentMessage") or not self.thread.old:
            self.items.append(item)
        self.notify("item/completed", item=item, **self.stamp("completedAtMs"))

    def hear(self, params: Json) -> None:
        """Take in what a request gave the turn. With nothing, the model goes on from the thread."""
        if given := params.get("toolOutput"):
            self.thread.record(message=("tool", prompt_of(params)))
            fields = {key: given.get(key) for key in ("name", "namespace", "output")}
            self.complete_item(self.start_item("functionCallOutput", "fco", **fields))
        elif parts := params["input"]:
            self.thread.record(message=("user", text_of(parts)))
            self.complete_item(self.start_item("userMessage", "user", content=parts))

    def update_goal(self, *, status: str = "active", tokens: int = 0) -> None:
        """Change the thread's goal, if it has an active one."""
        with self.thread.lock:
            goal = self.thread.goal
            if goal is None or goal["status"] != "active":
                return
            used = goal["tokensUsed"] + tokens
            if status == "active" and goal["tokenBudget"] and used >= goal["tokenBudget"]:
                status = "budgetLimited"
            goal = {**goal, "status": status, "tokensUsed": used, "updatedAt": int(time.time())}
            self.thread.record(goal=goal)
        self.notify("thread/goal/updated", goal=goal)

    def stream(self, method: str, step: Text, **fields: Any) -> None:
        if method in self.wire.muted:
            return
        pieces, size = step.pieces(), 1 if step.pace else _DELTAS_PER_WRITE
        params = self.addressed(fields)
        for first in range(0, len(pieces), size):
            self.sleep(step.pace)
            batch = ({**params, "delta": piece} for piece in pieces[first : first + size])
            self.wire.write(b"".join(encode({"method": method, "params": p}) for p in batch))

    def ask(self, method: str, /, *, waiting: str | None = None, **params: Any) -> Json:
        """Send a request and return its result: `{}` for an error, or for what is no object."""
        answers: list[Json] = []

        def deliver(answer: Json) -> None:
            answers.append(answer)
            self.change()

        if waiting:
            self.set_status("active", waiting)
        number = self.wire.ask(method, self.addressed(params), deliver)
        try:
            self.wait_until(lambda: answers)
        finally:
            if waiting:
                resolved = {"threadId": self.thread.id, "requestId": number}
                self.wire.notify("serverRequest/resolved", resolved)
                self.set_status("active")
        result = answers[0].get("result")
        return result if isinstance(result, dict) else {}

    def count(self, usage: Usage) -> None:
        last = {
            "totalTokens": usage.input_tokens + usage.output_tokens,
            "inputTokens": usage.input_tokens,
            "cachedInputTokens": usage.cached_tokens,
            "outputTokens": usage.output_tokens,
            "reasoningOutputTokens": usage.reasoning_tokens,
        }
        self.thread.record(
            total={key: self.thread.total[key] + last[key] for key in last}, last=last
        )
        self.notify("thread/tokenUsage/updated", tokenUsage=token_usage(self.thread))
        self.update_goal(tokens=last["totalTokens"] - usage.cached_tokens)

    def report_error(self, message: str, info: Json | str, *, will_retry: bool) -> Json:
        error = {"message": message, "codexErrorInfo": info, "additionalDetails": None}
        self.notify("error", error=error, willRetry=will_retry)
        return error

    def end(self, status: str, error: Json | None = None) -> None:
        described = self.describe(status, error)
        self.thread.record(turn={**described, "items": self.items})
        if not self.thread.old:
            described["items"] = [i for i in self.items if i["type"] == "agentMessage"][-1:]

        def announce() -> None:
            params = {"threadId": self.thread.id, "turn": described}
            self.wire.notify("turn/completed", params, times=self.copies)

        if "late-end" in self.faults:
            self.held_back.append(announce)
        with self._changed:
            self.ended = True
        self.set_status("systemError" if error else "idle")
        if not self.faults & {"lost-end", "late-end"}:
            announce()
        for action in self.afterwards:
            action()


def prompt_of(params: Json) -> str:
    """The text that a request gives a turn: the user's input, or the output of a tool."""
    given = params["toolOutput"]["output"] if params.get("toolOutput") else params["input"]
    return given if isinstance(given, str) else text_of(given)


def token_usage(thread: Thread) -> Json:
    return {"total": thread.total, "last": thread.last, "modelContextWindow": _CONTEXT_WINDOW}
