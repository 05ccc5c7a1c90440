"""The fake's methods for a thread's goal. While a goal is active, turns start by themselves."""

import time

from harness_codex.testing._steps import Json
from harness_codex.testing._thread_methods import Threads
from harness_codex.testing._threads import Thread
from harness_codex.testing._turn_methods import Turns
from harness_codex.testing._wire import Refusal, Wire


class Goals:
    """Handles the requests about goals. A running turn updates its goal through `Turn`."""

    def __init__(self, wire: Wire, threads: Threads, turns: Turns) -> None:
        self._wire, self._threads, self._turns = wire, threads, turns

    def get(self, request: Json) -> None:
        self._wire.reply(request, {"goal": self._thread(request).goal})

    def set(self, request: Json) -> None:
        thread, params = self._thread(request), request["params"]
        changes = {
            key: params[key] for key in ("objective", "status") if params.get(key) is not None
        }
        if "objective" in changes:
            changes["objective"] = changes["objective"].strip()
            if not changes["objective"]:
                raise Refusal("goal objective must not be empty")
        if "tokenBudget" in params:
            changes["tokenBudget"] = params["tokenBudget"]
        with thread.lock:
            if thread.goal is None and "objective" not in changes:
                raise Refusal(f"cannot update goal for thread {thread.id}: no goal exists")
            goal = {**(thread.goal or _new_goal(thread)), **changes, "updatedAt": int(time.time())}
            thread.record(goal=goal)
        self._wire.reply(request, {"goal": goal})
        updated = {"threadId": thread.id, "turnId": None, "goal": goal}
        self._wire.notify("thread/goal/updated", updated)
        self._turns.pursue_goal(thread)

    def clear(self, request: Json) -> None:
        thread = self._thread(request)
        with thread.lock:
            if had_one := thread.goal is not None:
                thread.record(goal=None)
        self._wire.reply(request, {"cleared": had_one})
        if had_one:
            self._wire.notify("thread/goal/cleared", {"threadId": thread.id})

    def _thread(self, request: Json) -> Thread:
        thread_id = request["params"]["threadId"]
        thread = self._threads.find(thread_id)
        if thread is None or thread.archived:
            raise Refusal(f"thread not found: {thread_id}")
        if thread.options["ephemeral"]:
            raise Refusal(f"ephemeral thread does not support goals: {thread_id}")
        return thread


def _new_goal(thread: Thread) -> Json:
    used = {"tokenBudget": None, "tokensUsed": 0, "timeUsedSeconds": 0}
    return {"threadId": thread.id, "status": "active", "createdAt": int(time.time()), **used}
