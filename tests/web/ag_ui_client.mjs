// The real @ag-ui/client, as a child of a test. Each line of input asks for one run.
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const require = createRequire(process.argv[2]);
const { HttpAgent } = require("@ag-ui/client");
const { EventSchema } = require("@ag-ui/core/schemas");

let complaints;
// The client mends some faults of a server, such as an unknown field, and only warns of them.
console.warn = console.error = (...words) => complaints.push(words.join(" "));

for await (const line of createInterface({ input: process.stdin })) {
  const { url, threadId, messages, pending, parameters, stream } = JSON.parse(line);
  let received;
  complaints = [];
  const agent = new HttpAgent({
    url,
    threadId,
    initialMessages: messages,
    headers: { Authorization: "Bearer acme" },
    async fetch(...request) {
      const response = stream === undefined ? await fetch(...request) : new Response(stream);
      received = response.clone().text();
      return response;
    },
  });
  agent.pendingInterrupts = pending;
  await agent.runAgent(parameters).catch((error) => complaints.push(String(error)));
  const lines = ((await received) ?? "").split("\n").filter((each) => each.startsWith("data: "));
  const events = lines.map((each) => JSON.parse(each.slice(6)));
  for (const event of events) {
    const { error } = EventSchema.safeParse(event);
    if (error) complaints.push(`${event.type}: ${error.message}`);
  }
  const reply = { events, complaints, messages: agent.messages, pending: agent.pendingInterrupts };
  console.log(JSON.stringify(reply));
}
