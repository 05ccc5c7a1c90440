"""An MCP server that answers from a JSON file, which it reads again for each request.

It logs each request beside that file. A tool returns the `result` in its arguments.
"""

import json
import os
import sys
from pathlib import Path

path = Path(sys.argv[1])


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def answer(method, params, script):
    if method == "initialize":
        return {
            "protocolVersion": "2025-11-25",
            "capabilities": {"tools": {"listChanged": True}},
            "serverInfo": {"name": "scripted", "version": "1"},
            "instructions": script.get("instructions", ""),
        }
    if method == "tools/list":
        return script["pages"][params.get("cursor", "")]
    if "task" in params:
        return {"task": {"taskId": "t1"}}
    arguments = params.get("arguments", {})
    if arguments.get("announce"):
        send(method="notifications/tools/list_changed")
    return arguments.get("result", {"content": [{"type": "text", "text": str(os.getpid())}]})


for request in map(json.loads, sys.stdin):
    with path.with_suffix(".log").open("a") as log:
        print(json.dumps(request), file=log)
    script, method = json.loads(path.read_text()), request["method"]
    fault = script.get("faults", {}).get(method)
    if fault == "crash":
        sys.exit("disk on fire")
    elif fault == "refuse" or method == "server/discover":
        send(id=request["id"], error={"code": -32000, "message": "no entry"})
    elif "id" in request and fault != "hang":
        send(id=request["id"], result=answer(method, request.get("params") or {}, script))
