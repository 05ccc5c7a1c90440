"""An app-server as a user might write one: three methods, the same ids for every turn, no hooks.

Its argument is its reply to any other method. A turn asks to run its prompt, and says the decision.
"""

import json
import sys


def send(**message):
    print(json.dumps(message), flush=True)


threads = 0
for line in sys.stdin:
    match json.loads(line):
        case {"id": id, "method": "initialize"}:
            send(id=id, result={"userAgent": "bare/0.125.0"})
        case {"id": id, "method": "thread/start"}:
            threads += 1
            send(id=id, result={"thread": {"id": f"thread-{threads}"}})
        case {"id": id, "method": "turn/start", "params": {"threadId": thread, "input": [prompt]}}:
            send(id=id, result={"turn": {"id": "turn"}})
            asked = {"threadId": thread, "turnId": "turn", "itemId": "c", "command": prompt["text"]}
            send(id=thread, method="item/commandExecution/requestApproval", params=asked)
        case {"id": id, "method": _}:
            send(id=id, **json.loads(sys.argv[1]))
        case {"id": thread, **answer}:
            ids = {"threadId": thread, "turnId": "turn"}
            text = f"{thread}: {answer.get('result', {}).get('decision')}"
            send(method="item/agentMessage/delta", params={**ids, "itemId": "m", "delta": text})
            item = {"type": "agentMessage", "id": "m", "text": text}
            send(method="item/completed", params={**ids, "item": item})
            turn = {"id": "turn", "status": "completed"}
            send(method="turn/completed", params={"threadId": thread, "turn": turn})
