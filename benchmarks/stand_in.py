"""A `codex app-server` that costs almost nothing, so that a benchmark measures its client.

The prompt is the work: `deltas N`, `paced N MILLISECONDS`, `tools N` or `sleep SECONDS`.
Any other prompt gets a reply of one delta.
"""

import heapq
import itertools
import json
import os
import select
import sys
import time

VERSION = "0.167.0"
BURST = 256

numbers = itertools.count()
timers = []  # (when, tie-break, turn)
awaiting_tool = {}
running = {}


def line(**message):
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


def write(data):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def play(words, ids, delta):
    """Yields seconds to wait, or None to wait for the client's answer."""
    match words:
        case ["deltas", count]:
            for sent in range(0, int(count), BURST):
                write(delta * min(BURST, int(count) - sent))
                yield 0
        case ["paced", count, milliseconds]:
            for _ in range(int(count)):
                yield float(milliseconds) / 1000
                write(delta)
        case ["tools", count]:
            for n in range(int(count)):
                awaiting_tool[request := next(numbers)] = ids["turnId"]
                call = {**ids, "callId": f"call-{n}", "tool": "echo", "arguments": {"n": n}}
                write(line(id=request, method="item/tool/call", params=call))
                yield None
        case ["sleep", seconds]:
            yield float(seconds)
        case _:
            write(delta)


def turn(request, params):
    ids = {"threadId": params["threadId"], "turnId": f"turn-{next(numbers):031}"}
    item = {"type": "agentMessage", "id": f"message-{next(numbers):028}", "text": ""}

    def state(status):
        return {"turn": {"id": ids["turnId"], "items": [], "status": status}}

    def steps():
        status = "interrupted"
        try:
            delta = {**ids, "itemId": item["id"], "delta": "token "}
            words = params["input"][0]["text"].split()
            yield 0
            yield from play(words, ids, line(method="item/agentMessage/delta", params=delta))
            status = "completed"
        finally:
            done = {**ids, "item": {**item, "text": "done"}, "completedAtMs": 0}
            write(
                line(method="item/completed", params=done)
                + line(method="turn/completed", params={**ids, **state(status)})
            )

    write(
        line(id=request, result=state("inProgress"))
        + line(method="turn/started", params={**ids, **state("inProgress")})
        + line(method="item/started", params={**ids, "item": item, "startedAtMs": 0})
    )
    running[ids["turnId"]] = steps()
    advance(ids["turnId"])


def advance(turn_id):
    if turn_id in running:
        try:
            if (seconds := next(running[turn_id])) is not None:
                heapq.heappush(timers, (time.monotonic() + seconds, next(numbers), turn_id))
        except StopIteration:
            del running[turn_id]


def opened_thread(params):
    id, cwd = params.get("threadId") or os.urandom(18).hex(), os.getcwd()
    thread = {"id": id, "sessionId": id, "projectId": None, "cliVersion": VERSION, "cwd": cwd}
    thread |= {"createdAt": 0, "updatedAt": 0, "ephemeral": False, "modelProvider": "bench"}
    thread |= {"preview": "", "source": "appServer", "status": {"type": "idle"}, "turns": []}
    policy = {"approvalPolicy": "never", "approvalsReviewer": "user"}
    model = {"model": "gpt-5.5", "modelProvider": "bench"}
    return {"thread": thread, "cwd": cwd, "sandbox": {"type": "readOnly"}, **policy, **model}


def receive(message):
    request, params, result = message.get("id"), message.get("params"), {}
    match message.get("method"):
        case None:
            return advance(awaiting_tool.pop(request))
        case "turn/start":
            return turn(request, params)
        case "initialize":
            agent = f"{params['clientInfo']['name']}/{VERSION} (Linux) stand-in"
            result = {"userAgent": agent, "platformFamily": "unix", "platformOs": "linux"}
        case "thread/start" | "thread/resume":
            result = opened_thread(params)
        case "turn/interrupt" if params["turnId"] in running:
            running.pop(params["turnId"]).close()
    return None if request is None else write(line(id=request, result=result))


def main():
    unread = b""
    while True:
        patience = max(timers[0][0] - time.monotonic(), 0) if timers else None
        if select.select([0], [], [], patience)[0]:
            if not (data := os.read(0, 1 << 16)):
                os._exit(0)
            *lines, unread = (unread + data).split(b"\n")
            for text in lines:
                receive(json.loads(text))
        if timers and timers[0][0] <= time.monotonic():
            advance(heapq.heappop(timers)[2])


if __name__ == "__main__":
    main()
