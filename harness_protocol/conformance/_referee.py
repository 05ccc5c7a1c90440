"""Checks every line to and from the harness against the rules that always hold. No I/O."""

import json
from dataclasses import dataclass, field
from typing import Any

from harness_protocol.conformance._report import Failed
from harness_protocol.conformance._rules import CHECK_OF
from harness_protocol.conformance._validation import schema_problem
from harness_protocol.stdio.messages import METHODS, RunParams
from harness_protocol.transport._jsonrpc import RequestId

Json = dict[str, Any]

CHECKS = {
    "clean-stdout": "Stdout held only messages.",
    "valid-messages": "Every message matched the schema, and was the harness's to send.",
    "event-order": "Every event named a running attempt, and came in order.",
    "one-end": "No request had a second response, and nothing followed a turn's.",
    "honest-claims": "Native tools were owned up to, in the contract and in replaySafe.",
}

# The valid changes of an item's state, where an item is one message or one tool call. The state
# None means that the item has not begun.
_NEXT_STATE: dict[tuple[str | None, str], str] = {
    (None, "text_delta"): "streaming",
    (None, "message"): "ended",
    (None, "message_discarded"): "ended",
    ("streaming", "text_delta"): "streaming",
    ("streaming", "message"): "ended",
    ("streaming", "message_discarded"): "ended",
    ("ended", "message_discarded"): "ended",
    (None, "tool_started"): "running",
    ("running", "tool_output"): "running",
    ("running", "tool_finished"): "finished",
}
_ITEM_EVENTS = {event for _, event in _NEXT_STATE}
_CONSENT = {"tool/check": "allowed", "approval/request": "approved"}
_TOTALS = ("inputTokens", "outputTokens", "totalTokens")


@dataclass
class _Attempt:
    host_tools: set[str]
    must_bind: bool
    items: dict[str, str] = field(default_factory=dict)
    statuses: dict[str, str] = field(default_factory=dict)
    host_calls: dict[str, Json] = field(default_factory=dict)
    totals: dict[str, int] = field(default_factory=dict)
    lacks_consent: int = 0
    response: Json | None = None
    lines: dict[str, str] = field(default_factory=dict)

    @property
    def ran_native_tool(self) -> bool:
        """A call that failed or was left open may have been one that never got its yes."""
        statuses = set(self.statuses.values())
        return "completed" in statuses or bool(statuses - {"denied"} and not self.lacks_consent)


@dataclass
class Findings:
    """What the referees of one conformance run found.

    `fouls` holds the first breach for each of `CHECKS`. `last_line` is the latest on any wire.
    """

    fouls: dict[str, Failed] = field(default_factory=dict)
    tried_claims: bool = False
    last_line: str | None = None


