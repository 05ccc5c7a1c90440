"""An MCP server without an SDK. Its argument names a habit that servers in the wild have."""

import json
import sys

habit = sys.argv[1]
capabilities = {"resources": {}} if habit == "no-tools" else {"tools": {}}
about = {"capabilities": capabilities, "serverInfo": {"name": "plain", "version": "1"}}
results = {
    "initialize": {"protocolVersion": "2024-11-05", **about},
    "tools/list": {"tools": [{"name": "snip", "inputSchema": {"type": "object"}}]},
    "tools/call": {"content": [{"type": "text", "text": "half an emoji: \ud83d"}]},
}
if habit == "no-tools":
    del results["tools/list"]
if habit == "no-initialize":
    del results["initialize"]
    results["server/discover"] = {"supportedVersions": ["2026-07-28"], **about}
    for result in results.values():
        result.update(resultType="complete", ttlMs=0, cacheScope="private")

for line in sys.stdin:
    request = json.loads(line)
    if "id" not in request:
        continue
    if request["method"] in results:
        reply = {"result": results[request["method"]]}
    elif habit == "exits-on-the-unknown":
        sys.exit(1)
    else:
        reply = {"error": {"code": -32601, "message": "Method not found"}}
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
