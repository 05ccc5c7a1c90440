"""Plays one recorded process back to a live host."""

import threading
from collections import Counter, defaultdict, deque
from queue import SimpleQueue

from harness_codex.testing._faults import crash
from harness_codex.testing._server import Server
from harness_codex.testing._steps import Json
from harness_codex.testing._wire import Refusal, Wire, encode

# What follows one of these requests in a recording was caused by it, so the replay waits until the
# live host sends it. The other requests depend on the route or on timing, and the live host may
# send more or fewer.
_CUES = frozenset(
    {
        "initialize",
        "thread/start",
        "thread/resume",
        "thread/compact/start",
        "turn/start",
        "turn/steer",
        "turn/interrupt",
    }
)
_OPENINGS = ("thread/start", "thread/resume")


def _is_for_hooks(message: object) -> bool:
    """Whether this request starts a thread in which the host only lists its hooks."""
    match message:
        case {"method": "thread/start", "params": {"serviceName": "harness-host-hooks"}}:
            return True
    return False


def _stops_short(entries: list[Json]) -> bool:
    """Whether the recording ends while the host still waits for the handshake or for a turn."""
    for entry in reversed(entries):
        match entry.get("message"):
            case (
                {"method": "turn/completed"}
                | {"error": _}
                | {"result": {"userAgent": _} | {"thread": {"status": {"type": "idle"}}}}
            ) if entry["from"] == "harness":
                return False
            case {"method": "initialize" | "turn/start" | "turn/started"}:
                return True
    return False


class Replay:
    """Answers a live host with the messages of one recorded Codex process.

    `server` answers the incidental requests to which the recording has no answer.
    """

    def __init__(self, wire: Wire, server: Server, entries: list[Json]) -> None:
        entries = [entry for entry in entries if not _is_for_hooks(entry.get("message"))]
        self._wire, self._server, self._entries = wire, server, entries
        sent = [e["message"] for e in entries if e["from"] == "host" and "message" in e]
        self._methods = {m["id"]: m["method"] for m in sent if "id" in m and "method" in m}
        self._left = Counter(self._methods.values())
        self._cues = {method: SimpleQueue[Json]() for method in _CUES}
        self._answers: defaultdict[object, threading.Event] = defaultdict(threading.Event)
        self._replies: defaultdict[str, deque[Json]] = defaultdict(deque)
        for entry in entries:
            if entry["from"] == "harness" and (method := self._replied_to(entry)):
                self._replies[method].append(entry["message"])
        self._openings = deque(
            (method, "error" in entry["message"])
            for entry in entries
            if entry["from"] == "harness" and (method := self._replied_to(entry)) in _OPENINGS
        )
        threading.Thread(target=self._play, daemon=True).start()

    def handle(self, message: Json) -> None:
        method = message["method"]
        if _is_for_hooks(message):
            self._server.handle(message)
            return
        if method == "initialize":
            self._server.greet(message["params"])
        if method in _OPENINGS:
            method = self._as_recorded(method)
        if method in _CUES:
            self._left[method] -= 1
            if self._left[method] < 0:
                self._wire.refuse(message, Refusal(f"the recording has no further `{method}`"))
            else:
                self._cues[method].put(message)
        # A recorded `hooks/list` reply has the recording host's hooks, which this host would not
        # recognise.
        elif method != "hooks/list" and (replies := self._replies.get(method)):
            reply = replies.popleft() if len(replies) > 1 else replies[0]
            self._wire.write(encode({**reply, "id": message["id"]}))
        else:
            self._server.handle(message)

    def _as_recorded(self, method: str) -> str:
        """The recorded method that a live `thread/start` or `thread/resume` stands for.

        The live host lacks the recorded session, so it starts a thread where the recording resumed
        one.
        """
        while method == "thread/start" and self._openings:
            recorded, refused = self._openings.popleft()
            if recorded == method or not refused:
                return recorded
            self._cues[recorded].put({"id": None})
        if self._openings and self._openings[0][0] == method:
            self._openings.popleft()
        return method

    def _replied_to(self, entry: Json) -> str | None:
        message = entry.get("message")
        is_reply = isinstance(message, dict) and "method" not in message
        return self._methods.get(entry["message"].get("id")) if is_reply else None

    def _play(self) -> None:
        live_ids = {}
        for entry in self._entries:
            match entry:
                case {"from": "host", "message": {"id": number, "method": method}}:
                    if method in _CUES:
                        live_ids[number] = self._cues[method].get()["id"]
                case {"from": "host", "message": {"id": number}}:
                    self._answers[number].wait()
                case {"from": "harness", "text": text}:
                    self._wire.write(f"{text}\n".encode())
                case {"from": "harness", "message": {"result": {"thread": _}}} if (
                    not self._replied_to(entry)
                ):
                    pass  # It answers the request that we left out.
                case {"from": "harness", "message": message} if not self._replied_to(entry):
                    self._send(message)
                case {"from": "harness", "message": {"id": number} as reply} if (
                    live_ids.get(number) is not None
                ):
                    self._wire.write(encode({**reply, "id": live_ids[number]}))
        if _stops_short(self._entries):
            # Reproduce how the recorded child failed. A host gives up on a dead child at once, but
            # probes or interrupts a silent one first, so such a last request means a hang.
            match self._entries[-1]:
                case {"message": {"method": "thread/read" | "turn/interrupt"}}:
                    self._wire.freeze()
                case _:
                    crash()

    def _send(self, message: Json) -> None:
        match message:
            case {"id": number, "method": method}:
                answered = self._answers[number]
                self._wire.expect(number, method, lambda _: answered.set())
        self._wire.write(encode(message))