class Referee:
    """Checks the traffic of one harness process, and adds to the `Findings`.

    `unanswered` holds the host's open requests, and `said` every line of the harness. Once
    `input_ended` is set, the harness may abandon its turns in any way.
    """

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self.unanswered: dict[RequestId, Json] = {}
        self.said: list[str] = []
        self.input_ended = False
        self._asked: dict[RequestId, Json] = {}
        self._attempts: dict[str, _Attempt] = {}
        self._contract: Json = {}

    def response_of(self, attempt_id: str) -> Json | None:
        return self._attempts[attempt_id].response

    def line_of(self, attempt_id: str, *kinds: str) -> str | None:
        """An attempt's latest line of the first kind that it has: a method, an event or `end`."""
        lines = self._attempts[attempt_id].lines
        return next((lines[kind] for kind in kinds if kind in lines), None)

    def see(self, sent_by_host: bool, line: bytes) -> None:
        if not line.strip():
            return
        shown = f"{'>' if sent_by_host else '<'} {line.decode(errors='backslashreplace')}"
        self._findings.last_line = shown
        if sent_by_host:
            self._see_host(json.loads(line))
            return
        self.said.append(shown)
        try:
            message = json.loads(line.decode())
        except (ValueError, RecursionError):
            message = None
        if isinstance(message, dict):
            self._see_harness(message)
        else:
            self._foul("a line on stdout is not a message; log to stderr", "only-messages")

    def _foul(self, what: str, rule: str) -> None:
        self._findings.fouls.setdefault(CHECK_OF[rule], Failed(what, rule, self.said[-1]))

    def _expect(self, holds: object, otherwise: str, rule: str) -> None:
        if not holds:
            self._foul(otherwise, rule)

    def _see_host(self, message: Json) -> None:
        if "method" not in message:
            asked = self._asked.pop(message["id"], {})
            if (yes := _CONSENT.get(asked.get("method", ""))) and message.get("result", {}).get(
                yes
            ):
                self._attempts[asked["params"]["attemptId"]].lacks_consent -= 1
        elif "id" in message:
            self.unanswered[message["id"]] = message
            if _begins_attempt(message):
                params = message["params"]
                is_new = params["session"] is not None and params["binding"] is None
                self._attempts[params["attemptId"]] = _Attempt(
                    host_tools={tool["name"] for tool in params["tools"]},
                    must_bind=is_new and self._contract.get("history") == "harness",
                )

    def _see_harness(self, message: Json) -> None:
        id, is_response = message.get("id"), message.get("method") is None
        request = self.unanswered.pop(id, {}) if is_response and isinstance(id, int | str) else {}
        if request and _begins_attempt(request):  # Even a malformed response ends its attempt.
            attempt = self._attempts[request["params"]["attemptId"]]
            attempt.response, attempt.lines["end"] = message, self.said[-1]
        if problem := schema_problem(message, reply_to=request.get("method")):
            what = message.get("method") or f"the response to {request.get('method', repr(id))}"
            self._foul(f"{what}: {problem}", "schema")
        elif is_response and not request:
            self._foul("a response has an id that no open request has", "one-response")
        elif is_response:
            self._see_response(request, message)
        elif (method := METHODS.get(message["method"])) and method.sender == "harness":
            self._see_call(message)
        elif message["method"] != "request/cancel":
            self._foul(f"{message['method']} is not a harness's to send", "schema")

    def _see_response(self, request: Json, response: Json) -> None:
        if request["method"] == "initialize":
            self._contract = (response.get("result") or {}).get("contract", {})
            self._findings.tried_claims |= not self._contract.get("nativeTools", True)
        elif _begins_attempt(request) and not self.input_ended:
            if response.get("error"):
                self._foul("a turn got a JSON-RPC error", "failure-is-result")
            else:
                self._see_end(self._attempts[request["params"]["attemptId"]], response["result"])

    def _see_end(self, attempt: _Attempt, result: Json) -> None:
        status, has_error = result.get("status", "completed"), result.get("error") is not None
        what = f"a {status} turn has {'an' if has_error else 'no'} `error`"
        self._expect(has_error == (status == "failed"), what, "error-when-failed")
        if attempt.ran_native_tool:
            self._findings.tried_claims = True
            what = "a turn ran a native tool, yet says `replaySafe`"
            if "completed" not in attempt.statuses.values():
                what += "; if you refused the call, report it as `denied`"
            self._expect(not result.get("replaySafe"), what, "ran-not-replay-safe")
        running = [item for item, state in attempt.items.items() if state == "running"]
        what = f"a turn completed with no tool_finished for {running!r}"
        self._expect(not running or status != "completed", what, "tools-finished")

    def _see_call(self, message: Json) -> None:
        method, params = message["method"], message["params"]
        if (attempt := self._attempts.get(params["attemptId"])) is None:
            self._foul(f"{method} names no attempt", "attempt-id")
            return
        if attempt.response is not None:
            self._foul(f"{method} came after the response that ended its turn", "nothing-after-end")
            return
        attempt.lines[params["event"]["type"] if method == "turn/event" else method] = self.said[-1]
        if method == "turn/event":
            self._see_event(attempt, params["event"])
            return
        attempt.lacks_consent += method in _CONSENT
        earlier = self._asked.setdefault(message["id"], message)
        self._expect(earlier is message, f"{method} has the id of an open request", "request-ids")
        if method == "tool/call":
            earlier = attempt.host_calls.setdefault(params["call"]["id"], params["call"])
            self._expect(earlier == params["call"], "two different calls have one id", "call-ids")
        elif method == "session/bind" and attempt.must_bind:
            attempt.must_bind = False
            self._expect(
                not attempt.items, "the model had spoken before session/bind", "bind-first"
            )

    def _see_event(self, attempt: _Attempt, event: Json) -> None:
        if event["type"] in _ITEM_EVENTS:
            self._see_item(attempt, event)
        elif event["type"] == "usage":
            for name in (name for name in _TOTALS if event.get(name) is not None):
                before, attempt.totals[name] = attempt.totals.get(name, 0), event[name]
                self._expect(event[name] >= before, f"`{name}` fell from {before}", "usage-totals")

    def _see_item(self, attempt: _Attempt, event: Json) -> None:
        type, item = event["type"], event["itemId"]
        state = attempt.items.get(item)
        if (following := _NEXT_STATE.get((state, type))) is None:
            self._foul(f"{type} came for an item that was {state or 'new'}", "item-order")
            return
        attempt.items[item] = following
        if type == "tool_finished":
            attempt.statuses[item] = event.get("status", "completed")
        elif type == "tool_started":
            attempt.statuses[item], name = "unknown", event["name"]
            is_native = name not in attempt.host_tools and event.get("native", True)
            self._expect(is_native, f"only the host reports its tool {name}", "host-tool-events")
            has_tools = self._contract.get("nativeTools", True)
            self._expect(has_tools, f"it ran {name}, but `nativeTools` is false", "ran-has-tools")


def _begins_attempt(request: Json) -> bool:
    return request["method"] in METHODS and METHODS[request["method"]].params is RunParams
