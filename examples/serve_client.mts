// A typed client of `harness-host serve`. The agent may refund an order, once you approve.
// docs/serve.md shows how to generate the types, compile this file and run it.

import { spawn } from "node:child_process";
import { createInterface } from "node:readline";

import type {
  AnyEvent,
  ClientMessage,
  ClientTool,
  HostMessage,
  MethodParams,
  MethodResults,
  MethodSenders,
} from "./serve-1.js";

type Request = keyof MethodResults;
type ClientRequest = { [M in Request]: MethodSenders[M] extends "client" ? M : never }[Request];
type Pending = { resolve(result: unknown): void; reject(error: Error): void };

const host = spawn("harness-host", ["serve"], { stdio: ["pipe", "pipe", "inherit"] });
const keyboard = createInterface({ input: process.stdin });
const typedLines = keyboard[Symbol.asyncIterator]();
const pending = new Map<number | string | null, Pending>();
let lastId = 0;

function send(message: ClientMessage): void {
  host.stdin.write(JSON.stringify(message) + "\n");
}

function request<M extends ClientRequest>(method: M, params: MethodParams[M]) {
  return new Promise<MethodResults[M]>((resolve, reject) => {
    pending.set(++lastId, { resolve, reject });
    send({ jsonrpc: "2.0", id: lastId, method, params } as ClientMessage);
  });
}

function respond<M extends Request>(
  to: { id: number | string; method: M },
  result: MethodResults[M],
): void {
  send({ jsonrpc: "2.0", id: to.id, result });
}

function show(event: AnyEvent): void {
  if (event.type === "tool_started") console.log(`[${event.itemId}] ${event.name} started`);
  if (event.type === "tool_finished") console.log(`[${event.itemId}] ${event.status}`);
}

async function receive(message: HostMessage): Promise<void> {
  if (message.method === "turn/event") {
    show(message.params.event);
  } else if (message.method === "approval/request") {
    const { itemId, tool, arguments: given } = message.params.approval;
    console.log(`[${itemId}] Allow ${tool} ${JSON.stringify(given)}? (y/n)`);
    respond(message, { approved: (await typedLines.next()).value === "y" });
  } else if (message.method === "tool/call") {
    const { call } = message.params;
    console.log(`[${call.itemId}] refunding order ${call.arguments.order}`);
    respond(message, { text: `Order ${call.arguments.order} is refunded.` });
  } else if (message.method == null) {
    const waiting = pending.get(message.id);
    pending.delete(message.id);
    if (message.error) waiting?.reject(new Error(message.error.message));
    else waiting?.resolve(message.result);
  }
}

// Only "\n" ends a message. readline would also split at a U+2028 inside a string.
let unfinished = "";
host.stdout.setEncoding("utf8").on("data", (chunk: string) => {
  const lines = (unfinished + chunk).split("\n");
  unfinished = lines.pop() ?? "";
  for (const line of lines) void receive(JSON.parse(line));
});
host.on("close", (status) => {
  for (const { reject } of pending.values()) reject(new Error(`the host exited with ${status}`));
});

const refund: ClientTool = {
  name: "refund",
  description: "Refund an order.",
  inputSchema: { type: "object", properties: { order: { type: "integer" } }, required: ["order"] },
  needsApproval: true,
};

try {
  await request("initialize", { protocolVersions: [1], tools: [refund], approvals: true });
  const result = await request("turn/run", { prompt: process.argv.slice(2).join(" ") });
  console.log(result.error ? result.error.message : result.text);
  process.exitCode = result.error ? 1 : 0;
} finally {
  keyboard.close();
  host.stdin.end();
}
