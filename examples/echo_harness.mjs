// A whole harness in plain Node. Try it: harness-host conformance -- node echo_harness.mjs

const send = (message) => console.log(JSON.stringify({ jsonrpc: "2.0", ...message }));

const methods = new Map(Object.entries({
  initialize: () => ({
    protocolVersion: 1,
    name: "echo",
    version: "1.0.0",
    // It never touches a file, so it keeps to every level of access.
    contract: { nativeTools: false, access: ["read-only", "workspace-write", "full"] },
  }),
  "turn/run": ({ attemptId, prompt }) => {
    const event = { type: "message", itemId: "answer", text: `echo: ${prompt}` };
    send({ method: "turn/event", params: { attemptId, event } });
    return { status: "completed", replaySafe: true };
  },
  // Each turn ends before the next line is read, so none is ever running.
  ping: () => ({ running: [] }),
  "turn/interrupt": () => ({}),
  "session/reset": () => ({}),
}));

function receive({ id, method, params }) {
  if (id === undefined || method === undefined) return; // A notification or a response.
  if (methods.has(method)) send({ id, result: methods.get(method)(params) });
  else send({ id, error: { code: -32601, message: `unknown method ${method}` } });
}

// Not readline: some versions of it also end a line at U+2028, which a prompt may hold.
let unfinished = "";
for await (const chunk of process.stdin.setEncoding("utf8")) {
  const lines = chunk.split("\n");
  lines[0] = unfinished + lines[0];
  unfinished = lines.pop();
  for (const line of lines) if (line.trim()) receive(JSON.parse(line));
}
