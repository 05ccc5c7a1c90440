"""A tiny JSON-RPC program for the transport's tests."""

import json
import os
import signal
import subprocess
import sys
import time

held = []


def send(**message):
    print(json.dumps(message), flush=True)


for line in sys.stdin:
    request = json.loads(line)
    method, params = request.get("method"), request.get("params")
    if method is None:
        send(method="answered", params=request)
    elif method == "hold":
        held.append(request["id"])
        send(method="holding", params=len(held))
    elif method == "release":
        send(id=request["id"], result=len(held))
        while held:
            send(id=held.pop(), result=0)
    elif method == "work":
        time.sleep(params)
        send(id=request["id"], result=0)
    elif method == "write":
        os.write(1, params.encode("latin-1"))
        send(id=request["id"], result=0)
    elif method == "dig in":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sleepers = [subprocess.Popen(["sleep", "600"], start_new_session=new) for new in (0, 1)]
        send(id=request["id"], result=[os.getpid(), *(sleeper.pid for sleeper in sleepers)])
        if params == "and exit":
            sys.stdin.readline()
            sys.exit("a last word")
        signal.pause()
    elif method == "read":
        send(id=request["id"], result=os.read(params, 100).decode())
    elif method == "environment":
        send(id=request["id"], result=dict(os.environ))
    else:
        send(id=request["id"], result=params)
