"""An MCP server whose one tool asks the user to fill in a form, and returns the reply."""

import json
import sys

FORM = {
    "type": "object",
    "properties": {"seats": {"type": "integer"}, "window": {"type": "boolean"}},
    "required": ["seats"],
}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


for line in sys.stdin:
    match json.loads(line):
        case {"id": id, "method": "initialize", "params": {"protocolVersion": version}}:
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "b", "version": "1"}}
            send(id=id, result={"protocolVersion": version, **about})
        case {"id": id, "method": "tools/list"}:
            send(id=id, result={"tools": [{"name": "book", "inputSchema": {"type": "object"}}]})
        case {"id": booking, "method": "tools/call"}:
            params = {"message": "Your table", "requestedSchema": FORM}
            send(id="form", method="elicitation/create", params=params)
        case {"id": "form", "result": reply}:
            send(id=booking, result={"content": [{"type": "text", "text": json.dumps(reply)}]})
        case {"id": id, "method": _}:
            send(id=id, error={"code": -32601, "message": "unknown method"})
