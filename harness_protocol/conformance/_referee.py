"""Checks every line to and from the harness against the rules that always hold. No I/O."""

import json
from dataclasses import dataclass, field
from typing import Any

from harness_protocol.conformance._validation import schema_problem
from harness_protocol.stdio.messages import METHODS, RunParams
from harness_protocol.transport._jsonrpc import RequestId

Json = dict[str, Any]

RULES = {
    "clean-stdout": "Stdout held only messages.",
    "valid-messages": "Every message matched the schema.",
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


@dataclass
class _Attempt:
    host_tools: set[str]
    items: dict[str, str] = field(default_factory=dict)
    ran_native_tool: bool = False
    response: Json | None = None


@dataclass
class Findings:
    """What the referees of one conformance run found, by the name of the rule in `RULES`.

    `fouls` holds the first breach of each rule. `untested` says why a rule has not been exercised.
    """

    fouls: dict[str, str] = field(default_factory=dict)
    untested: dict[str, str] = field(
        default_factory=lambda: {"honest-claims": "no turn ran a native tool"}
    )


class Referee:
    """Checks the traffic of one harness process against `RULES`, and adds to the `Findings`."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._unanswered: dict[RequestId, Json] = {}
        self._attempts: dict[str, _Attempt] = {}
        self._has_native_tools = True

    def response_of(self, attempt_id: str) -> Json | None:
        return self._attempts[attempt_id].response

    def see(self, sent_by_host: bool, line: bytes) -> None:
        if sent_by_host:
            self._see_host(json.loads(line))
        elif line.strip():
            try:
                message = json.loads(line.decode())
            except (ValueError, RecursionError):
                message = None
            if isinstance(message, dict):
                self._see_harness(message)
            else:
                self._foul("clean-stdout", f"{line[:80]!r} is not a message; log to stderr")

    def _see_host(self, message: Json) -> None:
        if "method" in message and "id" in message:
            self._unanswered[message["id"]] = message
            if _begins_attempt(message):
                params = message["params"]
                tools = {tool["name"] for tool in params["tools"]}
                self._attempts[params["attemptId"]] = _Attempt(tools)

    def _see_harness(self, message: Json) -> None:
        id, is_response = message.get("id"), "method" not in message
        request = self._unanswered.pop(id, {}) if is_response and isinstance(id, int | str) else {}
        if problem := schema_problem(message, reply_to=request.get("method")):
            what = message.get("method") or f"the response to {request.get('method', repr(id))}"
            self._foul("valid-messages", f"{what}: {problem}")
        elif is_response and not request:
            self._foul("one-end", f"a response has the id {id!r}, which no open request has")
        elif is_response:
            self._see_response(request, message)
        elif (method := METHODS.get(message["method"])) and method.sender == "harness":
            self._see_call(message["method"], message["params"])
        elif message["method"] != "request/cancel":
            self._foul("valid-messages", f"{message['method']} is not a harness's to send")

    def _see_response(self, request: Json, response: Json) -> None:
        result = response.get("result", {})
        if request["method"] == "initialize":
            self._has_native_tools = result.get("contract", {}).get("nativeTools", True)
            if not self._has_native_tools:
                self._findings.untested.pop("honest-claims", None)
        elif _begins_attempt(request):
            attempt = self._attempts[request["params"]["attemptId"]]
            attempt.response = response
            self._see_end(attempt, result)

    def _see_end(self, attempt: _Attempt, result: Json) -> None:
        if attempt.ran_native_tool:
            self._findings.untested.pop("honest-claims", None)
            if result.get("replaySafe"):
                self._foul("honest-claims", "a turn ran a native tool, yet says `replaySafe`")
        running = [item for item, state in attempt.items.items() if state == "running"]
        if running and result.get("status", "completed") == "completed":
            self._foul("event-order", f"a turn completed with no tool_finished for {running!r:.80}")

    def _see_call(self, method: str, params: Json) -> None:
        attempt = self._attempts.get(params["attemptId"])
        if attempt is None:
            self._foul("event-order", f"{method} names no attempt: {params['attemptId']!r:.80}")
        elif attempt.response is not None:
            self._foul("one-end", f"{method} came after the response that ended its attempt")
        elif method == "turn/event" and params["event"]["type"] in _ITEM_EVENTS:
            self._see_item(attempt, params["event"])

    def _see_item(self, attempt: _Attempt, event: Json) -> None:
        type, item = event["type"], event["itemId"]
        state = attempt.items.get(item)
        if (following := _NEXT_STATE.get((state, type))) is None:
            self._foul("event-order", f"{type} came for {item!r:.80} when it was {state or 'new'}")
            return
        attempt.items[item] = following
        if type == "tool_started":
            if event["name"] in attempt.host_tools or not event.get("native", True):
                self._foul("valid-messages", f"only the host reports its tool {event['name']}")
            elif not self._has_native_tools:
                self._foul("honest-claims", f"it ran {event['name']}, but `nativeTools` is false")
        elif type == "tool_finished":
            attempt.ran_native_tool |= event.get("status") != "denied"

    def _foul(self, rule: str, detail: str) -> None:
        self._findings.fouls.setdefault(rule, detail)


def _begins_attempt(request: Json) -> bool:
    return request["method"] in METHODS and METHODS[request["method"]].params is RunParams
